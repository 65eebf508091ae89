// The server's kinds of Region.

#ifndef FP8D_SERVER_MEMORY_REGION_H_
#define FP8D_SERVER_MEMORY_REGION_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "core/memory.h"
#include "server/memory/memory_pool.h"

namespace fp8d {

// It gets its address only once the whole call has proved valid.
struct PooledRegion : Region {
  std::byte* base = nullptr;
};

inline std::byte* BaseOf(const Region& region) {
  return static_cast<const PooledRegion&>(region).base;
}

// Resolves every place of the server's.
inline Addresses PoolAddresses() { return Addresses(BaseOf); }

// The bytes that a session holds.
using Account = std::shared_ptr<std::atomic<uint64_t>>;

// A region that outlives its call, and counts against an account for as long as it lives.
class KeptRegion : public PooledRegion {
 public:
  KeptRegion(size_t bytes, Account account) : PooledRegion{{bytes}}, account_(std::move(account)) {
    *account_ += size;
  }
  KeptRegion(const KeptRegion&) = delete;
  KeptRegion& operator=(const KeptRegion&) = delete;
  ~KeptRegion() { *account_ -= size; }

  void Fill(Allocation allocation) {
    base = allocation.get();
    allocation_ = std::move(allocation);
  }

 private:
  Account account_;
  Allocation allocation_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_REGION_H_
