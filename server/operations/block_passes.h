// Forward and Backward for a block. core/block.h plans the kernels; this adds the session's layers,
// the call's tensors and the handle.

#ifndef FP8D_SERVER_OPERATIONS_BLOCK_PASSES_H_
#define FP8D_SERVER_OPERATIONS_BLOCK_PASSES_H_

#include "server/operations/planner.h"
#include "server/sessions/layer.h"

namespace fp8d {

// The caller has checked the options that a block shares with a layer, and has used `handle` up.
absl::StatusOr<PlannedOperation> PlanBlock(const op::Forward& op, Planner& planner);
absl::StatusOr<PlannedOperation> PlanBlock(const op::Backward& op, const Handle& handle,
                                           Planner& planner);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_BLOCK_PASSES_H_
