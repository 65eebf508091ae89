#include "client/engine/descriptions.h"
#include "client/engine/history.h"
#include "core/experts.h"

namespace fp8d::engine {
namespace {

constexpr int64_t kRowsPerExpert = 3;

void CheckSize(const Input& tensor, int64_t size, std::string_view role) {
  if (tensor.place && (tensor.size() != size || !tensor.is_contiguous())) {
    Raise(Invalid(role, " has ", tensor.size(), " elements, but needs ", size, " contiguous ones"));
  }
}

// Reads tensors that the core takes as places, and so cannot check.
class ExpertsReader {
 public:
  ExpertsReader(nb::handle block, const Tensors& tensors, const Backend& backend)
      : block_(block),
        tensors_(tensors),
        recipe_(RecipeOf(block.attr("options"))),
        options_(ReadOptions(block.attr("options"))),
        count_(Field<int64_t>(block, "experts")) {
    Raise(CheckExperts(recipe_, count_, backend));
  }

  Input Sized(nb::handle object, const char* field, int64_t size) const {
    Input tensor = tensors_.InputAt(object, field);
    CheckSize(tensor, size, field);
    return tensor;
  }
  Input Whole(nb::handle object, const char* field) const {
    return Sized(object, field, tensors_.InputAt(object, field).size());
  }
  Place Choices(const Input& weights) const {
    return Sized(block_, "choices", weights.size() * int64_t{sizeof(int64_t)}).place;
  }

  Experts ReadExperts() const {
    return {recipe_,
            options_,
            ParseActivation(Field<std::string>(block_, "activation")),
            count_,
            ReadLayer(block_.attr("gate_up")),
            ReadLayer(block_.attr("down"))};
  }

  ExpertsBackward::Layer ReadBackward(nb::handle layer) const {
    return {ScalingOf(layer, 2, *options_.delayed_grad_output, true),
            Sized(layer, "grad_weight", Whole(layer, "weight").size()).AsOutput()};
  }

  Recipe recipe() const { return recipe_; }
  const LayerOptions& options() const { return options_; }
  int32_t count() const { return static_cast<int32_t>(count_); }

 private:
  StackedLayer ReadLayer(nb::handle layer) const {
    const Input weight = Whole(layer, "weight");
    const int64_t scales =
        count_ * RulesOf(recipe_).weight.direct.group.Count(weight.rows / count_, weight.cols);
    const Input scale_inv = Sized(layer, "weight_scale_inv", scales);
    if (scale_inv.dtype != DType::kFp32) Raise(Invalid("an FP8 weight's scales must be fp32"));
    const auto records = Field<bool>(block_, "records");
    return {weight, scale_inv.place, ScalingOf(layer, 0, *options_.delayed_input, records),
            ScalingOf(layer, 1, *options_.delayed_weight, records)};
  }

  ExpertScaling ScalingOf(nb::handle layer, size_t row, bool delayed, bool records) const {
    constexpr int64_t kStride = kRowsPerExpert * sizeof(ScalingRow);
    const Place own = Sized(layer, "scaling", count_ * kStride).place + row * sizeof(ScalingRow);
    ExpertScaling scaling{.totals = own + offsetof(ScalingRow, totals),
                          .samples = own + offsetof(ScalingRow, samples),
                          .stride = kStride};
    if (!delayed) return scaling;
    scaling.stored = own + offsetof(ScalingRow, scale);
    scaling.recast = *options_.guard ? Recast::kIfMisfit : Recast::kIfNoScale;
    scaling.margin = Field<uint8_t>(block_, "margin");
    scaling.records = records;
    return scaling;
  }

  const nb::handle block_;
  const Tensors& tensors_;
  const Recipe recipe_;
  const LayerOptions options_;
  const int64_t count_;
};

}  // namespace

size_t PlanExperts(nb::handle experts, const Tensors& tensors, Program& program) {
  const ExpertsReader reader(experts, tensors, program.memory().backend());
  const Input x = reader.Whole(experts, "input");
  const Input weights = reader.Whole(experts, "weights");
  const ExpertsBackward backward{reader.Sized(experts, "grad_output", x.size()),
                                 reader.Sized(experts, "grad_input", x.size()).AsOutput(),
                                 reader.Sized(experts, "grad_weights", weights.size()).AsOutput(),
                                 reader.ReadBackward(experts.attr("gate_up")),
                                 reader.ReadBackward(experts.attr("down"))};
  ExpertsForward forward{x, reader.Choices(weights), weights,
                         reader.Sized(experts, "output", x.size()).AsOutput()};
  if (backward.grad_output.place) {
    forward.prepared = {static_cast<bool>(backward.gate_up.grad_weight),
                        static_cast<bool>(backward.down.grad_weight)};
  }
  const SavedExperts saved =
      ValueOrRaise(PlanExpertsForward(reader.ReadExperts(), forward, program));
  const size_t forward_phases = program.phase_count();
  if (forward.prepared) {
    program.EndPhase();
    Raise(PlanExpertsBackward(saved, backward, program));
  }
  return forward_phases;
}

size_t PlanGroupedProducts(nb::handle products, const Tensors& tensors, Program& program) {
  const ExpertsReader reader(products, tensors, program.memory().backend());
  const Input weights = reader.Whole(products, "weights");
  const Input weight = reader.Whole(products, "weight");
  const int64_t n = weight.rows / reader.count();
  const int64_t k = weight.cols;
  Raise(CheckExperts(reader.recipe(), reader.count(), n, k, program.memory().backend()));
  const RoutingPlan routing =
      ValueOrRaise(PlanRouting(reader.Choices(weights), weights, reader.count(), program));
  const auto cast = [&](GroupedSource source, const Input& input, const TensorRules& rules) {
    source.dtype = input.dtype;
    return ValueOrRaise(PlanGroupedCast({source, routing, input.place},
                                        {rules.direct, Lifetime::kKept, Lifetime::kKept}, program));
  };
  const RecipeRules rules = RulesOf(reader.recipe());
  const GroupedOperands x =
      cast({.cols = k}, reader.Sized(products, "input", weights.rows * k), rules.input);
  const GroupedOperands w =
      cast({.producer = GroupedProducer::kStack, .stack_rows = n, .cols = k}, weight, rules.weight);
  const GroupedOperands g =
      cast({.cols = n}, reader.Sized(products, "grad_output", weights.rows * n), rules.grad_output);

  const auto multiply = [&](GroupedProduct product, bool fast, const GroupedOperand& a,
                            const GroupedOperand& b, const char* to, int64_t size) {
    program.EndPhase();
    PlanGroupedProduct({.product = product, .n = n, .k = k, .fast_accumulation = fast}, routing, a,
                       b, reader.Sized(products, to, size).AsOutput(), program);
  };
  using enum GroupedProduct;
  const LayerOptions& options = reader.options();
  const int64_t rows = routing.sizes.max_rows();
  multiply(kOutput, *options.fast_output, x.direct, w.direct, "output", rows * n);
  multiply(kGradInput, *options.fast_grad_input, g.direct, w.transposed, "grad_input", rows * k);
  multiply(kGradWeight, *options.fast_grad_weight, g.transposed, x.transposed, "grad_weight",
           weight.size());
  return program.phase_count();
}

}  // namespace fp8d::engine
