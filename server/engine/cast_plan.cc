#include "server/engine/cast_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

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
    source.weight = weight.place;
    source.stored.weight.dtype = weight.dtype;
  }
  if (norm.bias) {
    ABSL_ASSIGN_OR_RETURN(const Input bias, planner.ReadVector(*norm.bias, source.cols),
                          In(_, "the norm's bias"));
    source.bias = bias.place;
    source.stored.bias.dtype = bias.dtype;
  }
  if (norm.residual) {
    ABSL_ASSIGN_OR_RETURN(source.second, ReadSecond(*norm.residual, input, planner),
                          In(_, "the residual"));
    ABSL_ASSIGN_OR_RETURN(to.residual_sum,
                          planner.Write(input.dtype, input.shape, norm.residual_sum_to),
                          In(_, "residual_sum_to"));
    source.sum = {to.residual_sum->place, source.cols};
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
  source.weight.data = weight.get();
  source.bias.data = bias.get();
  source.sum = sum.get<void>();
  return source;
}

absl::StatusOr<ProducedSource> PlanSource(const Tensor& input, const ProducerSpec& producer,
                                          Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const Input first, planner.ReadWide(input));
  ProducedSource result{SourcePlan::Of(first), input.shape};
  if (std::holds_alternative<std::monostate>(producer)) return result;
  ABSL_RETURN_IF_ERROR(RequireContiguousRows(first));
  const auto* norm = std::get_if<Norm>(&producer);
  ABSL_RETURN_IF_ERROR(norm != nullptr
                           ? AddNorm(*norm, input, planner, result)
                           : AddSwiGlu(std::get<SwiGlu>(producer), input, planner, result));
  return result;
}

absl::Status TargetPlan::UseSlot(const Delayed& delayed, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("delayed scaling"));
  ABSL_ASSIGN_OR_RETURN(const std::optional<float> from_history,
                        session->scaling.Use(delayed.slot, rule.format, delayed.record));
  rule.margin = static_cast<uint8_t>(session->scaling.options().margin);
  if (from_history) tensor_scale = rule.pow2 ? FloorToPow2(*from_history) : *from_history;
  if (delayed.record) slot = delayed.slot;
  return absl::OkStatus();
}

TensorScale TargetPlan::ScaleGiven(float found_amax) const {
  const float used = tensor_scale != 0 ? tensor_scale : ScaleFromAmax(found_amax, rule);
  return {used, InverseScale(used), found_amax};
}

CastPlan::CastPlan(const SourcePlan& source, TargetPlan target, Planner& planner)
    : source_(source), target_(std::move(target)) {
  Workspace& workspace = planner.workspace();
  target_.tally = workspace.Accumulator<Tally>();
  const Group group = target_.layout.group;
  if (source_.empty()) {
    if (group.is_tensor() || group.Count(source.rows, source.cols) == 0) return;
    // Rows or columns with no elements still have scales: those of a single zero each.
    const int64_t rows = std::max<int64_t>(source.rows, 1);
    const int64_t cols = std::max<int64_t>(source.cols, 1);
    source_ = SourcePlan::Of(
        {{rows, cols, cols}, DType::kBf16, workspace.Zeroed(rows * cols * SizeOf(DType::kBf16))});
    target_.data = {workspace.Scratch(rows * cols), cols};
    target_.transposed = {};
  }
  scratch_ = workspace.Zeroed(planner.backend().ScratchBytes(
      source_.stored, source_.column_major ? group.Transposed() : group));
}

void CastPlan::AddTo(std::vector<CastJob>& jobs) const {
  if (source_.empty()) return;
  const bool flip = source_.column_major;
  jobs.push_back(
      {.source = source_.Resolve(),
       .target = {.rule = target_.rule,
                  .tensor_scale = target_.tensor_scale,
                  .group_scales = target_.group_scales.get<float>(),
                  .layout = flip ? target_.layout.Transposed() : target_.layout,
                  .data = (flip ? target_.transposed : target_.data).get<uint8_t>(),
                  .transposed = (flip ? target_.data : target_.transposed).get<uint8_t>(),
                  .scale = target_.scale.get<float>(),
                  .scale_inv = target_.scale_inv.get<float>(),
                  .amax = target_.amax.get<float>(),
                  .e8m0 = target_.e8m0.get<uint8_t>(),
                  .tally = target_.tally.get<Tally>()},
       .error = error_.get<ErrorSums>(),
       .scratch = scratch_.get()});
}

Tally CastPlan::Finish(Planner& planner) const {
  const auto& tally = planner.workspace().Read<Tally>(target_.tally);
  planner.Count({tally.nonfinite, tally.clipped});
  if (!target_.slot.empty()) planner.session().scaling.Record(target_.slot, tally.amax);
  return tally;
}

std::optional<Statistics> CastPlan::ReadStatistics(const Planner& planner) const {
  if (!error_) return std::nullopt;
  const auto& error = planner.workspace().Read<ErrorSums>(error_);
  const auto& tally = planner.workspace().Read<Tally>(target_.tally);
  const auto size = static_cast<double>(std::max<int64_t>(source_.rows * source_.cols, 1));
  return Statistics{static_cast<double>(error.flushed) / size,
                    static_cast<double>(tally.clipped) / size,
                    error.noise == 0 ? std::numeric_limits<double>::infinity()
                                     : 10 * std::log10(error.signal / error.noise)};
}

}  // namespace fp8d
