// The jobs of kernels/grouped.h before their memory has addresses, and the operands between them.

#ifndef FP8D_CORE_GROUPED_STEPS_H_
#define FP8D_CORE_GROUPED_STEPS_H_

#include "core/operands.h"
#include "kernels/grouped.h"

namespace fp8d {

// Memory of a phase, or memory that lasts for as long as this is held.
struct Held {
  // None for Lifetime::kUnused.
  static absl::StatusOr<Held> Take(size_t bytes, Lifetime lifetime, Memory& memory);

  explicit operator bool() const { return static_cast<bool>(place); }

  Place place;
  Kept owner;
};

struct RoutingPlan {
  // It has no tables.
  Routing sizes;
  Held tables;

  Routing Resolve(Addresses at) const {
    return {sizes.tokens, sizes.top_k, sizes.experts, at.Of(tables.place)};
  }
};

// `choices` are int64. They and `weights` are [tokens, top_k] and contiguous, with tokens above 0.
absl::StatusOr<RoutingPlan> PlanRouting(Place choices, const Input& weights, int32_t experts,
                                        Program& program);

// Scaling for each expert's part of an operand. By default it is dynamic.
struct ExpertScaling {
  // Each optional, as in Scaling, and the first expert's. The others' follow `stride` bytes apart.
  Place stored;
  Place totals;
  Place samples;
  size_t stride = sizeof(DelayedScale);
  Recast recast = Recast::kIfNoScale;
  uint8_t margin = 0;
  bool records = false;
  // For a caller that reads them: a zeroed Tally for each expert.
  Place tallies;
};

struct GroupedSourcePlan {
  // It has no pointers.
  GroupedSource source;
  RoutingPlan routing;
  Place input;
  Place gradient;
  Place weight_gradient_parts;
};

struct GroupedOperand {
  Held data;
  Held scale_inv;
  Format format = Format::kE4M3;
  bool blockwise = false;
};

struct GroupedOperands {
  GroupedOperand direct;
  GroupedOperand transposed;
};

struct GroupedRequest {
  // Its group is the tensor, 1 x 128 or 128 x 128.
  OperandRule rule;
  Lifetime direct = Lifetime::kUnused;
  Lifetime transposed = Lifetime::kUnused;
  ExpertScaling scaling;
  // Optional, as in GroupedCastJob.
  Place used;
};

absl::StatusOr<GroupedOperands> PlanGroupedCast(const GroupedSourcePlan& source,
                                                const GroupedRequest& request, Program& program);

// `job` gives the product, its sizes and its accumulation.
void PlanGroupedProduct(GroupedMatmulJob job, const RoutingPlan& routing, const GroupedOperand& a,
                        const GroupedOperand& b, const Output& to, Program& program);

}  // namespace fp8d

#endif  // FP8D_CORE_GROUPED_STEPS_H_
