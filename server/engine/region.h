#ifndef FP8D_SERVER_ENGINE_REGION_H_
#define FP8D_SERVER_ENGINE_REGION_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "server/engine/memory_pool.h"

namespace fp8d {

// Device memory that is sized while a call is planned, and gets its address only once the whole
// call has proved valid.
struct Region {
  size_t size = 0;
  std::byte* base = nullptr;
};

// An address in a region, or none.
struct Place {
  const Region* region = nullptr;
  size_t offset = 0;

  explicit operator bool() const { return region != nullptr; }
  Place operator+(size_t bytes) const { return {region, offset + bytes}; }

  template <typename T = void>
  T* get() const {
    return region == nullptr ? nullptr : static_cast<T*>(static_cast<void*>(region->base + offset));
  }
};

// The bytes that a session holds.
using Account = std::shared_ptr<std::atomic<uint64_t>>;

// A region that outlives its call, and counts against an account for as long as it lives.
class KeptRegion : public Region {
 public:
  KeptRegion(size_t bytes, Account account) : Region{bytes}, account_(std::move(account)) {
    *account_ += size;
  }
  KeptRegion(const KeptRegion&) = delete;
  KeptRegion& operator=(const KeptRegion&) = delete;
  ~KeptRegion() { *account_ -= size; }

  void Fill(Block block) {
    base = block.get();
    block_ = std::move(block);
  }
  Place place() const { return {this, 0}; }

 private:
  Account account_;
  Block block_;
};

using Kept = std::shared_ptr<KeptRegion>;

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_REGION_H_
