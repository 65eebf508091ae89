// A kernel's Source before its memory has addresses.

#ifndef FP8D_SERVER_ENGINE_SOURCE_PLAN_H_
#define FP8D_SERVER_ENGINE_SOURCE_PLAN_H_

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

struct PlacedSums {
  Place total;
  Place bands;

  static PlacedSums Reserve(Place total, int64_t rows, int64_t cols, Planner& planner);
  ColumnSums get() const { return {total.get<float>(), bands.get<float>()}; }
};

// `rows` and `cols` are the client's; `stored` is the matrix that kernels see, which for a
// column-major input is its transpose.
struct SourcePlan {
  int64_t rows = 0;
  int64_t cols = 0;
  bool column_major = false;
  Source stored;
  PlacedRows input;
  PlacedRows second;
  PlacedRows addend;
  Input weight;
  Input bias;
  PlacedRows sum;
  PlacedSums weight_gradient;
  PlacedSums bias_gradient;

  static SourcePlan Of(const Input& input);
  bool empty() const { return rows == 0 || cols == 0; }
  Source Resolve() const;
};

// A client's tensor behind its producer, if it has one.
struct ProducedSource {
  SourcePlan source;
  Shape shape;
  Input input;
};

// The caller gives a norm's residual sum its place, if it wants it.
absl::StatusOr<ProducedSource> PlanSource(const Tensor& input, const ProducerSpec& producer,
                                          Planner& planner, Traffic traffic = Traffic::kAny);

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_SOURCE_PLAN_H_
