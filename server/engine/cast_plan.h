// A CastJob before its memory has addresses. Quantize and the layers build their casts this way.

#ifndef FP8D_SERVER_ENGINE_CAST_PLAN_H_
#define FP8D_SERVER_ENGINE_CAST_PLAN_H_

#include <memory>
#include <optional>
#include <string>

#include "kernels/jobs.h"
#include "server/engine/planner.h"
#include "server/engine/source_plan.h"

namespace fp8d {

// A Target in the client's rows and columns.
struct TargetPlan {
  ScaleRule rule;
  float tensor_scale = 0;
  ScaleLayout layout;
  Place group_scales;
  PlacedRows data;
  PlacedRows transposed;
  Place scale;
  Place scale_inv;
  Place amax;
  Place e8m0;
  Place tally;
  Place scratch;
  // The slot that the amax goes to; empty for none.
  std::string slot;

  // Takes the scale from a slot's history, where it has one. Set `rule` first.
  absl::Status UseSlot(const Delayed& delayed, Planner& planner);
  // The tensor-wide scale, given the amax that the cast found.
  TensorScale ScaleGiven(float found_amax) const;
  Target Resolve(bool transpose) const;
};

class CastPlan {
 public:
  // Reserves the tallies and the scratch memory.
  CastPlan(const SourcePlan& source, std::optional<TargetPlan> target, Planner& planner);

  void AddTwin(TargetPlan twin, Planner& planner);
  // These two need a source that is not column-major.
  void AddWide(PlacedRows wide, DType dtype) {
    wide_ = wide;
    wide_dtype_ = dtype;
  }
  void AddSums(Place total, Planner& planner) {
    sums_ = PlacedSums::Reserve(total, source_.rows, source_.cols, planner);
  }
  void MeasureError(Planner& planner) { error_ = planner.workspace().Accumulator<ErrorSums>(); }

  // Adds the job, unless there is nothing to write.
  void AddTo(std::vector<CastJob>& jobs) const;

  // Once the results are on the host: records the amax in the slot and counts for the metrics.
  Tally Finish(Planner& planner) const;
  std::optional<Statistics> ReadStatistics(const Planner& planner) const;

  const TargetPlan& target() const { return target_; }

 private:
  void Reserve(TargetPlan& target, Planner& planner) const;

  SourcePlan source_;
  TargetPlan target_;
  // Behind a pointer, since a batch holds thousands of plans without one.
  std::shared_ptr<TargetPlan> twin_;
  PlacedRows wide_;
  DType wide_dtype_ = DType::kBf16;
  PlacedSums sums_;
  Place moments_;
  Place error_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_CAST_PLAN_H_
