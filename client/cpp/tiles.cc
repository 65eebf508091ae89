#include "client/cpp/tiles.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "client/cpp/strided.h"

namespace fp8d::client::internal {
namespace {

// A rectangle of a matrix. It may reach past the far edges.
struct Tile {
  int64_t row;
  int64_t column;
  Matrix size;
};

// The producer's operand that has the input's shape, if there is one.
template <typename Options>
auto* SecondInput(Options& options) {
  auto* norm = std::get_if<Norm>(&options.producer);
  auto* swiglu = std::get_if<SwiGlu>(&options.producer);
  auto* view = norm ? &norm->residual : swiglu ? &swiglu->up : nullptr;
  return view && *view ? &**view : nullptr;
}

bool HasProducer(const QuantizeOptions& options) {
  return !std::holds_alternative<std::monostate>(options.producer);
}

// Gives `view` the shape `matrix` and two strides. A copy, if that takes one, goes to `copies`.
absl::Status MakeMatrix(TensorView& view, Matrix matrix, std::vector<Tensor>& copies) {
  const Shape shape = {matrix.rows, matrix.columns};
  if (!IsContiguous(view)) {
    if (view.shape == shape) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(copies.emplace_back(), Tensor::CopyOf(view));
    view = copies.back().view();
  }
  view = {view.dtype, shape, view.bytes, {matrix.columns, 1}};
  return absl::OkStatus();
}

void Crop(TensorView& matrix, const Tile& tile) {
  const int64_t first = tile.row * matrix.strides[0] + tile.column * matrix.strides[1];
  matrix.bytes = matrix.bytes.subspan(first * ElementSize(matrix.dtype));
  matrix.shape = {std::min(tile.size.rows, matrix.shape[0] - tile.row),
                  std::min(tile.size.columns, matrix.shape[1] - tile.column)};
}

// Copies `part`, unless it is empty, into `whole`, which the first part allocates.
absl::Status Paste(const Tensor& part, int64_t row, int64_t column, const Shape& shape,
                   Tensor& whole) {
  if (part.empty()) return absl::OkStatus();
  if (whole.empty()) {
    ABSL_ASSIGN_OR_RETURN(whole, Tensor::Allocate(part.dtype(), shape));
  }
  const Matrix from = Fold(part.shape());
  const Matrix to = Fold(shape);
  if (part.dtype() != whole.dtype() || row + from.rows > to.rows ||
      column + from.columns > to.columns) {
    return absl::DataLossError("the server sent a result of the wrong shape or type");
  }
  const size_t size = ElementSize(part.dtype());
  for (int64_t i = 0; i < from.rows; ++i) {
    std::memcpy(&whole.mutable_bytes()[((row + i) * to.columns + column) * size],
                &part.bytes()[i * from.columns * size], from.columns * size);
  }
  return absl::OkStatus();
}

double LoadElement(const std::byte* element, DType dtype) {
  uint32_t bits = 0;
  std::memcpy(&bits, element, ElementSize(dtype));
  if (dtype == DType::kFp16) return std::bit_cast<_Float16>(static_cast<uint16_t>(bits));
  return std::bit_cast<float>(dtype == DType::kBf16 ? bits << 16 : bits);
}

// Joins the tiles' statistics. SQNRs are weighed by their signals, which the server does not
// report.
class StatisticsSum {
 public:
  void Add(const TensorView& matrix, const Statistics& part) {
    double signal = 0;
    for (int64_t row = 0; row < matrix.shape[0]; ++row) {
      for (int64_t column = 0; column < matrix.shape[1]; ++column) {
        const int64_t index = row * matrix.strides[0] + column * matrix.strides[1];
        const double x =
            LoadElement(&matrix.bytes[index * ElementSize(matrix.dtype)], matrix.dtype);
        if (std::isfinite(x)) signal += x * x;
      }
    }
    const auto elements = static_cast<double>(matrix.shape[0] * matrix.shape[1]);
    elements_ += elements;
    flushed_ += part.flushed_share * elements;
    clipped_ += part.clipped_share * elements;
    signal_ += signal;
    if (signal > 0) noise_ += signal * std::pow(10, -part.sqnr_db / 10);
  }

  Statistics Total() const {
    return {flushed_ / elements_, clipped_ / elements_,
            noise_ > 0 ? 10 * std::log10(signal_ / noise_) : HUGE_VAL};
  }

 private:
  double elements_ = 0;
  double flushed_ = 0;
  double clipped_ = 0;
  double signal_ = 0;
  double noise_ = 0;
};

// `values` places the part among the elements, and `groups` among the scales.
absl::Status Join(const QuantizedTensor& part, const Tile& values, const Tile& groups,
                  const Shape& shape, QuantizedTensor& whole) {
  const Matrix matrix = Fold(shape);
  ABSL_RETURN_IF_ERROR(Paste(part.transposed, values.column, values.row,
                             {matrix.columns, matrix.rows}, whole.transposed));
  for (const auto field : {&QuantizedTensor::data, &QuantizedTensor::residual_sum}) {
    ABSL_RETURN_IF_ERROR(Paste(part.*field, values.row, values.column, shape, whole.*field));
  }
  const Shape table = ScaleShape(shape, whole.granularity);
  for (const auto field :
       {&QuantizedTensor::scale, &QuantizedTensor::scale_inv, &QuantizedTensor::amax}) {
    ABSL_RETURN_IF_ERROR(Paste(part.*field, groups.row, groups.column, table, whole.*field));
  }
  whole.nonfinite += part.nonfinite;
  whole.clipped += part.clipped;
  return absl::OkStatus();
}

}  // namespace

Shape CastShape(const QuantizeItem& item) {
  Shape shape = item.input.shape;
  const auto* swiglu = std::get_if<SwiGlu>(&item.options.producer);
  if (swiglu != nullptr && !swiglu->up && !shape.empty()) shape.back() /= 2;
  return shape;
}

bool CanTile(const QuantizeItem& item, int64_t max_groups) {
  const QuantizeOptions& options = item.options;
  const Shape shape = CastShape(item);
  const Matrix table = Fold(ScaleShape(shape, options.granularity));
  if (max_groups < 1 || table.elements() <= max_groups || Fold(shape).elements() == 0) return false;
  const auto* given = std::get_if<GivenScale>(&options.scaling);
  if (given != nullptr && Fold(given->scale.shape).elements() != table.elements()) return false;
  const TensorView* second = SecondInput(options);
  if (second != nullptr && second->shape != item.input.shape) return false;
  // A producer needs whole rows, and only the server sees the signal that it produces.
  return !HasProducer(options) || (table.columns <= max_groups && !options.statistics);
}

absl::StatusOr<QuantizedTensor> QuantizeInTiles(
    const QuantizeItem& item, int64_t max_groups,
    absl::FunctionRef<absl::StatusOr<QuantizedTensor>(const QuantizeItem&)> cast) {
  const Shape shape = CastShape(item);
  const Matrix input = Fold(item.input.shape);
  const Matrix table = Fold(ScaleShape(shape, item.options.granularity));
  QuantizeItem folded = item;
  std::vector<Tensor> copies;
  ABSL_RETURN_IF_ERROR(MakeMatrix(folded.input, input, copies));
  if (TensorView* second = SecondInput(folded.options)) {
    ABSL_RETURN_IF_ERROR(MakeMatrix(*second, input, copies));
  }
  if (auto* given = std::get_if<GivenScale>(&folded.options.scaling)) {
    ABSL_RETURN_IF_ERROR(MakeMatrix(given->scale, table, copies));
  }

  const Matrix group = GroupSize(item.options.granularity);
  const int64_t across = std::min(table.columns, max_groups);
  const Matrix step = {max_groups / across, across};
  const Matrix size = {step.rows >= table.rows ? input.rows : step.rows * group.rows,
                       across == table.columns ? input.columns : across * group.columns};
  QuantizedTensor whole{
      .name = item.name, .granularity = item.options.granularity, .layout = item.options.layout};
  StatisticsSum statistics;
  for (int64_t row = 0; row < table.rows; row += step.rows) {
    for (int64_t column = 0; column < table.columns; column += step.columns) {
      const Tile groups = {row, column, step};
      const Tile values = {row * group.rows, column * group.columns, size};
      QuantizeItem tile = folded;
      Crop(tile.input, values);
      if (TensorView* second = SecondInput(tile.options)) Crop(*second, values);
      if (auto* given = std::get_if<GivenScale>(&tile.options.scaling)) Crop(given->scale, groups);
      ABSL_ASSIGN_OR_RETURN(const QuantizedTensor part, cast(tile));
      ABSL_RETURN_IF_ERROR(Join(part, values, groups, shape, whole));
      if (part.statistics) statistics.Add(tile.input, *part.statistics);
    }
  }
  if (item.options.statistics) whole.statistics = statistics.Total();
  return whole;
}

}  // namespace fp8d::client::internal
