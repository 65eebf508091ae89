// Observe, Report and Step.

#include "kernels/numerics.h"
#include "server/base/errors.h"
#include "server/messages/validate.h"
#include "server/operations/planner.h"

namespace fp8d {

absl::StatusOr<PlannedOperation> Plan(const op::Observe& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("Observe"));
  ScalingTransaction& scaling = session->scaling;
  ABSL_RETURN_IF_ERROR(scaling.CheckStep());
  Counts counts;
  for (const auto& [slot, format, amax] : op.observations) {
    if (IsFinite(amax) && amax < 0) {
      return Invalid("slot ", Quote(slot), ": the amax ", amax, " is negative");
    }
    // A layer cannot choose another slot, so one that is observed first must suit its gradient.
    const Format usual = slot.ends_with("/grad_output") ? Format::kE5M2 : Format::kE4M3;
    const Format known = scaling.FormatOf(slot).value_or(usual);
    ABSL_RETURN_IF_ERROR(scaling.Use(slot, format.value_or(known), /*record=*/true).status());
    if (IsFinite(amax)) {
      scaling.Record(slot, amax);
    } else {
      ++counts.nonfinite;
    }
  }
  return PlannedOperation{.collect = [counts] { return counts; }};
}

// The dispatcher adds the report to the metrics, when the whole call has succeeded.
absl::StatusOr<PlannedOperation> Plan(const op::Report& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("Report"));
  for (const OperandHealth& operand : op.worst) {
    ABSL_RETURN_IF_ERROR(In(ValidateName(operand.slot, planner.limits()), "worst"));
  }
  if (!op.worst.empty()) session->trainers_worst = op.worst;
  return PlannedOperation{.collect = [&op] { return op::Report::Result{op.unknown_kernels}; }};
}

// The transaction commits the step, when the whole call has succeeded.
absl::StatusOr<PlannedOperation> Plan(const op::Step&, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("Step"));
  ABSL_RETURN_IF_ERROR(session->scaling.CheckStep());
  return PlannedOperation{
      .collect = [next = session->scaling.step() + 1] { return op::Step::Result{next}; }};
}

}  // namespace fp8d
