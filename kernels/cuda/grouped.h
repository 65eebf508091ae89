// Launches the jobs of kernels/grouped.h.

#ifndef FP8D_KERNELS_CUDA_GROUPED_H_
#define FP8D_KERNELS_CUDA_GROUPED_H_

#include <cuda_runtime_api.h>

#include <cstdint>

#include "kernels/grouped.h"

namespace fp8d::cuda {

// routing.cu
cudaError_t LaunchGrouped(const RouteJob& job, cudaStream_t stream);
cudaError_t LaunchGrouped(const CombineJob& job, cudaStream_t stream);
cudaError_t LaunchGrouped(const RouterGradientJob& job, cudaStream_t stream);

// grouped_cast.cu
cudaError_t LaunchGrouped(const GroupedCastJob& job, cudaStream_t stream);
cudaError_t LaunchGrouped(const GroupedSampleJob& job, cudaStream_t stream);
cudaError_t LaunchGrouped(const RecordAmaxesJob& job, cudaStream_t stream);

// grouped_matmul.cu, for Hopper alone.
cudaError_t LaunchGrouped(const GroupedMatmulJob& job, cudaStream_t stream);

template <typename Job>
cudaError_t LaunchKernel(void (*kernel)(Job), int64_t blocks, int threads, Job job,
                         cudaStream_t stream, size_t shared_bytes = 0) {
  void* arguments[] = {&job};
  return cudaLaunchKernel(reinterpret_cast<const void*>(kernel), static_cast<uint32_t>(blocks),
                          threads, arguments, shared_bytes, stream);
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_GROUPED_H_
