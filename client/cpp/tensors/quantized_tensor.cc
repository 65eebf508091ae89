#include "fp8d/quantize.h"

#include <utility>

#include "client/cpp/tensors/strided.h"

namespace fp8d::client {

Shape ScaleShape(const Shape& shape, Granularity granularity) {
  const auto [rows, columns] = internal::Fold(shape);
  const auto groups = [](int64_t length, int64_t size) { return (length + size - 1) / size; };
  switch (granularity) {
    case Granularity::kTensor:
      return {};
    case Granularity::kRow:
      return {rows, 1};
    case Granularity::kColumn:
      return {1, columns};
    case Granularity::k1x128:
      return {rows, groups(columns, 128)};
    case Granularity::k128x1:
      return {groups(rows, 128), columns};
    case Granularity::k128x128:
      return {groups(rows, 128), groups(columns, 128)};
    case Granularity::kMx:
      return {rows, groups(columns, 32)};
  }
  return {0, 0};  // No enumerator, so the server refuses it.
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
