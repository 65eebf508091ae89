#ifndef FP8D_KERNELS_CUDA_STREAM_H_
#define FP8D_KERNELS_CUDA_STREAM_H_

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/backend.h"

struct CUstream_st;

namespace fp8d::cuda {

// A stream of GPU `device` that times each launch with CUDA events.
absl::StatusOr<std::unique_ptr<Stream>> NewStream(int device, Priority priority);

// Launches on the caller's stream and records no events, so that a graph can capture the work.
absl::StatusOr<std::unique_ptr<Stream>> BorrowStream(int device, CUstream_st* stream);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_STREAM_H_
