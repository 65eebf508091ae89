#ifndef FP8D_KERNELS_SHARED_MEMORY_H_
#define FP8D_KERNELS_SHARED_MEMORY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"

namespace fp8d {

// Shared memory comes in multiples of these.
inline constexpr size_t kSharedHostGranule = 4 << 10;
inline constexpr size_t kSharedDeviceGranule = 2 << 20;

// Zeroed memory that another process can map, given the descriptor. That mapping may outlive this
// object, so the memory is never reused.
struct SharedMemory {
  std::byte* data = nullptr;
  int descriptor = -1;
};

// A memfd whose size is sealed, so that no holder can make this mapping fault.
absl::StatusOr<std::shared_ptr<const SharedMemory>> NewSharedHostMemory(size_t bytes);

}  // namespace fp8d

#endif  // FP8D_KERNELS_SHARED_MEMORY_H_
