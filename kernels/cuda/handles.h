// Owners of CUDA's handles, and CUDA's errors as statuses.

#ifndef FP8D_KERNELS_CUDA_HANDLES_H_
#define FP8D_KERNELS_CUDA_HANDLES_H_

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace fp8d::cuda {

template <auto kDestroy>
struct Destroyer {
  void operator()(auto* handle) const { kDestroy(handle); }
};

using OwnedStream = std::unique_ptr<CUstream_st, Destroyer<cudaStreamDestroy>>;
using OwnedEvent = std::unique_ptr<CUevent_st, Destroyer<cudaEventDestroy>>;
using DeviceMemory = std::unique_ptr<void, Destroyer<cudaFree>>;
using PinnedMemory = std::unique_ptr<void, Destroyer<cudaFreeHost>>;

inline absl::Status Check(cudaError_t error, std::string_view doing) {
  if (error == cudaSuccess) return absl::OkStatus();
  cudaGetLastError();  // Otherwise a library would take this error for its own.
  return {error == cudaErrorMemoryAllocation ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kInternal,
          absl::StrCat(doing, ": ", cudaGetErrorString(error), " (", cudaGetErrorName(error), ")")};
}

// An error that comes from running work poisons the whole CUDA context, and is UNAVAILABLE.
inline absl::Status Wait(int device, cudaStream_t stream) {
  const absl::Status ran = Check(cudaStreamSynchronize(stream), "running kernels");
  if (ran.ok()) return absl::OkStatus();
  return absl::UnavailableError(absl::StrCat("cuda:", device, " has failed while ", ran.message()));
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_HANDLES_H_
