#include "server/operations/read_source.h"

#include "server/base/errors.h"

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
  return PlacedRows::Of(input);
}

absl::Status AddNorm(const Norm& norm, const Tensor& input, Planner& planner, ProducedSource& to) {
  if (!IsFinite(norm.eps) || norm.eps < 0) {
    return Invalid("the norm's eps is ", norm.eps, ", but must be finite and not negative");
  }
  SourcePlan& source = to.source;
  source.producer = norm.kind;
  source.eps = norm.eps;
  if (norm.weight) {
    ABSL_ASSIGN_OR_RETURN(source.weight, planner.ReadVector(*norm.weight, source.cols),
                          In(_, "the norm's weight"));
  }
  if (norm.bias) {
    ABSL_ASSIGN_OR_RETURN(source.bias, planner.ReadVector(*norm.bias, source.cols),
                          In(_, "the norm's bias"));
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
  source.producer = Producer::kSwiGlu;
  if (swiglu.up) {
    ABSL_ASSIGN_OR_RETURN(source.second, ReadSecond(*swiglu.up, input, planner),
                          In(_, "SwiGLU's up"));
    return absl::OkStatus();
  }
  if (source.cols % 2 != 0) {
    return Invalid("SwiGLU without `up` splits each row in two, but ", Describe(input),
                   " has an odd width");
  }
  source = SourcePlan::SwiGluOf(source.input);
  to.shape.back() = source.cols;
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<ProducedSource> ReadSource(const Tensor& input, const ProducerSpec& producer,
                                          Planner& planner, Traffic traffic) {
  ABSL_ASSIGN_OR_RETURN(const Input first, planner.ReadWide(input, traffic));
  ProducedSource result{SourcePlan::Of(first), input.shape};
  if (std::holds_alternative<std::monostate>(producer)) return result;
  ABSL_RETURN_IF_ERROR(RequireContiguousRows(first));
  const auto* norm = std::get_if<Norm>(&producer);
  ABSL_RETURN_IF_ERROR(norm != nullptr
                           ? AddNorm(*norm, input, planner, result)
                           : AddSwiGlu(std::get<SwiGlu>(producer), input, planner, result));
  return result;
}

}  // namespace fp8d
