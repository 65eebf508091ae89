// Stands in for the CUDA back end in a build without it.

#include "kernels/cuda/backend.h"

namespace fp8d::cuda {

absl::StatusOr<std::unique_ptr<Backend>> NewBackend(int) {
  return absl::NotFoundError("this fp8d was built without CUDA (FP8D_CUDA=OFF)");
}

}  // namespace fp8d::cuda
