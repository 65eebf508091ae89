#ifndef FP8D_SERVER_MEMORY_MEMORY_POOL_H_
#define FP8D_SERVER_MEMORY_MEMORY_POOL_H_

#include <cstddef>
#include <deque>
#include <map>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "server/metrics/metrics.h"

namespace fp8d {

// Memory that goes back to its pool when the last copy is dropped, which must be after the work
// that uses it has finished. It keeps its pool and back end alive.
using Allocation = std::shared_ptr<std::byte>;

// Keeps freed allocations for reuse, so that a warm call never calls the device's allocator. Used
// and cached memory together stay within the limit. Thread-safe; make it with std::make_shared.
class MemoryPool : public std::enable_shared_from_this<MemoryPool> {
 public:
  // `flag` names the limit in errors.
  MemoryPool(std::shared_ptr<Backend> backend, MemorySpace space, size_t limit, std::string flag);
  ~MemoryPool();

  // The allocation holds whatever its last user left in it. Asking for 0 bytes gives a null
  // allocation.
  absl::StatusOr<Allocation> Take(size_t bytes);

  // Counts memory that is allocated elsewhere against the limit, for as long as the result lives.
  absl::StatusOr<std::shared_ptr<void>> Reserve(size_t bytes);

  // Frees the cached allocations that nobody has used for `idle`.
  void Trim(absl::Duration idle);

  MemoryUse use() const;

 private:
  struct Cached {
    std::byte* data;
    absl::Duration since;
  };

  absl::Status CountAsUsed(size_t size) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Allocation Lend(std::byte* data, size_t size);

  const std::shared_ptr<Backend> backend_;
  const MemorySpace space_;
  const size_t limit_;
  const std::string flag_;
  mutable absl::Mutex mutex_;
  std::map<size_t, std::deque<Cached>> cache_ ABSL_GUARDED_BY(mutex_);  // By size, oldest first.
  size_t used_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t cached_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_MEMORY_POOL_H_
