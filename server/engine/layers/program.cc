#include "server/engine/layers/program.h"

#include "server/errors.h"

namespace fp8d {
namespace {

ScaledMatrix Resolve(const Operand& operand) {
  const Input& matrix = operand.matrix;
  return {.data = matrix.place.get(),
          .dtype = matrix.dtype,
          .row_stride = matrix.row_stride,
          .col_stride = matrix.col_stride,
          .scale_inv = operand.scale_inv.get<float>(),
          .layout = operand.layout};
}

// Only block scales need the rows of `a` padded.
int64_t ProductRows(const Operand& a) {
  return a.layout.group.spans_cols() ? a.matrix.rows : a.padded_rows;
}

}  // namespace

void Program::Zero(Place place, size_t bytes) {
  if (bytes > 0) steps_.emplace_back([=](Stream& stream) { stream.Zero(place.get(), bytes); });
}

void Program::Convert(const Input& from, PlacedRows to, DType dtype, const Input& bias,
                      Place factor) {
  if (from.size() == 0) return;
  steps_.emplace_back([=](Stream& stream) {
    stream.Convert({{{.rows = from.rows,
                      .cols = from.cols,
                      .input = {from.place.get(), from.dtype, from.row_stride, from.col_stride,
                                factor.get<float>()},
                      .bias = {bias.place.get(), bias.dtype},
                      .output = to.get<void>(),
                      .output_dtype = dtype}}});
  });
}

void Program::Cast(const CastPlan& cast) {
  const auto shared = std::make_shared<CastPlan>(cast);
  steps_.emplace_back([shared](Stream& stream) {
    std::vector<CastJob> jobs;
    shared->AddTo(jobs);
    stream.Cast(jobs);
  });
  Afterwards([shared, &planner = planner_, counts = counts_] {
    const Tally tally = shared->Finish(planner);
    *counts = {counts->nonfinite + tally.nonfinite, counts->clipped + tally.clipped};
  });
}

void Program::Matmul(Product product, Place bias, PlacedRows to, DType dtype, bool accumulate) {
  Operand& b = product.b;
  if (product.a.layout.group == kRowGroup && b.layout.group.is_tensor()) {
    // Tensor cores take a scale for each row on both sides or on neither.
    const Place repeated = planner_.workspace().Scratch(b.padded_rows * sizeof(float));
    Convert({{1, b.padded_rows, 0, 0}, DType::kFp32, b.scale_inv}, {repeated, b.padded_rows},
            DType::kFp32);
    b.scale_inv = repeated;
    b.layout = ProductScales(kRowGroup, b.padded_rows, b.padded_depth);
  }
  steps_.emplace_back([=](Stream& stream) {
    stream.Matmul({.m = ProductRows(product.a),
                   .n = product.b.padded_rows,
                   .k = product.b.padded_depth,
                   .a = Resolve(product.a),
                   .b = Resolve(product.b),
                   .bias = bias.get(),
                   .output = to.get<void>(),
                   .output_dtype = dtype,
                   .fast_accumulation = product.fast_accumulation && IsFp8(product.a.matrix.dtype),
                   .accumulate = accumulate});
  });
}

void Program::Multiply(Product product, const Output& to) {
  Workspace& workspace = planner_.workspace();
  const int64_t rows = product.a.matrix.rows;
  const int64_t cols = product.b.matrix.rows;
  const int64_t padded_rows = ProductRows(product.a);
  const int64_t padded_cols = product.b.padded_rows;
  const bool via_fp32 = !IsFp8(product.a.matrix.dtype) && to.dtype == DType::kFp16;
  const DType dtype = via_fp32 ? DType::kFp32 : to.dtype;

  // Tensor cores add a bias only in 16 bits, so an fp32 result gets its bias afterwards.
  Place early_bias;
  const Input late_bias = dtype == DType::kFp32 ? product.bias : Input{};
  if (product.bias.place && !late_bias.place) {
    early_bias = product.bias.place;
    if (product.bias.dtype != dtype || padded_cols != cols) {
      early_bias = workspace.Zeroed(padded_cols * SizeOf(dtype));
      Convert(product.bias, {early_bias, cols}, dtype);
    }
  }
  const bool in_place = !via_fp32 && padded_rows == rows && padded_cols == cols &&
                        to.place.offset % kPlaceAlignment == 0;
  const Place place =
      in_place ? to.place : workspace.Scratch(padded_rows * padded_cols * SizeOf(dtype));
  Matmul(std::move(product), early_bias, {place, padded_cols}, dtype, /*accumulate=*/false);
  if (!in_place || late_bias.place) {
    Convert({{rows, cols, padded_cols}, dtype, place}, {to.place, cols}, to.dtype, late_bias);
  }
}

void Program::MultiplyInto(Product product, Place sums, bool accumulate) {
  const int64_t pitch = product.b.padded_rows;
  Matmul(std::move(product), {}, {sums, pitch}, DType::kFp32, accumulate);
}

Input Program::AsRows(const Input& input, DType dtype) {
  if (!input.is_column_major() && input.dtype == dtype) return input;
  Input copy = Input::Contiguous(input.rows, input.cols, dtype, {});
  copy.place = planner_.workspace().Scratch(copy.bytes);
  Convert(input, {copy.place, copy.cols}, dtype);
  return copy;
}

absl::StatusOr<Input> Program::Keep(const Input& input) {
  if (input.owner != nullptr && !input.is_column_major()) return input;
  ABSL_ASSIGN_OR_RETURN(const Kept memory, planner_.Keep(input.size() * SizeOf(input.dtype)));
  Convert(input, {memory->place(), input.cols}, input.dtype);
  return Input::Contiguous(input.rows, input.cols, input.dtype, memory->place(), memory);
}

PlannedOperation Program::Finish(std::function<Result(Counts)> collect) && {
  return {[steps = std::move(steps_)](Stream& stream) {
            for (const auto& step : steps) step(stream);
          },
          [afterwards = std::move(afterwards_), counts = counts_, collect = std::move(collect)] {
            for (const auto& step : afterwards) step();
            return collect(*counts);
          }};
}

absl::StatusOr<std::shared_ptr<const Layer>> FindLayer(std::string_view name, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a layer"));
  if (auto layer = session->layers.Find(name)) return layer;
  return absl::NotFoundError("it is not in this session");
}

void ReplaceLayer(Layer layer, Planner& planner) {
  const auto shared = std::make_shared<const Layer>(std::move(layer));
  planner.session().layers.Set(shared->info.name, shared);
}

absl::StatusOr<PlannedOperation> About(std::string_view kind, std::string_view name,
                                       absl::StatusOr<PlannedOperation> planned) {
  if (planned.ok() || name.empty()) return planned;
  return In(planned.status(), absl::StrCat(kind, " ", Quote(name)));
}

}  // namespace fp8d
