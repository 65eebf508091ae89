#include "server/memory/memory_pool.h"

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d {
namespace {

// Eight sizes to each power of two: at most 12.5% is wasted, and similar requests share
// allocations.
size_t SizeClass(size_t bytes) {
  const size_t step = std::max<size_t>(std::bit_floor(bytes) / 8, 512);
  return (bytes + step - 1) / step * step;
}

}  // namespace

MemoryPool::MemoryPool(std::shared_ptr<Backend> backend, MemorySpace space, size_t limit,
                       std::string flag)
    : backend_(std::move(backend)), space_(space), limit_(limit), flag_(std::move(flag)) {}

MemoryPool::~MemoryPool() { Trim(absl::ZeroDuration()); }

absl::Status MemoryPool::CountAsUsed(size_t size) {
  if (size > limit_ - used_) {
    return absl::ResourceExhaustedError(absl::StrCat(backend_->name(), " is out of memory: ", size,
                                                     " bytes are needed and ", used_, " of ",
                                                     limit_, " are in use (--", flag_, ")"));
  }
  used_ += size;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<void>> MemoryPool::Reserve(size_t bytes) {
  bool crowded = false;
  {
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(CountAsUsed(bytes));
    crowded = used_ + cached_ > limit_;
  }
  if (crowded) Trim(absl::ZeroDuration());
  return std::shared_ptr<void>(nullptr, [pool = shared_from_this(), bytes](void*) {
    const absl::MutexLock lock(pool->mutex_);
    pool->used_ -= bytes;
  });
}

absl::StatusOr<Allocation> MemoryPool::Take(size_t bytes) {
  if (bytes == 0) return Allocation();
  const size_t size = SizeClass(bytes);
  bool crowded = false;
  {
    const absl::MutexLock lock(mutex_);
    if (absl::Status full = CountAsUsed(size); !full.ok()) {
      // Only calls hold staging memory, so it comes free as they end.
      return space_ == MemorySpace::kStaging && size <= limit_ ? Busy(std::move(full)) : full;
    }
    if (std::deque<Cached>& free = cache_[size]; !free.empty()) {
      std::byte* data = free.back().data;
      free.pop_back();
      cached_ -= size;
      return Lend(data, size);
    }
    crowded = used_ + cached_ > limit_;
  }
  if (crowded) Trim(absl::ZeroDuration());
  absl::StatusOr<void*> data = backend_->Allocate(space_, size);
  if (absl::IsResourceExhausted(data.status())) {  // Other processes may share the device.
    Trim(absl::ZeroDuration());
    data = backend_->Allocate(space_, size);
  }
  if (data.ok()) return Lend(static_cast<std::byte*>(*data), size);
  const absl::MutexLock lock(mutex_);
  used_ -= size;
  return data.status();
}

Allocation MemoryPool::Lend(std::byte* data, size_t size) {
  return {data, [pool = shared_from_this(), size](std::byte* returned) {
            const absl::MutexLock lock(pool->mutex_);
            pool->cache_[size].push_back({returned, MonotonicNow()});
            pool->used_ -= size;
            pool->cached_ += size;
          }};
}

void MemoryPool::Trim(absl::Duration idle) {
  std::vector<std::byte*> stale;
  {
    const absl::MutexLock lock(mutex_);
    const absl::Duration cutoff = MonotonicNow() - idle;
    for (auto& [size, free] : cache_) {
      for (; !free.empty() && free.front().since <= cutoff; free.pop_front()) {
        stale.push_back(free.front().data);
        cached_ -= size;
      }
    }
  }
  for (std::byte* data : stale) backend_->Free(space_, data);
}

MemoryUse MemoryPool::use() const {
  const absl::MutexLock lock(mutex_);
  return {used_, cached_, limit_};
}

}  // namespace fp8d
