#include <functional>
#include <optional>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/calls/chain.h"
#include "client/cpp/calls/layers.h"
#include "client/cpp/tensors/wire.h"

namespace fp8d::client::internal {
namespace {

// Makes room for a layer's dW and db, and returns their type if one is asked for. dW is left in
// `place`, unless that is null. `to` gives the request's field for dW's buffer.
v1::DataType ExpectLayerGradients(const Linear& layer, std::optional<DType> dtype,
                                  const ServerTensor* place, const std::optional<Gpu>& gpu,
                                  std::function<v1::BufferRange*()> to, Call& call) {
  if (!dtype && place != nullptr) dtype = place->dtype();
  // Another client may have set the weight in another type, so this allows for the widest.
  const TensorType weight{dtype.value_or(DType::kFp32),
                          WeightShape(layer.experts(), layer.out_features(), layer.in_features())};
  if (layer.has_bias()) call.ExpectInline({weight.dtype, {layer.out_features()}});
  if (place != nullptr) {
    *to() = call.ExpectIn("grad_weights_to", weight, *place);
  } else {
    call.Expect(weight, std::move(to), gpu);
  }
  return dtype ? ToProto(*dtype) : v1::DATA_TYPE_UNSPECIFIED;
}

void ExpectWeightGradients(const Chain& chain, const BackwardOptions& options,
                           const std::optional<Gpu>& gpu, Call& call, v1::BackwardRequest& op) {
  for (size_t i = 0; i < chain.layers.size(); ++i) {
    const ServerTensor* place =
        options.grad_weights_to.empty() ? nullptr : &options.grad_weights_to[i];
    const auto expect = [&](std::function<v1::BufferRange*()> to) {
      return ExpectLayerGradients(chain.layers[i], options.grad_weight_dtype, place, gpu,
                                  std::move(to), call);
    };
    if (chain.is_one_layer()) {
      op.set_grad_weight_dtype(expect([&op] { return op.mutable_grad_weight_to(); }));
    } else {
      v1::WeightGradientOutput* output = op.add_grad_weights();
      output->set_dtype(expect([output] { return output->mutable_to(); }));
    }
  }
}

void ExpectNormGradients(const Chain& chain, Call& call) {
  for (const Stage& stage : chain.stages) {
    const auto* norm = std::get_if<NormStage>(&stage);
    if (norm == nullptr) continue;
    for (const auto* parameter : {&norm->weight, &norm->bias}) {
      if (*parameter) call.ExpectInline({DType::kFp32, TensorType::Of(**parameter).shape});
    }
  }
}

void Encode(const Chain& chain, const KeptPass& kept, const Operand& grad_output,
            const BackwardOptions& options, Call& call, v1::BackwardRequest& op) {
  const std::optional<Gpu> gpu = GpuOf(grad_output);
  op.set_handle(kept.name);
  op.set_weight_gradient(ToProto(options.weight_gradient));
  call.Send("grad_output", grad_output, StridesFor(chain.stages.back()), *op.mutable_grad_output());
  if (options.weight_gradient == WeightGradient::kReturn) {
    ExpectWeightGradients(chain, options, gpu, call, op);
  }
  ExpectNormGradients(chain, call);
  if (kept.router_weights) {
    call.Expect(*kept.router_weights, [&op] { return op.mutable_grad_router_weights_to(); }, gpu);
  }
  if (options.skip_grad_input) {
    op.set_skip_grad_input(true);
  } else if (options.grad_input_to) {
    *op.mutable_grad_input_to() =
        call.ExpectIn("grad_input_to", kept.input, *options.grad_input_to);
  } else {
    call.Expect(kept.input, [&op] { return op.mutable_grad_input_to(); }, gpu);
  }
}

absl::Status Decode(const v1::BackwardResponse& from, const Chain& chain,
                    const BackwardOptions& options, const std::optional<Gpu>& gpu,
                    TensorCodec& codec, BackwardResult& to) {
  to.nonfinite = from.nonfinite();
  to.clipped = from.clipped();
  to.recasts = from.recasts();
  const bool one_layer = chain.is_one_layer();
  ABSL_RETURN_IF_ERROR(CheckResultCount(from.parts_size(), one_layer ? 0 : chain.stages.size()));
  to.gradients.resize(chain.stages.size());
  for (int i = 0; std::cmp_less(i, chain.stages.size()); ++i) {
    const v1::Tensor& weight = one_layer ? from.grad_weight() : from.parts(i).weight();
    const v1::Tensor& bias = one_layer ? from.grad_bias() : from.parts(i).bias();
    const bool is_layer = std::holds_alternative<Linear>(chain.stages[i]);
    if (!is_layer || options.grad_weights_to.empty()) {
      ABSL_RETURN_IF_ERROR(
          ReceiveIfAny(weight, codec, to.gradients[i].weight, is_layer ? gpu : std::nullopt));
    }
    ABSL_RETURN_IF_ERROR(ReceiveIfAny(bias, codec, to.gradients[i].bias));
  }
  ABSL_RETURN_IF_ERROR(
      ReceiveIfAny(from.grad_router_weights(), codec, to.grad_router_weights, gpu));
  if (options.grad_input_to) return absl::OkStatus();
  return ReceiveIfAny(from.grad_input(), codec, to.grad_input, gpu);
}

absl::Status CheckBackward(const Chain& chain, const KeptPass* kept,
                           const BackwardOptions& options) {
  if (kept == nullptr) {
    return absl::FailedPreconditionError(
        "the handle is empty: it was used or dropped, or its forward pass did not set `keep`");
  }
  if (kept->session->id() != chain.session->id()) {
    return absl::InvalidArgumentError("the handle belongs to another session");
  }
  if (kept->outline != chain.outline) {
    return absl::InvalidArgumentError(absl::StrCat("the handle is from a pass through (",
                                                   kept->outline, "), not (", chain.outline, ")"));
  }
  if (options.skip_grad_input && options.grad_input_to) {
    return absl::InvalidArgumentError("grad_input_to is set, but so is skip_grad_input");
  }
  const size_t returned =
      options.weight_gradient == WeightGradient::kReturn ? chain.layers.size() : 0;
  if (!options.grad_weights_to.empty() && options.grad_weights_to.size() != returned) {
    return absl::InvalidArgumentError(
        absl::StrCat("grad_weights_to: ", options.grad_weights_to.size(),
                     " tensors given, but the pass returns ", returned, " weight gradients"));
  }
  return absl::OkStatus();
}

absl::StatusOr<BackwardResult> BackwardOn(ServerBinding& binding, const Chain& chain,
                                          const KeptPass& kept, const Operand& grad_output,
                                          const BackwardOptions& options) {
  if (kept.channel->epoch() != binding.channel()->epoch()) {
    return StepLost(absl::StrCat("the forward pass through (", kept.outline, ")"));
  }
  RecoveryState& recovery_state = chain.session->recovery_state();
  const std::string& epoch = binding.channel()->epoch();
  absl::Span<const Linear> summed;
  if (options.weight_gradient == WeightGradient::kAccumulate) summed = chain.layers;
  for (const Linear& layer : summed) {
    ABSL_RETURN_IF_ERROR(recovery_state.CheckSums(layer.name(), epoch));
  }
  PassRun run(*chain.session, binding);
  Encode(chain, kept, grad_output, options, run.call(), *run.operation().mutable_backward());

  BackwardResult result;
  absl::StatusOr<std::optional<Timing>> timing =
      run.Make(chain, options.timing, [&](const v1::OperationResult& from, TensorCodec& codec) {
        return Decode(from.backward(), chain, options, GpuOf(grad_output), codec, result);
      });
  // A pass that may have run counts, so that RestartStep() discards it.
  if (timing.ok() || IsUnsettled(timing.status()) || IsAlreadyApplied(timing.status())) {
    for (const Linear& layer : summed) recovery_state.SetSums(layer.name(), epoch);
  }
  if (HasReason(timing.status(), "STEP_LOST")) {
    for (const Linear& layer : summed) recovery_state.LoseSums(layer.name());
  }
  ABSL_ASSIGN_OR_RETURN(result.timing, std::move(timing));
  return result;
}

}  // namespace

absl::StatusOr<BackwardResult> Backward(const Chain& chain, Handle& handle,
                                        const Operand& grad_output,
                                        const BackwardOptions& options) {
  const KeptPass* kept = KeptPass::In(handle);
  ABSL_RETURN_IF_ERROR(CheckBackward(chain, kept, options));
  absl::StatusOr<BackwardResult> result = chain.session->Run([&](ServerBinding& binding) {
    return BackwardOn(binding, chain, *kept, grad_output, options);
  });
  if (result.ok()) KeptPass::Forget(handle);
  return result;
}

}  // namespace fp8d::client::internal
