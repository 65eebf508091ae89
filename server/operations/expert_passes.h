// Forward and Backward for a block of experts.

#ifndef FP8D_SERVER_OPERATIONS_EXPERT_PASSES_H_
#define FP8D_SERVER_OPERATIONS_EXPERT_PASSES_H_

#include "server/operations/planner.h"

namespace fp8d {

// The caller has checked `output_dtype` and `keep_as`.
absl::StatusOr<PlannedOperation> PlanExperts(const op::Forward& op, Planner& planner);
// `handle` holds experts, and the caller has used it up.
absl::StatusOr<PlannedOperation> PlanExperts(const op::Backward& op, const Handle& handle,
                                             Planner& planner);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_EXPERT_PASSES_H_
