#ifndef FP8D_SERVER_OPERATIONS_READ_SOURCE_H_
#define FP8D_SERVER_OPERATIONS_READ_SOURCE_H_

#include "core/source_plan.h"
#include "server/operations/planner.h"

namespace fp8d {

// A client's tensor behind its producer, if it has one.
struct ProducedSource {
  SourcePlan source;
  Shape shape;
};

// The caller gives a norm's residual sum its place, if it wants it.
absl::StatusOr<ProducedSource> ReadSource(const Tensor& input, const ProducerSpec& producer,
                                          Planner& planner, Traffic traffic = Traffic::kAny);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_READ_SOURCE_H_
