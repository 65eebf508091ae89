#include "server/engine/cast_plan.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

#include "server/errors.h"

namespace fp8d {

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

Target TargetPlan::Resolve(bool transpose) const {
  return {.rule = rule,
          .tensor_scale = tensor_scale,
          .group_scales = group_scales.get<float>(),
          .layout = transpose ? layout.Transposed() : layout,
          .data = (transpose ? transposed : data).get<uint8_t>(),
          .transposed = (transpose ? data : transposed).get<uint8_t>(),
          .scale = scale.get<float>(),
          .scale_inv = scale_inv.get<float>(),
          .amax = amax.get<float>(),
          .e8m0 = e8m0.get<uint8_t>(),
          .tally = tally.get<Tally>(),
          .scratch = scratch.get()};
}

CastPlan::CastPlan(const SourcePlan& source, std::optional<TargetPlan> target, Planner& planner)
    : source_(source) {
  Workspace& workspace = planner.workspace();
  if (source.stored.has_moments() && !source.empty()) {
    moments_ = workspace.Scratch(source.rows * sizeof(Moments));
  }
  if (!target) return;
  target_ = *std::move(target);
  const Group group = target_.layout.group;
  if (source.empty() && !group.is_tensor() && group.Count(source.rows, source.cols) > 0) {
    // Rows or columns with no elements still have scales: those of a single zero each.
    const int64_t rows = std::max<int64_t>(source.rows, 1);
    const int64_t cols = std::max<int64_t>(source.cols, 1);
    source_ = SourcePlan::Of(Input::Contiguous(
        rows, cols, DType::kBf16, workspace.Zeroed(rows * cols * SizeOf(DType::kBf16))));
    target_.data = {workspace.Scratch(rows * cols), cols};
    target_.transposed = {};
  }
  Reserve(target_, planner);
}

void CastPlan::Reserve(TargetPlan& target, Planner& planner) const {
  const Group group = target.layout.group;
  target.tally = planner.workspace().Accumulator<Tally>();
  target.scratch = planner.workspace().Zeroed(planner.backend().ScratchBytes(
      source_.stored.rows, source_.stored.cols, source_.column_major ? group.Transposed() : group));
}

void CastPlan::AddTwin(TargetPlan twin, Planner& planner) {
  twin_ = std::make_shared<TargetPlan>(std::move(twin));
  Reserve(*twin_, planner);
}

void CastPlan::AddTo(std::vector<CastJob>& jobs) const {
  if (source_.empty()) return;
  jobs.push_back({.source = source_.Resolve(),
                  .target = target_.Resolve(source_.column_major),
                  .twin = twin_ != nullptr ? twin_->Resolve(source_.column_major) : Target{},
                  .wide = wide_.get<void>(),
                  .wide_dtype = wide_dtype_,
                  .sums = sums_.get(),
                  .error = error_.get<ErrorSums>()});
  jobs.back().source.moments = moments_.get<Moments>();
}

Tally CastPlan::Finish(Planner& planner) const {
  if (!target_.tally) return {};
  const auto& tally = planner.workspace().Read<Tally>(target_.tally);
  planner.Count(
      {tally.nonfinite, tally.clipped, static_cast<uint64_t>(source_.rows * source_.cols)});
  if (!target_.slot.empty()) planner.Record(target_.slot, tally.amax);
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
