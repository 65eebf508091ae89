#include <algorithm>
#include <vector>

#include "client/engine/descriptions.h"
#include "client/engine/history.h"
#include "core/block.h"

namespace fp8d::engine {
namespace {

Linear ReadLayer(nb::handle layer, nb::handle block, const Tensors& tensors,
                 PartBackward& backward) {
  const auto margin = Field<uint8_t>(block, "margin");
  const auto records_forward = Field<bool>(block, "records");
  const LayerOptions options = ReadOptions(layer.attr("options"));
  const Place rows = tensors.InputAt(layer, "scaling").place;
  const auto scaling = [&](size_t row, bool delayed, bool records) -> Scaling {
    const Place own = rows + row * sizeof(ScalingRow);
    const Place totals = own + offsetof(ScalingRow, totals);
    const Place samples = own + offsetof(ScalingRow, samples);
    if (!delayed) return {.totals = totals, .samples = samples};
    return {.stored = own + offsetof(ScalingRow, scale),
            .recast = *options.guard ? Recast::kIfMisfit : Recast::kIfNoScale,
            .margin = margin,
            .totals = totals,
            .records = records,
            .samples = samples};
  };
  backward.grad_output_scaling = scaling(2, *options.delayed_grad_output, true);
  const Recipe recipe = RecipeOf(layer.attr("options"));
  const Weight weight{tensors.InputAt(layer, "weight"),
                      tensors.InputAt(layer, "weight_scale_inv").place,
                      scaling(1, *options.delayed_weight, records_forward),
                      {},
                      GroupOf(Field<std::pair<uint32_t, uint32_t>>(layer, "weight_group"))};
  const Input scales = tensors.InputAt(layer, "weight_scale_inv");
  if (IsWide(weight.matrix.dtype) == static_cast<bool>(scales.place) ||
      (scales.place &&
       (scales.dtype != DType::kFp32 ||
        scales.size() != weight.group.Count(weight.matrix.rows, weight.matrix.cols)))) {
    Raise(Invalid("an FP8 weight, and no other, needs an fp32 scale for each of its groups"));
  }
  backward.parameters.adapter = {tensors.OutputAt(layer, "grad_adapter_a"),
                                 tensors.OutputAt(layer, "grad_adapter_b")};
  return {recipe,
          options,
          weight,
          tensors.InputAt(layer, "bias"),
          scaling(0, *options.delayed_input, records_forward),
          Field<bool>(layer, "is_sibling"),
          Field<bool>(layer, "casts_input_again"),
          {tensors.InputAt(layer, "adapter_a"), tensors.InputAt(layer, "adapter_b"),
           Field<float>(layer, "adapter_scale")}};
}

Part ReadPart(nb::handle part, nb::handle block, const Tensors& tensors, PartBackward& backward) {
  if (nb::hasattr(part, "weight")) {
    backward.parameters = {tensors.OutputAt(part, "grad_weight"),
                           tensors.OutputAt(part, "grad_bias")};
  }
  if (nb::hasattr(part, "activation")) {
    return ActivationPart{ParseActivation(Field<std::string>(part, "activation"))};
  }
  if (!nb::hasattr(part, "producer")) return ReadLayer(part, block, tensors, backward);
  const Producer producer = ParseProducer(Field<std::string>(part, "producer"));
  if (producer == Producer::kSwiGlu) return SwiGluPart{};
  return NormPart{producer, Field<float>(part, "eps"), tensors.InputAt(part, "weight"),
                  tensors.InputAt(part, "bias"), Field<Index>(part, "residual_from")};
}

}  // namespace

size_t PlanBlock(nb::handle block, const Tensors& tensors, Program& program) {
  BlockForward forward{.input = tensors.InputAt(block, "input"),
                       .dtype = ParseDType(Field<std::string>(block, "dtype")),
                       .residual = tensors.InputAt(block, "residual")};
  BlockBackward backward{.grad_input = tensors.OutputAt(block, "grad_input"),
                         .grad_residual = tensors.InputAt(block, "grad_residual"),
                         .frees_early = true};
  const std::vector<Input> grad_outputs = tensors.InputsAt(block, "grad_outputs");
  std::vector<Part> parts;
  for (const nb::handle part : block.attr("parts")) {
    PartBackward& gradients = backward.parts.emplace_back();
    parts.push_back(ReadPart(part, block, tensors, gradients));
    if (const auto* layer = std::get_if<Linear>(&parts.back())) {
      Raise(CheckRuns(layer->recipe, program.memory().backend()));
    }
    if (grad_outputs.empty()) continue;
    // Every layer but a first one may pass a gradient on.
    forward.prepared.push_back(
        {backward.grad_input || parts.size() > 1, static_cast<bool>(gradients.parameters.weight)});
  }

  const std::vector<int64_t> widths = ValueOrRaise(OutputWidths(parts, forward.input.cols));
  if (std::ranges::count(widths, 0) > 0) Raise(Invalid("the weight has no rows"));
  const std::vector<Input> outputs = tensors.InputsAt(block, "outputs");
  if (!std::ranges::equal(widths, outputs, {}, {}, &Input::cols)) {
    Raise(Invalid("the outputs are not as wide as the parts make them"));
  }
  for (const Input& y : outputs) forward.outputs.push_back(y.AsOutput());
  // A layer's own bf16 copy would otherwise be left out at some sizes only.
  if (std::holds_alternative<Linear>(parts.front())) forward.input.owner = nullptr;
  const SavedBlock saved = ValueOrRaise(PlanBlockForward(parts, forward, program));
  const size_t forward_phases = program.phase_count();
  if (!grad_outputs.empty()) {
    program.EndPhase();
    Raise(PlanBlockBackward(saved, grad_outputs, backward, program));
  }
  return forward_phases;
}

}  // namespace fp8d::engine
