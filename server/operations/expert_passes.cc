// Forward and Backward for a block of experts.

#include <array>
#include <bitset>
#include <memory>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "core/experts.h"
#include "server/base/errors.h"
#include "server/operations/layer_planner.h"

namespace fp8d {
namespace {

// Gives the grouped kernels contiguous, aligned tensors, through copies where a client's are not.
// Use it before the program's first phase ends, and call Deliver() after its last step.
class DenseTensors {
 public:
  DenseTensors(Workspace& workspace, Program& program) : workspace_(workspace), program_(program) {}

  Input Of(const Input& input) {
    if (input.is_contiguous() && IsAligned(input.place)) return input;
    Input copy = NewMatrix(input.rows, input.cols, input.dtype);
    program_.Convert(input, copy.AsOutput());
    return copy;
  }

  Output For(const std::optional<OutputTensor>& output) {
    if (!output) return {};
    if (IsAligned(output->place)) return *output;
    const int64_t cols = output->shape.back();
    const auto size = static_cast<int64_t>(output->bytes) / SizeOf(output->dtype);
    return deliveries_.emplace_back(NewMatrix(size / cols, cols, output->dtype), *output)
        .first.AsOutput();
  }

  void Deliver() const {
    for (const auto& [from, to] : deliveries_) program_.Convert(from, to);
  }

 private:
  static bool IsAligned(Place place) { return place.offset % 16 == 0; }

  Input NewMatrix(int64_t rows, int64_t cols, DType dtype) {
    Input matrix = Input::Contiguous(rows, cols, dtype, {});
    matrix.place = workspace_.OperationScratch(matrix.bytes);
    return matrix;
  }

  Workspace& workspace_;
  Program& program_;
  std::vector<std::pair<Input, Output>> deliveries_;
};

// `choices` has a row for each row of `router_weights`, which is [tokens, top_k]. It returns how
// many experts are chosen.
absl::StatusOr<int64_t> CheckChoices(const absl::Cord& choices, const Input& router_weights,
                                     int64_t experts) {
  const size_t bytes = router_weights.size() * sizeof(int64_t);
  if (choices.size() != bytes) {
    return Invalid(choices.size(), " bytes given, but an int64 for each of the ",
                   router_weights.size(), " router weights needs ", bytes);
  }
  std::vector<int64_t> numbers(router_weights.size());
  Flatten(choices, reinterpret_cast<std::byte*>(numbers.data()));
  std::bitset<kMaxExperts> chosen;
  for (int64_t i = 0; i < router_weights.size(); ++i) {
    if (numbers[i] < 0 || numbers[i] >= experts) {
      return Invalid("token ", i / router_weights.cols, " has expert ", numbers[i], " at position ",
                     i % router_weights.cols, ", but the experts are 0 to ", experts - 1);
    }
    chosen.set(numbers[i]);
  }
  return static_cast<int64_t>(chosen.count());
}

absl::StatusOr<std::shared_ptr<const Layer>> FindStack(const std::string& name, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(auto layer, FindLayer(name, planner));
  if (layer->info.experts > 0) return layer;
  return Invalid("it is not a stack; make it from a weight of [experts, N, K]");
}

absl::Status CheckPair(const LayerInfo& gate_up, const LayerInfo& down) {
  if (gate_up.weight_shape() != Shape{down.experts, 2 * down.in_features, down.out_features}) {
    return Invalid("gate_up is ", Describe(gate_up.weight_shape()), " and down is ",
                   Describe(down.weight_shape()),
                   ", but they must be [experts, 2 * hidden, width] and [experts, width, hidden]");
  }
  const auto settings = [](const LayerInfo& layer) {
    const LayerOptions& o = layer.options;
    return std::tie(layer.recipe, o.delayed_input, o.delayed_weight, o.delayed_grad_output,
                    o.fast_output, o.fast_grad_input, o.fast_grad_weight, o.guard);
  };
  if (settings(gate_up) == settings(down)) return absl::OkStatus();
  return Invalid("the layers ", Quote(gate_up.name), " and ", Quote(down.name),
                 " must have the same recipe and options");
}

class ExpertsForwardPlanner {
 public:
  ExpertsForwardPlanner(const op::Forward& op, Planner& planner)
      : op_(op), given_(*op.experts), planner_(planner), layers_(planner) {}

  absl::StatusOr<PlannedOperation> Plan() && {
    if (!op_.layer.empty() || !op_.block.empty() || op_.return_residual_sum || op_.sample_health ||
        !std::holds_alternative<std::monostate>(op_.producer)) {
      return Invalid(
          "experts exclude layer, block, a producer, return_residual_sum and sample_health");
    }
    ABSL_ASSIGN_OR_RETURN(const auto gate_up, FindStack(given_.gate_up, planner_),
                          In(_, "layer " + Quote(given_.gate_up)));
    ABSL_ASSIGN_OR_RETURN(const auto down, FindStack(given_.down, planner_),
                          In(_, "layer " + Quote(given_.down)));
    const LayerInfo& info = gate_up->info;
    ABSL_RETURN_IF_ERROR(CheckPair(info, down->info));
    ABSL_RETURN_IF_ERROR(ReadTokens(info));
    ABSL_ASSIGN_OR_RETURN(
        const OutputTensor y,
        planner_.Write(op_.output_dtype.value_or(op_.input.dtype), op_.input.shape, op_.output_to),
        In(_, "output"));
    pass_.y = dense_.For(y);
    if (!op_.keep_as.empty()) pass_.prepared = {true, true};

    Experts experts{info.recipe, info.options, given_.activation, info.experts};
    ABSL_ASSIGN_OR_RETURN(experts.gate_up, ForForward(*gate_up));
    ABSL_ASSIGN_OR_RETURN(experts.down, ForForward(*down));
    ABSL_ASSIGN_OR_RETURN(SavedExperts saved,
                          PlanExpertsForward(experts, pass_, layers_.program()));
    dense_.Deliver();
    if (pass_.prepared) {
      Handle::Routed kept{
          std::move(saved),
          {{{info.name, gate_up->weight.owner}, {down->info.name, down->weight.owner}}},
          given_.router_weights.dtype,
          given_.router_weights.shape};
      planner_.session().handles.Set(op_.keep_as,
                                     std::make_shared<Handle>(Handle{.shape = op_.input.shape,
                                                                     .input_dtype = op_.input.dtype,
                                                                     .experts = std::move(kept)}));
    }
    return std::move(layers_).Finish([&planner = planner_, y](Counts counts) {
      return op::Forward::Result{planner.Take(y), std::nullopt, counts, planner.TakeRecorded()};
    });
  }

 private:
  absl::Status ReadTokens(const LayerInfo& gate_up) {
    ABSL_ASSIGN_OR_RETURN(const Input x, planner_.ReadWide(op_.input), In(_, "input"));
    if (x.cols != gate_up.in_features) {
      return Invalid("the input is ", Describe(op_.input), ", but its last dimension must be ",
                     gate_up.in_features);
    }
    const Tensor& router = given_.router_weights;
    ABSL_ASSIGN_OR_RETURN(const Input weights, planner_.ReadWide(router), In(_, "router_weights"));
    Shape shape = op_.input.shape;
    shape.back() = weights.cols;
    if (router.shape != shape || weights.cols < 1) {
      return Invalid("router_weights is ", Describe(router), " and the input is ",
                     Describe(op_.input), ", but they must be [..., top_k] and [..., width], with ",
                     "top_k at least 1");
    }
    ABSL_ASSIGN_OR_RETURN(chosen_experts_, CheckChoices(given_.choices, weights, gate_up.experts),
                          In(_, "choices"));
    pass_ = {dense_.Of(x), planner_.workspace().Input(given_.choices), dense_.Of(weights)};
    return absl::OkStatus();
  }

  absl::StatusOr<StackedLayer> ForForward(const Layer& layer) {
    const LayerInfo& info = layer.info;
    const RecipeRules rules = RulesOf(info.recipe);
    const int64_t rows = pass_.weights.size();
    StackedLayer stack{layer.weight};
    // A handle must not hold the weight's memory. Backward checks that the layer still does.
    stack.weight.owner = nullptr;
    ABSL_ASSIGN_OR_RETURN(stack.input_scaling,
                          layers_.StackScaling(info, "input", *info.options.delayed_input,
                                               rules.input, rows * info.in_features, op_.record));
    ABSL_ASSIGN_OR_RETURN(
        stack.weight_scaling,
        layers_.StackScaling(info, "weight", *info.options.delayed_weight, rules.weight,
                             layer.weight.size() / info.experts * chosen_experts_, op_.record));
    return stack;
  }

  const op::Forward& op_;
  const RoutedExperts& given_;
  Planner& planner_;
  LayerPlanner layers_;
  DenseTensors dense_{planner_.workspace(), layers_.program()};
  ExpertsForward pass_;
  int64_t chosen_experts_ = 0;
};

}  // namespace

absl::StatusOr<PlannedOperation> PlanExperts(const op::Forward& op, Planner& planner) {
  return ExpertsForwardPlanner(op, planner).Plan();
}

absl::StatusOr<PlannedOperation> PlanExperts(const op::Backward& op, const Handle& handle,
                                             Planner& planner) {
  if (op.through || op.defer_producer || op.grad_residual || op.sample_health) {
    return Invalid(
        "it holds experts, which take no through, defer_producer, grad_residual or sample_health");
  }
  if (op.weight_gradient == WeightGradient::kAccumulate) {
    return Invalid("it holds experts, whose gradients the server does not accumulate; return them");
  }
  ABSL_RETURN_IF_ERROR(CheckGradWeights(op, 2));
  const Handle::Routed& kept = *handle.experts;
  LayerPlanner layers(planner);
  DenseTensors dense(planner.workspace(), layers.program());
  ABSL_ASSIGN_OR_RETURN(const Input g, planner.ReadWide(op.grad_output, handle.shape),
                        In(_, "grad_output"));
  std::optional<OutputTensor> grad_input;
  if (!op.skip_grad_input) {
    ABSL_ASSIGN_OR_RETURN(grad_input,
                          planner.Write(handle.input_dtype, handle.shape, op.grad_input_to),
                          In(_, "grad_input_to"));
  }
  ABSL_ASSIGN_OR_RETURN(
      const OutputTensor grad_router,
      planner.Write(kept.router_dtype, kept.router_shape, op.grad_router_weights_to),
      In(_, "grad_router_weights_to"));
  ExpertsBackward pass{dense.Of(g), dense.For(grad_input), dense.For(grad_router)};

  std::array<ParameterOutputs, 2> outputs;
  for (size_t i = 0; i < outputs.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(const auto layer, layers.ForBackward(kept.layers[i]));
    const LayerInfo& info = layer->info;
    ABSL_RETURN_IF_ERROR(layers.PlaceGradients(*layer, op, i, outputs[i]).status());
    ExpertsBackward::Layer& wanted = i == 0 ? pass.gate_up : pass.down;
    wanted.grad_weight = dense.For(outputs[i].weight);
    ABSL_ASSIGN_OR_RETURN(
        wanted.grad_output_scaling,
        layers.StackScaling(info, "grad_output", *info.options.delayed_grad_output,
                            RulesOf(info.recipe).grad_output,
                            g.rows * kept.router_shape.back() * info.out_features, true));
  }
  ABSL_RETURN_IF_ERROR(PlanExpertsBackward(kept.saved, pass, layers.program()));
  dense.Deliver();
  return std::move(layers).Finish([&planner, grad_input, grad_router, outputs](Counts counts) {
    return op::Backward::Result{.grad_input = planner.Take(grad_input),
                                .counts = counts,
                                .recorded = planner.TakeRecorded(),
                                .parts = {outputs[0].Take(planner), outputs[1].Take(planner)},
                                .grad_router_weights = planner.Take(grad_router)};
  });
}

}  // namespace fp8d
