#include "core/experts.h"

#include "core/errors.h"

namespace fp8d {
namespace {

// A dimension of a tensor map, and a count of tiles, stay far below 2^31.
constexpr int64_t kMaxWidth = 1 << 20;

absl::Status CheckShapes(const Experts& experts, const ExpertsForward& pass) {
  const Input& gate_up = experts.gate_up.weight;
  const Input& down = experts.down.weight;
  if (gate_up.rows != experts.count * 2 * experts.hidden() ||
      down.rows != experts.count * experts.width()) {
    return Invalid("gate_up is [", experts.count, ", ", gate_up.rows / experts.count, ", ",
                   gate_up.cols, "] and down is [", experts.count, ", ", down.rows / experts.count,
                   ", ", down.cols,
                   "], but they must be [experts, 2 * hidden, width] and [experts, width, hidden]");
  }
  for (const StackedLayer* layer : {&experts.gate_up, &experts.down}) {
    if (IsWide(layer->weight.dtype) == static_cast<bool>(layer->weight_scale_inv) ||
        layer->weight.dtype == DType::kE5M2) {
      return Invalid("a weight must be wide, or E4M3 with scales");
    }
  }
  if (pass.x.cols != experts.width()) {
    return Invalid("the input is ", pass.x.cols, " wide, but the experts take ", experts.width());
  }
  if (pass.weights.rows != pass.x.rows || pass.weights.cols < 1) {
    return Invalid("the router's weights are [", pass.weights.rows, ", ", pass.weights.cols,
                   "], but each of the ", pass.x.rows, " tokens needs one or more");
  }
  if (pass.weights.size() > kMaxChoices) {
    return Invalid("the tokens make ", pass.weights.size(), " choices, but the most is ",
                   kMaxChoices);
  }
  return absl::OkStatus();
}

Lifetime KeptIf(bool is_wanted) { return is_wanted ? Lifetime::kKept : Lifetime::kUnused; }

GroupedSourcePlan Gathered(const Input& tokens, const RoutingPlan& routing) {
  return {{.producer = GroupedProducer::kGather, .dtype = tokens.dtype, .cols = tokens.cols},
          routing,
          tokens.place};
}

// The passes of one of the two layers.
class StackPlanner {
 public:
  StackPlanner(const Experts& experts, const StackedLayer& layer, const RoutingPlan& routing,
               Program& program)
      : layer_(layer),
        options_(experts.options),
        rules_(RulesOf(experts.recipe)),
        count_(static_cast<int32_t>(experts.count)),
        out_features_(layer.weight.rows / experts.count),
        routing_(routing),
        program_(program) {}

  // Returns Y by row, in bf16.
  absl::StatusOr<Held> Forward(const GroupedSourcePlan& x, bool wants_grad_weight,
                               Lifetime lifetime, SavedExperts::Layer& saved) const {
    if (rules_.input.share_scale()) {
      ABSL_ASSIGN_OR_RETURN(saved.scales, Held::Take(2 * table_bytes(), Lifetime::kKept, memory()));
    }
    const GroupedRequest of_input{rules_.input.direct, Lifetime::kPhase, KeptIf(wants_grad_weight),
                                  layer_.input_scaling, saved.scales.place};
    ABSL_ASSIGN_OR_RETURN(const GroupedOperands input, PlanGroupedCast(x, of_input, program_));
    saved.input_transposed = input.transposed;

    GroupedOperand weight{{layer_.weight.place}, {layer_.weight_scale_inv}};
    if (!layer_.weight_scale_inv) {
      const GroupedRequest request{rules_.weight.direct, Lifetime::kPhase, Lifetime::kUnused,
                                   layer_.weight_scaling, WeightScales(saved)};
      ABSL_ASSIGN_OR_RETURN(const GroupedOperands cast,
                            PlanGroupedCast(Stack(), request, program_));
      weight = cast.direct;
    }
    ABSL_ASSIGN_OR_RETURN(Held y, NewRows(out_features_, lifetime));
    Multiply(GroupedProduct::kOutput, *options_.fast_output, input.direct, weight,
             {DType::kBf16, y.place});
    return y;
  }

  // G is cast, and so recorded, whatever is wanted.
  absl::StatusOr<GroupedOperands> CastGradient(const GroupedSourcePlan& g,
                                               const SavedExperts::Layer& saved,
                                               const ExpertsBackward::Layer& wanted,
                                               Lifetime direct, Lifetime transposed) const {
    if (wanted.grad_weight && !saved.input_transposed.data) {
      return Invalid("the forward pass did not prepare for the weights' gradient");
    }
    if (saved.scales) {
      program_.Hold(saved.scales.place);
      RecordLate(layer_.input_scaling, saved.scales.place);
      if (!layer_.weight_scale_inv) RecordLate(layer_.weight_scaling, WeightScales(saved));
    }
    const GroupedRequest request{rules_.grad_output.direct, direct,
                                 wanted.grad_weight ? transposed : Lifetime::kUnused,
                                 wanted.grad_output_scaling};
    return PlanGroupedCast(g, request, program_);
  }

  void GradWeight(const GroupedOperands& g, const SavedExperts::Layer& saved,
                  const Output& to) const {
    if (!to) return;
    Multiply(GroupedProduct::kGradWeight, *options_.fast_grad_weight, g.transposed,
             saved.input_transposed, to);
  }

  // Returns dX by row, in bf16. The weight is cast again, under the forward pass's scales.
  absl::StatusOr<Held> GradInput(const GroupedOperands& g, const SavedExperts::Layer& saved,
                                 Lifetime lifetime) const {
    GroupedRequest request{.rule = rules_.weight.transposed, .transposed = Lifetime::kPhase};
    if (!layer_.weight_scale_inv) {
      // The caller's weight may be written between the passes.
      request.scaling = {.stored = WeightScales(saved),
                         .recast = *options_.guard ? Recast::kIfClipped : Recast::kNever,
                         .margin = layer_.weight_scaling.margin};
    }
    ABSL_ASSIGN_OR_RETURN(GroupedOperands weight, PlanGroupedCast(Stack(), request, program_));
    if (layer_.weight_scale_inv) weight.transposed.scale_inv = {layer_.weight_scale_inv};
    ABSL_ASSIGN_OR_RETURN(Held dx, NewRows(layer_.weight.cols, lifetime));
    Multiply(GroupedProduct::kGradInput, *options_.fast_grad_input, g.direct, weight.transposed,
             {DType::kBf16, dx.place});
    return dx;
  }

 private:
  Memory& memory() const { return program_.memory(); }
  size_t table_bytes() const { return count_ * sizeof(DelayedScale); }
  Place WeightScales(const SavedExperts::Layer& saved) const {
    return saved.scales ? saved.scales.place + table_bytes() : Place{};
  }

  GroupedSourcePlan Stack() const {
    return {{.producer = GroupedProducer::kStack,
             .dtype = layer_.weight.dtype,
             .stack_rows = out_features_,
             .cols = layer_.weight.cols},
            routing_,
            layer_.weight.place};
  }

  absl::StatusOr<Held> NewRows(int64_t cols, Lifetime lifetime) const {
    return Held::Take(routing_.sizes.max_rows() * cols * SizeOf(DType::kBf16), lifetime, memory());
  }

  void Multiply(GroupedProduct product, bool fast, const GroupedOperand& a, const GroupedOperand& b,
                const Output& to) const {
    PlanGroupedProduct({.product = product,
                        .n = out_features_,
                        .k = layer_.weight.cols,
                        .fast_accumulation = fast},
                       routing_, a, b, to, program_);
  }

  // An evaluation leaves its amaxes out of the totals. A backward pass makes it training.
  void RecordLate(const ExpertScaling& scaling, Place used) const {
    if (!scaling.totals || !scaling.stored || scaling.records) return;
    program_.Grouped({}, [=, count = count_](Addresses at) {
      return RecordAmaxesJob{count,
                             at.Of<DelayedScale>(used),
                             {at.Of<Totals>(scaling.totals), static_cast<int64_t>(scaling.stride)}};
    });
  }

  const StackedLayer& layer_;
  const LayerOptions& options_;
  const RecipeRules rules_;
  const int32_t count_;
  const int64_t out_features_;
  const RoutingPlan& routing_;
  Program& program_;
};

void PlanCombine(const RoutingPlan& routing, const Held& rows, int64_t cols, const Output& to,
                 Program& program) {
  program.Grouped({to.place}, [=](Addresses at) {
    return CombineJob{routing.Resolve(at), cols, at.Of(rows.place), at.Of(to.place), to.dtype};
  });
}

void ZeroGradWeight(const StackedLayer& layer, const Output& to, Program& program) {
  if (to) program.Zero(to.place, layer.weight.size() * SizeOf(to.dtype));
}

}  // namespace

absl::Status CheckExperts(Recipe recipe, int64_t count, const Backend& backend) {
  if (recipe != Recipe::kDelayed && recipe != Recipe::kTensorwise && recipe != Recipe::kBlockwise) {
    return Invalid("experts take the recipes delayed, tensorwise and blockwise, and not ",
                   Name(recipe));
  }
  if (count < 1 || count > kMaxExperts) {
    return Invalid("there are ", count, " experts, but there must be 1 to ", kMaxExperts);
  }
  return backend.CheckGroupedProducts();
}

absl::Status CheckExperts(Recipe recipe, int64_t count, int64_t width, int64_t hidden,
                          const Backend& backend) {
  ABSL_RETURN_IF_ERROR(CheckExperts(recipe, count, backend));
  for (const int64_t size : {width, hidden}) {
    if (size < 1 || size > kMaxWidth || size % kMatmulAlignment != 0) {
      return Invalid("the experts' width is ", width, " and their hidden size ", hidden,
                     ", but each must be a multiple of ", kMatmulAlignment, ", up to ", kMaxWidth);
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<SavedExperts> PlanExpertsForward(const Experts& experts, const ExpertsForward& pass,
                                                Program& program) {
  ABSL_RETURN_IF_ERROR(CheckExperts(experts.recipe, experts.count, experts.width(),
                                    experts.hidden(), program.memory().backend()));
  ABSL_RETURN_IF_ERROR(CheckShapes(experts, pass));
  SavedExperts saved{experts};
  if (pass.x.rows == 0) return saved;
  const PreparedExperts prepared = pass.prepared.value_or(PreparedExperts{});
  ABSL_ASSIGN_OR_RETURN(saved.routing, PlanRouting(pass.choices, pass.weights,
                                                   static_cast<int32_t>(experts.count), program));
  const RoutingPlan& routing = saved.routing;

  const StackPlanner gate_up(experts, experts.gate_up, routing, program);
  ABSL_ASSIGN_OR_RETURN(
      saved.gate_and_up,
      gate_up.Forward(Gathered(pass.x, routing), prepared.gate_up, Lifetime::kKept, saved.gate_up));
  program.EndPhase();

  const GroupedSourcePlan hidden{{.producer = GroupedProducer::kGate,
                                  .activation = experts.activation,
                                  .cols = experts.hidden()},
                                 routing,
                                 saved.gate_and_up.place};
  const StackPlanner down(experts, experts.down, routing, program);
  ABSL_ASSIGN_OR_RETURN(const Held rows,
                        down.Forward(hidden, prepared.down, Lifetime::kPhase, saved.down));
  PlanCombine(routing, rows, experts.width(), pass.y, program);
  return saved;
}

absl::Status PlanExpertsBackward(const SavedExperts& saved, const ExpertsBackward& pass,
                                 Program& program) {
  const Experts& experts = saved.experts;
  const RoutingPlan& routing = saved.routing;
  const Input& dy = pass.grad_output;
  if (dy.rows != routing.sizes.tokens || dy.cols != experts.width()) {
    return Invalid("the output's gradient is [", dy.rows, ", ", dy.cols, "], but the output was [",
                   routing.sizes.tokens, ", ", experts.width(), "]");
  }
  if (dy.rows == 0) {
    ZeroGradWeight(experts.gate_up, pass.gate_up.grad_weight, program);
    ZeroGradWeight(experts.down, pass.down.grad_weight, program);
    return absl::OkStatus();
  }

  const bool goes_on = pass.grad_input || pass.grad_weights || pass.gate_up.grad_weight;
  const StackPlanner down(experts, experts.down, routing, program);
  ABSL_ASSIGN_OR_RETURN(
      GroupedOperands g,
      down.CastGradient(Gathered(dy, routing), saved.down, pass.down,
                        goes_on ? Lifetime::kPhase : Lifetime::kUnused, Lifetime::kPhase));
  down.GradWeight(g, saved.down, pass.down.grad_weight);
  if (!goes_on) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const Held grad_hidden, down.GradInput(g, saved.down, Lifetime::kKept));
  program.EndPhase();

  const int64_t tiles = CeilDiv(experts.hidden(), kBand);
  const Place parts =
      pass.grad_weights ? program.memory().Scratch(routing.sizes.max_rows() * tiles * sizeof(float))
                        : Place{};
  const GroupedSourcePlan source{{.producer = GroupedProducer::kGateBackward,
                                  .activation = experts.activation,
                                  .cols = 2 * experts.hidden()},
                                 routing,
                                 saved.gate_and_up.place,
                                 grad_hidden.place,
                                 parts};
  const StackPlanner gate_up(experts, experts.gate_up, routing, program);
  ABSL_ASSIGN_OR_RETURN(
      g, gate_up.CastGradient(source, saved.gate_up, pass.gate_up,
                              KeptIf(static_cast<bool>(pass.grad_input)), Lifetime::kPhase));
  if (const Output& to = pass.grad_weights) {
    program.Grouped({}, [=](Addresses at) {
      return RouterGradientJob{routing.Resolve(at), tiles, at.Of<float>(parts), at.Of(to.place),
                               to.dtype};
    });
  }
  gate_up.GradWeight(g, saved.gate_up, pass.gate_up.grad_weight);
  if (!pass.grad_input) return absl::OkStatus();
  program.EndPhase();

  ABSL_ASSIGN_OR_RETURN(const Held rows, gate_up.GradInput(g, saved.gate_up, Lifetime::kPhase));
  PlanCombine(routing, rows, experts.width(), pass.grad_input, program);
  return absl::OkStatus();
}

}  // namespace fp8d
