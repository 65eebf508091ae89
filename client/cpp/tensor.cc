#include "fp8d/tensor.h"

#include <algorithm>
#include <new>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cpp/strided.h"

namespace fp8d::client {

size_t ElementSize(DType dtype) {
  if (dtype == DType::kFp32) return 4;
  return dtype == DType::kBf16 || dtype == DType::kFp16 ? 2 : 1;
}

std::string ToString(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

absl::StatusOr<size_t> ByteSize(const Shape& shape, size_t element_size) {
  // Far above any memory, and low enough that small multiples and sums of sizes cannot overflow.
  constexpr size_t kMaxBytes = size_t{1} << 56;
  // Zeros are left out of the product, so that the folded rows of an empty tensor fit too.
  size_t bytes = element_size;
  bool empty = false;
  for (const int64_t dimension : shape) {
    if (dimension < 0) {
      return absl::InvalidArgumentError(
          absl::StrCat("the shape ", ToString(shape), " has a negative dimension"));
    }
    if (dimension == 0) {
      empty = true;
    } else if (__builtin_mul_overflow(bytes, dimension, &bytes) || bytes > kMaxBytes) {
      return absl::InvalidArgumentError(
          absl::StrCat("the size of the shape ", ToString(shape), " overflows"));
    }
  }
  return empty ? 0 : bytes;
}

TensorView TensorView::Of(std::span<const float> values, Shape shape) {
  return {DType::kFp32, std::move(shape), std::as_bytes(values)};
}

absl::Status TensorView::Validate() const {
  ABSL_RETURN_IF_ERROR(ByteSize(shape, ElementSize(dtype)).status());
  if (!strides.empty() && (strides.size() != shape.size() || std::ranges::min(strides) < 0)) {
    return absl::InvalidArgumentError(absl::StrCat("the shape ", ToString(shape),
                                                   " needs one stride a dimension, none negative, "
                                                   "but got ",
                                                   ToString(strides)));
  }
  const std::optional<size_t> extent = internal::Extent(*this);
  if (!extent) {
    return absl::InvalidArgumentError(absl::StrCat("the strides ", ToString(strides), " overflow"));
  }
  if (strides.empty() ? bytes.size() == *extent : bytes.size() >= *extent) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(
      bytes.size(), " bytes given, but ", Name(dtype), " ", ToString(shape),
      strides.empty() ? "" : " with strides " + ToString(strides), " needs ", *extent));
}

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, Shape shape) {
  Tensor tensor;
  ABSL_ASSIGN_OR_RETURN(tensor.size_, ByteSize(shape, ElementSize(dtype)));
  // NOLINTNEXTLINE(modernize-make-unique): it would zero the bytes, and throw on failure.
  tensor.data_.reset(new (std::nothrow) std::byte[tensor.size_]);
  if (tensor.data_ == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this process has no memory for ", Name(dtype), " ", ToString(shape)));
  }
  tensor.dtype_ = dtype;
  tensor.shape_ = std::move(shape);
  return tensor;
}

absl::StatusOr<Tensor> Tensor::CopyOf(const TensorView& view) {
  ABSL_RETURN_IF_ERROR(view.Validate());
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Allocate(view.dtype, view.shape));
  internal::Gather(view.bytes.data(), view.shape, view.strides, ElementSize(view.dtype),
                   tensor.mutable_bytes());
  return tensor;
}

std::span<const float> Tensor::floats() const {
  if (dtype_ != DType::kFp32) return {};
  return {reinterpret_cast<const float*>(data_.get()), bytes().size() / sizeof(float)};
}

}  // namespace fp8d::client
