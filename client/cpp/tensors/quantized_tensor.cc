#include "fp8d/quantize.h"

#include <utility>

#include "client/cpp/tensors/strided.h"

namespace fp8d::client {

Shape ScaleShape(const Shape& shape, Granularity granularity) {
  if (granularity == Granularity::kTensor) return {};
  const auto groups = [](int64_t length, int64_t size) {
    return size == 0 ? 1 : (length + size - 1) / size;
  };
  const internal::Matrix matrix = internal::Fold(shape);
  const internal::Matrix group = internal::GroupSize(granularity);
  return {groups(matrix.rows, group.rows), groups(matrix.columns, group.columns)};
}

DequantizeItem QuantizedTensor::ToDequantizeItem(DType dtype) const {
  TensorView payload = data.view();
  if (layout == Layout::kTransposed) {
    const auto [columns, rows] = internal::Fold(transposed.shape());
    payload = {
        transposed.dtype(), {rows, columns}, transposed.bytes(), {1, rows}, transposed.gpu()};
  }
  return {name, std::move(payload), granularity, scale_inv.view(), dtype};
}

}  // namespace fp8d::client
