#ifndef FP8D_CLIENT_CPP_TENSORS_STRIDED_H_
#define FP8D_CLIENT_CPP_TENSORS_STRIDED_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>

#include "fp8d/tensor.h"

namespace fp8d::client::internal {

struct Matrix {
  int64_t elements() const { return rows * columns; }

  int64_t rows = 1;
  int64_t columns = 1;
};

// ByteSize() must accept `shape`.
Matrix Fold(const Shape& shape);

// The bytes from a view's first element to the end of its last; absent on overflow. The view's
// shape must be valid, with one stride a dimension or none at all.
std::optional<size_t> Extent(const TensorView& view);

// `view` must be valid.
bool IsContiguous(const TensorView& view);

// Fills `to` with the elements at `from`, in row-major order. Strides are in elements.
void Gather(const std::byte* from, const Shape& shape, std::span<const int64_t> strides,
            size_t element_size, std::span<std::byte> to);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TENSORS_STRIDED_H_
