// Plans a block that Python describes (fp8d_engine/_parts.py), and runs it on borrowed tensors.

#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "client/engine/borrowed_tensor.h"
#include "client/engine/history.h"
#include "client/engine/plan.h"
#include "core/block.h"

namespace fp8d::engine {
namespace {

using Index = std::optional<size_t>;

Recipe ParseRecipe(std::string_view name) {
  using enum Recipe;
  return Parse<Recipe>("recipe", name,
                       {{"delayed", kDelayed},
                        {"tensorwise", kTensorwise},
                        {"rowwise", kRowwise},
                        {"rowwise_with_gw_hp", kRowwiseWithGwHp},
                        {"blockwise", kBlockwise},
                        {"bf16", kBf16}});
}

Activation ParseActivation(std::string_view name) {
  using enum Activation;
  return Parse<Activation>("activation", name,
                           {{"silu", kSilu}, {"gelu", kGelu}, {"gelu_tanh", kGeluTanh}});
}

LayerOptions ReadOptions(nb::handle options) {
  const auto flag = [&](const char* name) { return Field<std::optional<bool>>(options, name); };
  return ValueOrRaise(Complete(
      {flag("delayed_input"), flag("delayed_weight"), flag("delayed_grad_output"),
       flag("fast_output"), flag("fast_grad_input"), flag("fast_grad_weight"), flag("guard")},
      ParseRecipe(Field<std::string>(options, "recipe"))));
}

class BlockPlan {
 public:
  BlockPlan(const std::shared_ptr<Device>& device, nb::handle block, bool fixed_buffers)
      : plan_(device) {
    for (const nb::handle tensor : block.attr("tensors")) AddTensor(tensor);
    records_ = Field<bool>(block, "records");
    margin_ = Field<uint8_t>(block, "margin");
    BlockForward forward{.input = InputAt(block, "input"),
                         .dtype = ParseDType(Field<std::string>(block, "dtype")),
                         .residual = InputAt(block, "residual")};
    BlockBackward backward{.grad_input = OutputAt(block, "grad_input"),
                           .grad_residual = InputAt(block, "grad_residual"),
                           .frees_early = true};
    const std::vector<Input> grad_outputs = InputsAt(block, "grad_outputs");
    std::vector<Part> parts;
    for (const nb::handle part : block.attr("parts")) {
      PartBackward& gradients = backward.parts.emplace_back();
      parts.push_back(ReadPart(part, gradients));
      if (grad_outputs.empty()) continue;
      // Every layer but a first one may pass a gradient on.
      forward.prepared.push_back({backward.grad_input || parts.size() > 1,
                                  static_cast<bool>(gradients.parameters.weight)});
    }

    const std::vector<int64_t> widths = ValueOrRaise(OutputWidths(parts, forward.input.cols));
    if (std::ranges::count(widths, 0) > 0) Raise(Invalid("the weight has no rows"));
    const std::vector<Input> outputs = InputsAt(block, "outputs");
    if (!std::ranges::equal(widths, outputs, {}, {}, &Input::cols)) {
      Raise(Invalid("the outputs are not as wide as the parts make them"));
    }
    for (const Input& y : outputs) forward.outputs.push_back(y.AsOutput());
    // A layer's own bf16 copy would otherwise be left out at some sizes only.
    if (std::holds_alternative<Linear>(parts.front())) forward.input.owner = nullptr;
    Program& program = plan_.program();
    const SavedBlock saved = ValueOrRaise(PlanBlockForward(parts, forward, program));
    forward_phases_ = program.phase_count();
    if (!grad_outputs.empty()) {
      program.EndPhase();
      Raise(PlanBlockBackward(saved, grad_outputs, backward, program));
    }
    plan_.Seal(fixed_buffers);
  }

  size_t forward_phases() const { return forward_phases_; }

  std::vector<std::vector<size_t>> uses() const {
    std::vector<std::vector<size_t>> uses(plan_.phase_count());
    for (size_t i = 0; i < uses.size(); ++i) uses[i] = plan_.uses(i);
    return uses;
  }

  std::vector<size_t> buffer_bytes() const {
    std::vector<size_t> bytes;
    for (const Plan::Buffer& buffer : plan_.buffers()) bytes.push_back(buffer.bytes);
    return bytes;
  }

  // Python's own loop would add a tenth to a small layer's time.
  std::optional<std::pair<size_t, size_t>> Launch(const nb::list& phases, const nb::list& buffers,
                                                  nb::handle allocate, nb::handle to_dlpack,
                                                  uintptr_t stream, int64_t timed,
                                                  bool samples) const {
    for (size_t i = 0; i < phases.size(); ++i) {
      const auto phase = nb::cast<nb::tuple>(phases[i]);
      for (const nb::handle made : phase[2]) {
        const auto buffer = nb::cast<size_t>(made[0]);
        if (buffers[buffer].is_none()) buffers[buffer] = allocate(made[1], made[2], made[3]);
      }
      const bool is_timed = std::cmp_equal(i, timed);
      if (const Index unfit =
              Run(nb::cast<size_t>(phase[0]), buffers, to_dlpack, stream, is_timed, samples)) {
        return std::pair(i, *unfit);
      }
      for (const nb::handle freed : phase[3]) buffers[nb::cast<size_t>(freed)] = nb::none();
    }
    return std::nullopt;
  }

 private:
  // Unless a buffer needs a packed copy, which it then returns.
  Index Run(size_t phase, const nb::list& buffers, nb::handle to_dlpack, uintptr_t stream,
            bool timed, bool samples) const {
    if (phase >= plan_.phase_count() || buffers.size() != plan_.buffers().size()) {
      Raise(Invalid("the plan has no phase ", phase, " over ", buffers.size(), " buffers"));
    }
    absl::InlinedVector<std::byte*, 64> addresses(buffers.size());
    for (const size_t buffer : plan_.uses(phase)) {
      const nb::object capsule = to_dlpack(buffers[buffer]);
      const BorrowedTensor tensor(capsule);
      if (!Fits(tensor, buffer)) return buffer;
      addresses[buffer] = tensor.data();
    }
    const nb::gil_scoped_release unlocked;
    Raise(plan_.Run(phase, addresses, StreamHandle(stream), timed, samples));
    return std::nullopt;
  }

  void AddTensor(nb::handle tensor) {
    Input input = Input::Contiguous(Field<int64_t>(tensor, "rows"), Field<int64_t>(tensor, "cols"),
                                    ParseDType(Field<std::string>(tensor, "dtype")), {});
    if (Field<bool>(tensor, "column_major") && input.rows > 1 && input.cols > 1) {
      input.row_stride = 1;
      input.col_stride = input.rows;
    }
    input.owner = plan_.AddTensor(input.bytes);
    input.place = {input.owner.get()};
    tensors_.push_back(std::move(input));
  }

  Input InputAt(nb::handle object, const char* field) const {
    const auto index = Field<Index>(object, field);
    return index ? tensors_.at(*index) : Input{};
  }
  std::vector<Input> InputsAt(nb::handle object, const char* field) const {
    std::vector<Input> inputs;
    for (const size_t i : Field<std::vector<size_t>>(object, field))
      inputs.push_back(tensors_.at(i));
    return inputs;
  }
  Output OutputAt(nb::handle object, const char* field) const {
    return InputAt(object, field).AsOutput();
  }

  Part ReadPart(nb::handle part, PartBackward& backward) const {
    if (nb::hasattr(part, "weight")) {
      backward.parameters = {OutputAt(part, "grad_weight"), OutputAt(part, "grad_bias")};
    }
    if (nb::hasattr(part, "activation")) {
      return ActivationPart{ParseActivation(Field<std::string>(part, "activation"))};
    }
    if (!nb::hasattr(part, "producer")) return ReadLayer(part, backward);
    const Producer producer = ParseProducer(Field<std::string>(part, "producer"));
    if (producer == Producer::kSwiGlu) return SwiGluPart{};
    return NormPart{producer, Field<float>(part, "eps"), InputAt(part, "weight"),
                    InputAt(part, "bias"), Field<Index>(part, "residual_from")};
  }

  Linear ReadLayer(nb::handle layer, PartBackward& backward) const {
    const LayerOptions options = ReadOptions(layer.attr("options"));
    const Place rows = InputAt(layer, "scaling").place;
    const auto scaling = [&](size_t row, bool delayed, bool records) -> Scaling {
      const Place own = rows + row * sizeof(ScalingRow);
      const Place totals = own + offsetof(ScalingRow, totals);
      const Place samples = own + offsetof(ScalingRow, samples);
      if (!delayed) return {.totals = totals, .samples = samples};
      return {.stored = own + offsetof(ScalingRow, scale),
              .recast = *options.guard ? Recast::kIfMisfit : Recast::kIfNoScale,
              .margin = margin_,
              .totals = totals,
              .records = records,
              .samples = samples};
    };
    backward.grad_output_scaling = scaling(2, *options.delayed_grad_output, true);
    const Recipe recipe = ParseRecipe(Field<std::string>(layer.attr("options"), "recipe"));
    Raise(CheckRuns(recipe, plan_.backend()));
    const Weight weight{InputAt(layer, "weight"),
                        InputAt(layer, "weight_scale_inv").place,
                        scaling(1, *options.delayed_weight, records_),
                        {},
                        GroupOf(Field<std::pair<uint32_t, uint32_t>>(layer, "weight_group"))};
    const Input scales = InputAt(layer, "weight_scale_inv");
    if (IsWide(weight.matrix.dtype) == static_cast<bool>(scales.place) ||
        (scales.place &&
         (scales.dtype != DType::kFp32 ||
          scales.size() != weight.group.Count(weight.matrix.rows, weight.matrix.cols)))) {
      Raise(Invalid("an FP8 weight, and no other, needs an fp32 scale for each of its groups"));
    }
    backward.parameters.adapter = {OutputAt(layer, "grad_adapter_a"),
                                   OutputAt(layer, "grad_adapter_b")};
    return {recipe,
            options,
            weight,
            InputAt(layer, "bias"),
            scaling(0, *options.delayed_input, records_),
            Field<bool>(layer, "is_sibling"),
            Field<bool>(layer, "casts_input_again"),
            {InputAt(layer, "adapter_a"), InputAt(layer, "adapter_b"),
             Field<float>(layer, "adapter_scale")}};
  }

  // False where a packed copy would fit.
  bool Fits(const BorrowedTensor& tensor, size_t index) const {
    const Device& device = plan_.device();
    if (!tensor.IsOn(device.gpu())) {
      Raise(
          Invalid("its tensors must all be on one device, the input's ", device.backend().name()));
    }
    const Plan::Buffer& buffer = plan_.buffers()[index];
    const bool is_given = index < tensors_.size();
    if (is_given ? tensor.bytes() != buffer.bytes || tensor.dtype() != tensors_[index].dtype
                 : tensor.bytes() < buffer.bytes) {
      Raise(Invalid("a tensor's size or type is not what it was in the forward pass"));
    }
    const size_t alignment = buffer.aligned && device.gpu() ? kPlaceAlignment : 1;
    // A wrapper, such as a collective's pending result, has no memory of its own.
    if (tensor.data() == nullptr && tensor.size() > 0) return false;
    return tensor.IsPacked(is_given && tensors_[index].is_column_major()) &&
           reinterpret_cast<uintptr_t>(tensor.data()) % alignment == 0;
  }

  Plan plan_;
  std::vector<Input> tensors_;
  size_t forward_phases_ = 0;
  bool records_ = false;
  uint8_t margin_ = 0;
};

}  // namespace

void BindPlan(nb::module_& module) {
  module.def("check_options", [](nb::handle options) { ReadOptions(options); });
  module.def("check_recipe", [](const std::string& recipe, const Device& device) {
    Raise(CheckRuns(ParseRecipe(recipe), device.backend()));
  });
  module.def("weight_rule", [](const std::string& recipe) {
    const OperandRule rule = RulesOf(ParseRecipe(recipe)).weight.direct;
    return std::pair(SidesOf(rule.group), rule.pow2);
  });
  nb::class_<BlockPlan>(module, "Plan")
      .def(nb::init<const std::shared_ptr<Device>&, nb::handle, bool>())
      .def_prop_ro("forward_phases", &BlockPlan::forward_phases)
      .def_prop_ro("uses", &BlockPlan::uses)
      .def_prop_ro("buffer_bytes", &BlockPlan::buffer_bytes)
      .def("launch", &BlockPlan::Launch);
}

}  // namespace fp8d::engine
