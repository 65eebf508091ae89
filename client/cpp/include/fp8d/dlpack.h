// Exchanges tensors with other libraries, through DLPack 1.x. Bring your own <dlpack/dlpack.h>.

#ifndef FP8D_DLPACK_H_
#define FP8D_DLPACK_H_

#include "absl/status/statusor.h"
#include "fp8d/tensor.h"

struct DLManagedTensorVersioned;

namespace fp8d::client {

// Copies nothing. The result owns the elements until its `deleter` is called.
DLManagedTensorVersioned* ToDLPack(Tensor tensor);

// A view of `tensor`, which stays the caller's. For one on a GPU, `stream` is as in Gpu::stream.
absl::StatusOr<TensorView> ViewDLPack(const DLManagedTensorVersioned& tensor,
                                      CUstream_st* stream = nullptr);

}  // namespace fp8d::client

#endif  // FP8D_DLPACK_H_
