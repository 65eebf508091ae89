#include "fp8d/tensor.h"

#include <algorithm>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cpp/tensors/cuda_driver.h"
#include "client/cpp/tensors/host_memory.h"
#include "client/cpp/tensors/strided.h"

namespace fp8d::client {

size_t ElementSize(DType dtype) {
  switch (dtype) {
    case DType::kFp32:
      return 4;
    case DType::kBf16:
    case DType::kFp16:
      return 2;
    case DType::kE4M3:
    case DType::kE5M2:
    case DType::kE8M0:
      return 1;
  }
  return 0;  // A newer server may send a type that has no name here.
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

Tensor::Tensor(DType dtype, Shape shape, std::shared_ptr<std::byte> data, size_t size,
               const std::optional<Gpu>& gpu)
    : dtype_(dtype), shape_(std::move(shape)), data_(std::move(data)), size_(size), gpu_(gpu) {}

absl::StatusOr<Tensor> Tensor::Allocate(DType dtype, Shape shape, const std::optional<Gpu>& gpu) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  std::shared_ptr<std::byte> data;
  if (gpu) {
    ABSL_ASSIGN_OR_RETURN(data, internal::cuda::Allocate(gpu->ordinal, size));
  } else if (data = internal::AllocateHost(size); data == nullptr) {
    return absl::ResourceExhaustedError(
        absl::StrCat("this process has no memory for ", Name(dtype), " ", ToString(shape)));
  }
  return Tensor(dtype, std::move(shape), std::move(data), size, gpu);
}

absl::StatusOr<Tensor> Tensor::CopyOf(const TensorView& view, const std::optional<Gpu>& gpu) {
  ABSL_RETURN_IF_ERROR(view.Validate());
  if (!view.gpu && !gpu) {
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, Allocate(view.dtype, view.shape));
    internal::Gather(view.bytes.data(), view.shape, view.strides, ElementSize(view.dtype),
                     tensor.mutable_bytes());
    return tensor;
  }
  if (internal::IsContiguous(view)) {
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, Allocate(view.dtype, view.shape, gpu));
    ABSL_RETURN_IF_ERROR(internal::cuda::Copy(view.gpu ? *view.gpu : *gpu, tensor.data_.get(),
                                              view.bytes.data(), tensor.size_));
    return tensor;
  }
  // The client has no kernels, so strided elements are gathered on the host.
  TensorView on_host = view;
  Tensor extent;
  if (view.gpu) {
    const size_t size = internal::Extent(view).value();
    ABSL_ASSIGN_OR_RETURN(
        extent,
        CopyOf({DType::kE8M0, {static_cast<int64_t>(size)}, view.bytes.first(size), {}, view.gpu}));
    on_host.bytes = extent.bytes();
    on_host.gpu.reset();
  }
  ABSL_ASSIGN_OR_RETURN(Tensor packed, CopyOf(on_host));
  if (gpu) return CopyOf(packed.view(), gpu);
  return packed;
}

absl::StatusOr<Tensor> Tensor::Adopt(DType dtype, Shape shape, std::shared_ptr<std::byte> data,
                                     const std::optional<Gpu>& gpu) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  if (data == nullptr && size > 0) return absl::InvalidArgumentError("the memory is null");
  return Tensor(dtype, std::move(shape), std::move(data), size, gpu);
}

const Shape& Tensor::shape() const {
  static const absl::NoDestructor<Shape> none(Shape{0});
  return data_ == nullptr && shape_.empty() ? *none : shape_;
}

std::span<const float> Tensor::floats() const {
  if (dtype_ != DType::kFp32 || gpu_) return {};
  return {reinterpret_cast<const float*>(data_.get()), bytes().size() / sizeof(float)};
}

}  // namespace fp8d::client
