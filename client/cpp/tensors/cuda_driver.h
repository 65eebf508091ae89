// The little that the client needs of CUDA. The driver is loaded at first use, and all work is in
// a GPU's primary context, which the CUDA runtime uses too. Thread-safe.

#ifndef FP8D_CLIENT_CPP_TENSORS_CUDA_DRIVER_H_
#define FP8D_CLIENT_CPP_TENSORS_CUDA_DRIVER_H_

#include <cstddef>
#include <memory>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "fp8d/tensor.h"

// Failures are FAILED_PRECONDITION, or RESOURCE_EXHAUSTED for a lack of memory.
namespace fp8d::client::internal::cuda {

// This process's ordinal for the GPU with these 16 bytes; -1 if it sees none.
absl::StatusOr<int> FindOrdinal(std::string_view uuid);

absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int ordinal, size_t size);

// Maps memory that another process exported. The descriptor stays the caller's.
absl::StatusOr<std::shared_ptr<std::byte>> Import(int ordinal, int descriptor, size_t size);

// Either end may lie on the host or on a GPU. This only queues the copy on `gpu`'s stream.
absl::Status StartCopy(const Gpu& gpu, std::byte* to, const std::byte* from, size_t size);
absl::Status Synchronize(const Gpu& gpu);

inline absl::Status Copy(const Gpu& gpu, std::byte* to, const std::byte* from, size_t size) {
  const absl::Status started = StartCopy(gpu, to, from, size);
  return started.ok() && size > 0 ? Synchronize(gpu) : started;
}

}  // namespace fp8d::client::internal::cuda

#endif  // FP8D_CLIENT_CPP_TENSORS_CUDA_DRIVER_H_
