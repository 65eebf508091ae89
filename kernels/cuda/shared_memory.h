#ifndef FP8D_KERNELS_CUDA_SHARED_MEMORY_H_
#define FP8D_KERNELS_CUDA_SHARED_MEMORY_H_

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "kernels/shared_memory.h"

namespace fp8d::cuda {

// Host memory that the GPU reaches at the same address.
absl::StatusOr<std::shared_ptr<const SharedMemory>> ShareHostMemory(int device, size_t bytes);

// Unlike a cudaIpcMemHandle_t, the descriptor needs no common PID or IPC namespace, and the memory
// lives until both processes have let go of it.
absl::StatusOr<std::shared_ptr<const SharedMemory>> ShareDeviceMemory(int device, size_t bytes);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_SHARED_MEMORY_H_
