#include "server/memory/shared_pool.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace fp8d {

SharedPool::SharedPool(const std::shared_ptr<Backend>& backend, std::shared_ptr<MemoryPool> device,
                       const Limits& limits)
    : backend_(backend),
      device_(std::move(device)),
      host_(std::make_shared<MemoryPool>(backend, MemorySpace::kStaging, limits.max_shared_bytes,
                                         "max_shared_bytes")),
      max_count_(limits.max_shared_buffers) {}

absl::StatusOr<std::shared_ptr<const SharedMemory>> SharedPool::Take(MemorySpace space,
                                                                     size_t bytes) {
  // The memory is freed first, and its room afterwards.
  struct Holding {
    std::shared_ptr<void> counted;
    std::shared_ptr<void> room;
    std::shared_ptr<const SharedMemory> memory;
  };
  const auto holding = std::make_shared<Holding>();
  const uint64_t count = ++*count_;
  holding->counted = std::shared_ptr<void>(nullptr, [counter = count_](void*) { --*counter; });
  ABSL_RETURN_IF_ERROR(CheckLimit("shared buffers", count, max_count_, "max_shared_buffers"));
  MemoryPool& pool = space == MemorySpace::kDevice ? *device_ : *host_;
  ABSL_ASSIGN_OR_RETURN(holding->room, pool.Reserve(bytes));
  auto memory = backend_->Share(space, bytes);
  if (absl::IsResourceExhausted(memory.status())) {  // Other processes may share the device.
    pool.Trim(absl::ZeroDuration());
    memory = backend_->Share(space, bytes);
  }
  ABSL_ASSIGN_OR_RETURN(holding->memory, std::move(memory));
  return std::shared_ptr<const SharedMemory>(holding, holding->memory.get());
}

}  // namespace fp8d
