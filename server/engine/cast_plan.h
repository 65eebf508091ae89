// The parts of a CastJob before its memory has addresses. Quantize, ComputeScales and the layers
// all build their casts from these.

#ifndef FP8D_SERVER_ENGINE_CAST_PLAN_H_
#define FP8D_SERVER_ENGINE_CAST_PLAN_H_

#include <optional>
#include <string>

#include "kernels/jobs.h"
#include "server/engine/planner.h"

namespace fp8d {

struct PlacedRows {
  Place place;
  int64_t pitch = 0;

  template <typename T>
  Rows<T> get() const {
    return {place.get<T>(), pitch};
  }
};

// The values to cast. `rows` and `cols` are the client's; `stored` is the matrix that kernels see,
// which for a column-major input is its transpose.
struct SourcePlan {
  int64_t rows = 0;
  int64_t cols = 0;
  bool column_major = false;
  Source stored;
  PlacedRows input;
  PlacedRows second;
  Place weight;
  Place bias;
  PlacedRows sum;

  static SourcePlan Of(const Input& input);
  bool empty() const { return rows == 0 || cols == 0; }
  Source Resolve() const;
};

// A source that may have a producer.
struct ProducedSource {
  SourcePlan source;
  Shape shape;
  std::optional<Output> residual_sum;
};

absl::StatusOr<ProducedSource> PlanSource(const Tensor& input, const ProducerSpec& producer,
                                          Planner& planner);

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
  // The slot that the amax goes to; empty for none.
  std::string slot;

  // Takes the scale from a slot's history, where it has one. Set `rule` first.
  absl::Status UseSlot(const Delayed& delayed, Planner& planner);
  // The tensor-wide scale, given the amax that the cast found.
  TensorScale ScaleGiven(float found_amax) const;
};

class CastPlan {
 public:
  // Reserves the tally and the scratch memory.
  CastPlan(const SourcePlan& source, TargetPlan target, Planner& planner);

  void MeasureError(Planner& planner) { error_ = planner.workspace().Accumulator<ErrorSums>(); }

  // Adds the job, unless there is nothing to write.
  void AddTo(std::vector<CastJob>& jobs) const;

  // Once the results are on the host: records the amax in the slot and counts for the metrics.
  Tally Finish(Planner& planner) const;
  std::optional<Statistics> ReadStatistics(const Planner& planner) const;

  const TargetPlan& target() const { return target_; }

 private:
  SourcePlan source_;
  TargetPlan target_;
  Place scratch_;
  Place error_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_CAST_PLAN_H_
