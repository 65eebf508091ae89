#include "server/engine/source_plan.h"

#include "server/errors.h"

namespace fp8d {
namespace {

absl::Status RequireContiguousRows(const Input& input) {
  if (!input.is_column_major()) return absl::OkStatus();
  return Invalid("a norm or SwiGLU cannot read a transposed tensor; send one with contiguous rows");
}

// A producer's second matrix, which must match its first.
absl::StatusOr<PlacedRows> ReadSecond(const Tensor& second, const Tensor& first, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const Input input, planner.Read(second));
  if (second.dtype != first.dtype || second.shape != first.shape) {
    return Invalid("it is ", Describe(second), ", but the input is ", Describe(first));
  }
  ABSL_RETURN_IF_ERROR(RequireContiguousRows(input));
  return PlacedRows{input.place, input.row_stride};
}

absl::Status AddNorm(const Norm& norm, const Tensor& input, Planner& planner, ProducedSource& to) {
  if (!IsFinite(norm.eps) || norm.eps < 0) {
    return Invalid("the norm's eps is ", norm.eps, ", but must be finite and not negative");
  }
  SourcePlan& source = to.source;
  source.stored.producer = norm.kind;
  source.stored.eps = norm.eps;
  if (norm.weight) {
    ABSL_ASSIGN_OR_RETURN(const Input weight, planner.ReadVector(*norm.weight, source.cols),
                          In(_, "the norm's weight"));
    source.weight = weight;
  }
  if (norm.bias) {
    ABSL_ASSIGN_OR_RETURN(const Input bias, planner.ReadVector(*norm.bias, source.cols),
                          In(_, "the norm's bias"));
    source.bias = bias;
  }
  if (norm.residual) {
    ABSL_ASSIGN_OR_RETURN(source.second, ReadSecond(*norm.residual, input, planner),
                          In(_, "the residual"));
  } else if (norm.residual_sum_to) {
    return Invalid("residual_sum_to is set, but the norm has no residual");
  }
  return absl::OkStatus();
}

absl::Status AddSwiGlu(const SwiGlu& swiglu, const Tensor& input, Planner& planner,
                       ProducedSource& to) {
  SourcePlan& source = to.source;
  source.stored.producer = Producer::kSwiGlu;
  if (swiglu.up) {
    ABSL_ASSIGN_OR_RETURN(source.second, ReadSecond(*swiglu.up, input, planner),
                          In(_, "SwiGLU's up"));
    return absl::OkStatus();
  }
  if (source.cols % 2 != 0) {
    return Invalid("SwiGLU without `up` splits each row in two, but ", Describe(input),
                   " has an odd width");
  }
  to.shape.back() = source.stored.cols = source.cols /= 2;
  source.second = {source.input.place + source.cols * SizeOf(input.dtype), source.input.pitch};
  return absl::OkStatus();
}

}  // namespace

PlacedSums PlacedSums::Reserve(Place total, int64_t rows, int64_t cols, Planner& planner) {
  return {total,
          planner.workspace().Scratch(CeilDiv(rows, ColumnSums::kBandRows) * cols * sizeof(float))};
}

SourcePlan SourcePlan::Of(const Input& input) {
  const bool flip = input.is_column_major();
  return {.rows = input.rows,
          .cols = input.cols,
          .column_major = flip,
          .stored = {.rows = flip ? input.cols : input.rows,
                     .cols = flip ? input.rows : input.cols,
                     .dtype = input.dtype},
          .input = {input.place, flip ? input.col_stride : input.row_stride}};
}

Source SourcePlan::Resolve() const {
  Source source = stored;
  source.input = input.get<const void>();
  source.second = second.get<const void>();
  source.addend = addend.get<const void>();
  source.weight = {weight.place.get(), weight.dtype};
  source.bias = {bias.place.get(), bias.dtype};
  source.weight_gradient = weight_gradient.get();
  source.bias_gradient = bias_gradient.get();
  source.sum = sum.get<void>();
  return source;
}

absl::StatusOr<ProducedSource> PlanSource(const Tensor& input, const ProducerSpec& producer,
                                          Planner& planner, Traffic traffic) {
  ABSL_ASSIGN_OR_RETURN(const Input first, planner.ReadWide(input, traffic));
  ProducedSource result{SourcePlan::Of(first), input.shape, first};
  if (std::holds_alternative<std::monostate>(producer)) return result;
  ABSL_RETURN_IF_ERROR(RequireContiguousRows(first));
  const auto* norm = std::get_if<Norm>(&producer);
  ABSL_RETURN_IF_ERROR(norm != nullptr
                           ? AddNorm(*norm, input, planner, result)
                           : AddSwiGlu(std::get<SwiGlu>(producer), input, planner, result));
  return result;
}

}  // namespace fp8d
