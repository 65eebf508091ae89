#include "client/cpp/tensors/strided.h"

#include <algorithm>
#include <cstring>
#include <vector>

namespace fp8d::client::internal {
namespace {

// With the size known at compile time, each element is one move rather than a call.
template <size_t kSize>
void GatherElements(const std::byte* from, size_t step, size_t count, std::byte* to) {
  for (size_t i = 0; i < count; ++i) std::memcpy(to + i * kSize, from + i * step, kSize);
}

void GatherRow(const std::byte* from, size_t stride, size_t count, size_t size, std::byte* to) {
  if (stride == 1) {
    std::memcpy(to, from, count * size);
  } else if (size == 2) {
    GatherElements<2>(from, stride * size, count, to);
  } else if (size == 4) {
    GatherElements<4>(from, stride * size, count, to);
  } else {
    for (size_t i = 0; i < count; ++i) std::memcpy(to + i * size, from + i * stride * size, size);
  }
}

}  // namespace

Matrix Fold(const Shape& shape) {
  Matrix matrix;
  for (const int64_t dimension : shape) {
    matrix.rows *= matrix.columns;
    matrix.columns = dimension;
  }
  return matrix;
}

std::optional<size_t> Extent(const TensorView& view) {
  size_t elements = Fold(view.shape).elements();
  if (elements > 0 && !view.strides.empty()) {
    elements = 1;
    for (size_t i = 0; i < view.shape.size(); ++i) {
      size_t reach = 0;
      if (__builtin_mul_overflow(view.shape[i] - 1, view.strides[i], &reach) ||
          __builtin_add_overflow(elements, reach, &elements)) {
        return std::nullopt;
      }
    }
  }
  size_t bytes = 0;
  if (__builtin_mul_overflow(elements, ElementSize(view.dtype), &bytes)) return std::nullopt;
  return bytes;
}

bool IsContiguous(const TensorView& view) {
  if (std::ranges::count(view.shape, 0) > 0) return true;
  int64_t expected = 1;
  for (size_t i = view.strides.size(); i-- > 0;) {
    if (view.shape[i] != 1 && view.strides[i] != expected) return false;
    expected *= view.shape[i];
  }
  return true;
}

void Gather(const std::byte* from, const Shape& shape, std::span<const int64_t> strides,
            size_t element_size, std::span<std::byte> to) {
  if (to.empty()) return;
  if (strides.empty()) {
    std::memcpy(to.data(), from, to.size());
    return;
  }
  const size_t row_bytes = shape.back() * element_size;
  std::vector<int64_t> index(shape.size() - 1);
  int64_t offset = 0;
  for (size_t done = 0; done < to.size(); done += row_bytes) {
    GatherRow(from + offset * element_size, strides.back(), shape.back(), element_size, &to[done]);
    for (size_t i = index.size(); i-- > 0;) {
      if (++index[i] < shape[i]) {
        offset += strides[i];
        break;
      }
      offset -= (shape[i] - 1) * strides[i];
      index[i] = 0;
    }
  }
}

}  // namespace fp8d::client::internal
