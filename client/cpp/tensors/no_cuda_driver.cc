// Stands in for cuda_driver.cc in a build that has no cuda.h.

#include "client/cpp/tensors/cuda_driver.h"

namespace fp8d::client::internal::cuda {
namespace {

absl::Status NoDriver() {
  return absl::FailedPreconditionError(
      "this client loads no CUDA driver: it was built with -DFP8D_CUDA=OFF");
}

}  // namespace

absl::StatusOr<int> FindOrdinal(std::string_view) { return NoDriver(); }

absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int, size_t size) {
  if (size == 0) return nullptr;
  return NoDriver();
}

absl::StatusOr<std::shared_ptr<std::byte>> Import(int, int, size_t) { return NoDriver(); }

absl::Status StartCopy(const Gpu&, std::byte*, const std::byte*, size_t size) {
  return size == 0 ? absl::OkStatus() : NoDriver();
}

absl::Status Synchronize(const Gpu&) { return NoDriver(); }

}  // namespace fp8d::client::internal::cuda
