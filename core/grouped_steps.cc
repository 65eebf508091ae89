#include "core/grouped_steps.h"

#include <algorithm>
#include <array>

#include "core/errors.h"
#include "core/health.h"

namespace fp8d {
namespace {

GroupedScales ScalesOf(Group group) {
  if (group.is_tensor()) return GroupedScales::kExpert;
  return group == k128x128Group ? GroupedScales::kTile : GroupedScales::kStrip;
}

size_t ScaleBytes(const GroupedSource& source, GroupedScales scales) {
  if (scales == GroupedScales::kExpert) return source.routing.experts * sizeof(float);
  const int64_t tiles = source.max_bands() * source.tiles_across();
  return tiles * (scales == GroupedScales::kStrip ? kBand : 1) * sizeof(float);
}

template <typename T>
ByExpert<T> Each(Place first, const ExpertScaling& scaling, Addresses at) {
  return {at.Of<T>(first), static_cast<int64_t>(scaling.stride)};
}

struct GroupedCastStep {
  GroupedCastJob job;
  ExpertScaling scaling;
  Place tables, input, gradient, parts;
  Place data, transposed, scale_inv, transposed_scale_inv, used;

  GroupedCastJob operator()(Addresses at) const {
    GroupedCastJob resolved = job;
    GroupedSource& source = resolved.source;
    source.routing.tables = at.Of(tables);
    source.input = at.Of(input);
    source.gradient = at.Of(gradient);
    source.weight_gradient_parts = at.Of<float>(parts);
    resolved.data = at.Of<uint8_t>(data);
    resolved.transposed = at.Of<uint8_t>(transposed);
    resolved.scale_inv = at.Of<float>(scale_inv);
    resolved.transposed_scale_inv = at.Of<float>(transposed_scale_inv);
    resolved.tallies = at.Of<Tally>(scaling.tallies);
    resolved.totals = Each<Totals>(scaling.totals, scaling, at);
    resolved.stored = Each<const DelayedScale>(scaling.stored, scaling, at);
    resolved.used = at.Of<DelayedScale>(used);
    return resolved;
  }
};

void PlanSample(const GroupedCastStep& cast, Program& program) {
  const Place errors = cast.scaling.samples + offsetof(SampleSums, error);
  const Place amaxes = cast.scaling.samples + offsetof(SampleSums, tally) + offsetof(Tally, amax);
  program.WhenSampling([&] {
    program.Grouped({}, [=](Addresses at) {
      return GroupedSampleJob{cast(at), Each<ErrorSums>(errors, cast.scaling, at),
                              Each<float>(amaxes, cast.scaling, at)};
    });
  });
}

}  // namespace

absl::StatusOr<Held> Held::Take(size_t bytes, Lifetime lifetime, Memory& memory) {
  if (lifetime == Lifetime::kUnused) return Held{};
  if (lifetime == Lifetime::kPhase) return Held{memory.Scratch(bytes)};
  ABSL_ASSIGN_OR_RETURN(const Kept kept, memory.Keep(bytes));
  return Held{{kept.get()}, kept};
}

absl::StatusOr<RoutingPlan> PlanRouting(Place choices, const Input& weights, int32_t experts,
                                        Program& program) {
  RoutingPlan routing{{weights.rows, static_cast<int32_t>(weights.cols), experts}};
  Memory& memory = program.memory();
  ABSL_ASSIGN_OR_RETURN(routing.tables, Held::Take(routing.sizes.bytes(), Lifetime::kKept, memory));
  const Place scratch = memory.Scratch(size_t{RouteJob::kRuns} * experts * sizeof(int32_t));
  program.Grouped({}, [=, from = weights.AsOutput()](Addresses at) {
    return RouteJob{routing.Resolve(at), at.Of<int64_t>(choices), at.Of(from.place), from.dtype,
                    at.Of<int32_t>(scratch)};
  });
  return routing;
}

absl::StatusOr<GroupedOperands> PlanGroupedCast(const GroupedSourcePlan& source,
                                                const GroupedRequest& request, Program& program) {
  Memory& memory = program.memory();
  GroupedCastJob job{
      .source = source.source,
      .rule = {FormatOf(request.rule.dtype), request.rule.pow2, false, request.scaling.margin},
      .scales = ScalesOf(request.rule.group),
      .records = request.scaling.records,
      .recast = request.scaling.recast};
  GroupedSource& shape = job.source;
  shape.routing = source.routing.sizes;

  GroupedOperand direct{.format = job.rule.format,
                        .blockwise = job.scales != GroupedScales::kExpert};
  GroupedOperand transposed = direct;
  ABSL_ASSIGN_OR_RETURN(direct.data,
                        Held::Take(shape.max_rows() * shape.cols, request.direct, memory));
  ABSL_ASSIGN_OR_RETURN(transposed.data, Held::Take(shape.max_bands() * kBand * shape.cols,
                                                    request.transposed, memory));
  ExpertScaling scaling = request.scaling;
  const bool has_two_tables = job.scales == GroupedScales::kStrip;
  if (IsWide(shape.dtype)) {
    const size_t bytes = ScaleBytes(shape, job.scales);
    const Lifetime of_direct = std::max(request.direct, Lifetime::kPhase);
    ABSL_ASSIGN_OR_RETURN(
        direct.scale_inv,
        Held::Take(bytes, has_two_tables ? of_direct : std::max(of_direct, request.transposed),
                   memory));
    transposed.scale_inv = direct.scale_inv;
    if (has_two_tables) {
      ABSL_ASSIGN_OR_RETURN(transposed.scale_inv, Held::Take(bytes, request.transposed, memory));
    }
    if (!scaling.tallies) scaling.tallies = memory.Zeroed(shape.routing.experts * sizeof(Tally));
  }

  const GroupedCastStep step{job,
                             scaling,
                             source.routing.tables.place,
                             source.input,
                             source.gradient,
                             source.weight_gradient_parts,
                             direct.data.place,
                             transposed.data.place,
                             direct.scale_inv.place,
                             has_two_tables ? transposed.scale_inv.place : Place{},
                             request.used};
  program.Grouped({source.input}, step);
  if (scaling.samples) PlanSample(step, program);
  return GroupedOperands{direct, transposed};
}

void PlanGroupedProduct(GroupedMatmulJob job, const RoutingPlan& routing, const GroupedOperand& a,
                        const GroupedOperand& b, const Output& to, Program& program) {
  job.a_format = a.format;
  job.blockwise = a.blockwise;
  job.output_dtype = to.dtype;
  const std::array places = {a.data.place, a.scale_inv.place, b.data.place, b.scale_inv.place};
  program.Grouped({a.data.place, b.data.place, to.place}, [=](Addresses at) {
    GroupedMatmulJob resolved = job;
    resolved.routing = routing.Resolve(at);
    resolved.a = at.Of<uint8_t>(places[0]);
    resolved.a_scale_inv = at.Of<float>(places[1]);
    resolved.b = at.Of<uint8_t>(places[2]);
    resolved.b_scale_inv = at.Of<float>(places[3]);
    resolved.output = at.Of(to.place);
    return resolved;
  });
}

}  // namespace fp8d
