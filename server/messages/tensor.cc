#include "server/messages/tensor.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "server/base/errors.h"

namespace fp8d {
namespace {

absl::Status CheckShape(const Shape& shape, const Limits& limits) {
  ABSL_RETURN_IF_ERROR(CheckLimit("rank", shape.size(), limits.max_rank, "max_rank"));
  int64_t product = 1;  // Of all but the zeros, since [2^62, 0] still has 2^62 rows.
  for (const int64_t size : shape) {
    if (size < 0) return Invalid("the shape ", Describe(shape), " has a negative dimension");
    if (size > kMaxElements / product) {
      return Invalid("the shape ", Describe(shape), " overflows the limit of 2^40 elements");
    }
    product *= std::max<int64_t>(size, 1);
  }
  return absl::OkStatus();
}

absl::Status ApplyStrides(const Tensor& tensor, Folded& folded) {
  const auto refuse = [&](std::string_view cause) {
    return Invalid("the strides ", Describe(tensor.strides), " of ", Describe(tensor), " ", cause,
                   "; send a contiguous copy");
  };
  int64_t rows = 1;
  for (size_t i = tensor.shape.size(); i-- > 0;) {
    const int64_t size = tensor.shape[i];
    const int64_t stride = tensor.strides[i];
    if (size == 1) continue;
    if (stride < 0) return refuse("are negative");
    if (stride > kMaxElements / size) return refuse("overflow the limit of 2^40 elements");
    if (i + 1 == tensor.shape.size()) {
      folded.col_stride = stride;
      continue;
    }
    if (rows == 1) folded.row_stride = stride;
    if (stride != folded.row_stride * rows) return refuse("do not fold into rows");
    rows *= size;
  }
  if (folded.rows == 1 && folded.is_column_major()) folded.row_stride = 1;
  if (folded.col_stride != 1 && folded.row_stride != 1) {
    return refuse("make neither rows nor columns contiguous");
  }
  if (folded.is_column_major() ? folded.col_stride < folded.rows
                               : folded.row_stride < folded.cols) {
    return refuse("make elements overlap");
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Folded> Fold(const Tensor& tensor, const Limits& limits) {
  const Shape& shape = tensor.shape;
  ABSL_RETURN_IF_ERROR(CheckShape(shape, limits));
  if (!tensor.strides.empty() && tensor.strides.size() != shape.size()) {
    return Invalid(tensor.strides.size(), " strides given, but ", Describe(tensor), " needs ",
                   shape.size(), " or none");
  }
  Folded folded;
  for (size_t i = 0; i + 1 < shape.size(); ++i) folded.rows *= shape[i];
  folded.row_stride = folded.cols = shape.empty() ? 1 : shape.back();
  if (folded.size() == 0) return folded;
  if (!tensor.strides.empty()) {
    ABSL_RETURN_IF_ERROR(ApplyStrides(tensor, folded));
  }
  folded.bytes = SizeOf(tensor.dtype) * (1 + (folded.rows - 1) * folded.row_stride +
                                         (folded.cols - 1) * folded.col_stride);
  return folded;
}

std::string Describe(const Shape& shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

std::string Describe(const Tensor& tensor) {
  return absl::StrCat(Name(tensor.dtype), " ", Describe(tensor.shape));
}

}  // namespace fp8d
