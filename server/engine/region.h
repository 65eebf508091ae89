#ifndef FP8D_SERVER_ENGINE_REGION_H_
#define FP8D_SERVER_ENGINE_REGION_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <utility>

#include "server/engine/memory_pool.h"
#include "server/engine/tensor.h"

namespace fp8d {

// Regions start on multiples of this, and so do the matrices that products read and write.
inline constexpr size_t kPlaceAlignment = 256;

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
    return region == nullptr ? nullptr : reinterpret_cast<T*>(region->base + offset);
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

// A tensor that kernels can read.
struct Input : Folded {
  DType dtype = DType::kFp32;
  Place place;
  // Set where the memory never changes, so that holding this is as good as a copy.
  Kept owner;

  static Input Contiguous(int64_t rows, int64_t cols, DType dtype, Place place, Kept owner = {}) {
    return {{rows, cols, cols, 1, static_cast<size_t>(rows * cols * SizeOf(dtype))},
            dtype,
            place,
            std::move(owner)};
  }
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_REGION_H_
