#ifndef FP8D_SERVER_MEMORY_SHARED_POOL_H_
#define FP8D_SERVER_MEMORY_SHARED_POOL_H_

#include <atomic>
#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/base/limits.h"
#include "server/memory/memory_pool.h"

namespace fp8d {

// Makes one device's shared memory, within the server's limits. Thread-safe.
class SharedPool {
 public:
  // Shared GPU memory counts against `device`.
  SharedPool(const std::shared_ptr<Backend>& backend, std::shared_ptr<MemoryPool> device,
             const Limits& limits);

  // The result keeps its back end alive.
  absl::StatusOr<std::shared_ptr<const SharedMemory>> Take(MemorySpace space, size_t bytes);

  MemoryUse host_use() const { return host_->use(); }

 private:
  const std::shared_ptr<Backend> backend_;
  const std::shared_ptr<MemoryPool> device_;
  const std::shared_ptr<MemoryPool> host_;
  const uint64_t max_count_;
  const std::shared_ptr<std::atomic<uint64_t>> count_ = std::make_shared<std::atomic<uint64_t>>(0);
};

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_SHARED_POOL_H_
