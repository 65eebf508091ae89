#ifndef FP8D_SERVER_ENGINE_LAYERS_OPERANDS_H_
#define FP8D_SERVER_ENGINE_LAYERS_OPERANDS_H_

#include <optional>

#include "server/engine/layers/program.h"
#include "server/engine/layers/recipe.h"

namespace fp8d {

// How long an operand's memory must last.
enum class Lifetime { kUnused, kOperation, kKept };

// All that a layer wants from one read of X, W or G.
struct OperandRequest {
  TensorRules rules;
  Lifetime direct = Lifetime::kUnused;
  Lifetime transposed = Lifetime::kUnused;
  // For a tensor-wide scale: the margin, delayed scale and slot that Scaling() chose.
  TargetPlan scaling;
  // Each optional: a copy of the values, and their column sums in fp32.
  std::optional<Output> values;
  Place sums;
};

struct PlannedOperands {
  Operands operands;
  // The tally of the cast, if there is one.
  Place tally;
};

// The scaling of one of a layer's operands, from the slot "<layer>/<operand>" if it is `delayed`.
absl::StatusOr<TargetPlan> Scaling(const LayerInfo& layer, std::string_view operand, bool delayed,
                                   const TensorRules& rules, bool record, Planner& planner);

// Adds the steps that make operands of `source`, which has rows. `input` is the source's own
// matrix.
absl::StatusOr<PlannedOperands> PlanOperands(const SourcePlan& source, const Input& input,
                                             const OperandRequest& request, Program& program);

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_LAYERS_OPERANDS_H_
