#ifndef FP8D_KERNELS_CUDA_BACKEND_H_
#define FP8D_KERNELS_CUDA_BACKEND_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

namespace fp8d::cuda {

// Opens GPU `index`. NOT_FOUND means that this machine or this build has no such GPU, or that it
// has no FP8; any other error, that it is there and cannot be used.
absl::StatusOr<std::unique_ptr<Backend>> NewBackend(int index);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_BACKEND_H_
