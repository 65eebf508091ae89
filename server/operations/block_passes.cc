// Forward and Backward for a block. core/block.h plans the kernels; this adds the session's layers,
// the call's tensors and the handle.

#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/overload.h"
#include "core/block.h"
#include "server/base/errors.h"
#include "server/operations/layer_planner.h"

namespace fp8d {
namespace {

std::string LabelOf(size_t index, const BlockPart& part) {
  const auto kind =
      absl::Overload{[](const std::string& layer) { return "layer " + Quote(layer); },
                     [](const Norm& norm) -> std::string {
                       return norm.kind == Producer::kLayerNorm ? "LayerNorm" : "RMSNorm";
                     },
                     [](const SwiGlu&) -> std::string { return "SwiGLU"; }};
  return absl::StrCat(PartLabel(index), " (", std::visit(kind, part.kind), ")");
}

// A norm's weight or bias. OutputWidths() checks its length.
absl::StatusOr<Input> ReadParameter(const std::optional<Tensor>& tensor, Planner& planner) {
  if (!tensor) return Input{};
  if (tensor->shape.size() != 1) {
    return Invalid("its shape is ", Describe(tensor->shape), ", but it must be a vector");
  }
  return planner.ReadVector(*tensor, tensor->shape[0]);
}

class BlockForwardPlanner {
 public:
  BlockForwardPlanner(const op::Forward& op, Planner& planner)
      : op_(op),
        planner_(planner),
        layers_(planner, op.sample_health),
        keep_(!op.keep_as.empty()) {}

  absl::StatusOr<PlannedOperation> Plan() && {
    if (!op_.layer.empty() || !std::holds_alternative<std::monostate>(op_.producer)) {
      return Invalid("a block takes the place of the layer and the producer; make them its parts");
    }
    if (op_.return_residual_sum) return Invalid("return_residual_sum is not for a block");
    ABSL_RETURN_IF_ERROR(planner_.RequireSession("a block").status());
    ABSL_ASSIGN_OR_RETURN(x_, planner_.ReadWide(op_.input), In(_, "input"));
    if (op_.input.shape.empty()) return Invalid("input: a block needs rows, but this is a scalar");

    std::vector<Part> parts;
    for (const BlockPart& part : op_.block) {
      kept_.labels.push_back(LabelOf(parts.size(), part));
      ABSL_ASSIGN_OR_RETURN(parts.emplace_back(), Resolve(part), In(_, kept_.labels.back()));
    }
    ABSL_ASSIGN_OR_RETURN(const auto widths, OutputWidths(parts, x_.cols, kept_.labels));
    kept_.output_shape = op_.input.shape;
    kept_.output_shape.back() = widths.front();
    ABSL_ASSIGN_OR_RETURN(
        const OutputTensor y,
        planner_.Write(op_.output_dtype.value_or(x_.dtype), kept_.output_shape, op_.output_to),
        In(_, "output"));
    BlockForward block{x_, x_.dtype, {y}};
    if (keep_) block.prepared.assign(parts.size(), {true, true});
    ABSL_ASSIGN_OR_RETURN(kept_.saved, PlanBlockForward(parts, block, layers_.program()),
                          In(_, "what passes between the block's parts"));
    if (keep_) {
      planner_.session().handles.Set(
          op_.keep_as,
          std::make_shared<Handle>(Handle{
              .shape = op_.input.shape, .input_dtype = x_.dtype, .block = std::move(kept_)}));
    }
    return std::move(layers_).Finish([&planner = planner_, y](Counts counts) {
      return op::Forward::Result{planner.Take(y), std::nullopt, counts, planner.TakeRecorded()};
    });
  }

 private:
  absl::StatusOr<Part> Resolve(const BlockPart& part) {
    if (const auto* norm = std::get_if<Norm>(&part.kind)) {
      return ResolveNorm(*norm, part.residual_from);
    }
    if (part.residual_from) return Invalid("only a norm can have residual_from");
    if (const auto* name = std::get_if<std::string>(&part.kind)) return ResolveLayer(*name);
    if (std::get<SwiGlu>(part.kind).up) {
      return Invalid("a block cannot take `up`; stack the gate's and up's weights in one layer");
    }
    return SwiGluPart{};
  }

  absl::StatusOr<Part> ResolveNorm(const Norm& norm, std::optional<size_t> residual_from) {
    if (norm.residual || norm.residual_sum_to) {
      return Invalid("a norm in a block has no residual or residual_sum_to; use residual_from");
    }
    NormPart part{.kind = norm.kind, .eps = norm.eps, .residual_from = residual_from};
    ABSL_ASSIGN_OR_RETURN(part.weight, ReadParameter(norm.weight, planner_),
                          In(_, "the norm's weight"));
    ABSL_ASSIGN_OR_RETURN(part.bias, ReadParameter(norm.bias, planner_), In(_, "the norm's bias"));
    return part;
  }

  absl::StatusOr<Part> ResolveLayer(const std::string& name) {
    if (name.empty()) return Invalid("the layer's name is missing");
    ABSL_ASSIGN_OR_RETURN(const auto layer, FindLayer(name, planner_));
    // Only a layer widens its input, so this bounds every tensor between the parts.
    Tensor output{.dtype = x_.dtype, .shape = op_.input.shape};
    output.shape.back() = layer->info.out_features;
    ABSL_RETURN_IF_ERROR(In(Fold(output, planner_.limits()).status(), "its output"));
    kept_.layers.push_back({name, layer->weight.owner});
    return layers_.ForForward(*layer, x_.rows, op_.record, keep_);
  }

  const op::Forward& op_;
  Planner& planner_;
  LayerPlanner layers_;
  const bool keep_;
  Input x_;
  Handle::Block kept_;
};

// `index` counts the block's layers.
absl::StatusOr<PartBackward> PlanLayerPart(const op::Backward& op, const Handle::Block& kept,
                                           size_t index, int64_t rows, LayerPlanner& layers,
                                           ParameterOutputs& outputs) {
  ABSL_ASSIGN_OR_RETURN(const auto layer, layers.ForBackward(kept.layers[index]));
  PartBackward part;
  ABSL_ASSIGN_OR_RETURN(part.grad_output_scaling, layers.GradOutputScaling(layer->info, rows));
  ABSL_ASSIGN_OR_RETURN(part.parameters, layers.PlaceGradients(*layer, op, index, outputs));
  return part;
}

}  // namespace

absl::StatusOr<PlannedOperation> PlanBlock(const op::Forward& op, Planner& planner) {
  return BlockForwardPlanner(op, planner).Plan();
}

absl::StatusOr<PlannedOperation> PlanBlock(const op::Backward& op, const Handle& handle,
                                           Planner& planner) {
  if (op.through || op.defer_producer || op.grad_residual) {
    return Invalid("it holds a block, which takes no through, defer_producer or grad_residual");
  }
  const Handle::Block& kept = *handle.block;
  ABSL_RETURN_IF_ERROR(CheckGradWeights(op, kept.layers.size()));
  LayerPlanner layers(planner, op.sample_health);
  ABSL_ASSIGN_OR_RETURN(const Input g, planner.ReadWide(op.grad_output, kept.output_shape),
                        In(_, "grad_output"));
  const std::vector<SavedPart>& parts = kept.saved.parts;
  BlockBackward wanted{.parts = std::vector<PartBackward>(parts.size())};
  std::vector<ParameterOutputs> outputs(parts.size());
  // In the order of the launches: the first term of a layer's sums overwrites them.
  for (size_t i = parts.size(), layer = kept.layers.size(); i-- > 0;) {
    const auto* producer = std::get_if<SavedProducer>(&parts[i].saved);
    if (producer == nullptr) {
      ABSL_ASSIGN_OR_RETURN(wanted.parts[i],
                            PlanLayerPart(op, kept, --layer, g.rows, layers, outputs[i]),
                            In(_, kept.labels[i]));
    } else if (i > 0 || !op.skip_grad_input) {
      ABSL_ASSIGN_OR_RETURN(wanted.parts[i].parameters,
                            layers.PlaceGradients(*producer, outputs[i]), In(_, kept.labels[i]));
    }
  }
  std::optional<OutputTensor> grad_input;
  if (!op.skip_grad_input) {
    ABSL_ASSIGN_OR_RETURN(grad_input,
                          planner.Write(handle.input_dtype, handle.shape, op.grad_input_to),
                          In(_, "grad_input_to"));
    wanted.grad_input = *grad_input;
  }
  ABSL_RETURN_IF_ERROR(In(PlanBlockBackward(kept.saved, {&g, 1}, wanted, layers.program()),
                          "what passes between the block's parts"));
  return std::move(layers).Finish(
      [&planner, grad_input, outputs = std::move(outputs)](Counts counts) {
        op::Backward::Result result{.grad_input = planner.Take(grad_input),
                                    .counts = counts,
                                    .recorded = planner.TakeRecorded()};
        for (const ParameterOutputs& part : outputs) result.parts.push_back(part.Take(planner));
        return result;
      });
}

}  // namespace fp8d
