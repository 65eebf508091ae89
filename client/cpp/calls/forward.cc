#include <cstdint>
#include <string_view>
#include <variant>

#include "absl/status/status_macros.h"
#include "client/cpp/calls/chain.h"
#include "client/cpp/calls/layers.h"
#include "client/cpp/tensors/wire.h"

namespace fp8d::client::internal {
namespace {

void EncodeNorm(const NormStage& norm, Call& call, v1::Norm& to) {
  to.set_kind(ToProto(norm.kind));
  to.set_eps(norm.eps);
  if (norm.weight) {
    call.Send("norm weight", *norm.weight, Strides::kContiguous, *to.mutable_weight());
  }
  if (norm.bias) call.Send("norm bias", *norm.bias, Strides::kContiguous, *to.mutable_bias());
}

void EncodeBlock(const Chain& chain, Call& call, v1::ForwardRequest& to) {
  uint32_t previous_norm = 0;
  for (uint32_t i = 0; i < chain.stages.size(); ++i) {
    v1::BlockPart& part = *to.add_block();
    if (const auto* layer = std::get_if<Linear>(&chain.stages[i])) {
      part.set_layer(layer->name());
    } else if (const auto* norm = std::get_if<NormStage>(&chain.stages[i])) {
      EncodeNorm(*norm, call, *part.mutable_norm());
      if (norm->add_residual) part.set_residual_from(previous_norm);
      previous_norm = i;
    } else {
      part.mutable_swiglu();
    }
  }
}

void EncodeExperts(const Chain& chain, const Routing& routing, Call& call, v1::RoutedExperts& to) {
  to.set_gate_up(chain.layers.front().name());
  to.set_down(chain.layers.back().name());
  to.set_activation(ToProto(routing.activation));
  to.set_choices(std::string_view(reinterpret_cast<const char*>(routing.choices.data()),
                                  routing.choices.size_bytes()));
  call.Send("router_weights", routing.router_weights, Strides::kRowsOrColumns,
            *to.mutable_router_weights());
}

Shape OutputShape(const Chain& chain, Shape shape) {
  // The server refuses an input with no dimensions.
  if (shape.empty()) return shape;
  for (const Stage& stage : chain.stages) {
    if (const auto* layer = std::get_if<Linear>(&stage)) shape.back() = layer->out_features();
    if (std::holds_alternative<SwiGluStage>(stage)) shape.back() /= 2;
  }
  return shape;
}

absl::StatusOr<ForwardResult> ForwardOn(ServerBinding& binding, const Chain& chain,
                                        const Operand& input, const ForwardOptions& options,
                                        const Routing* routing) {
  Layers layers(chain.session->recovery_state(), binding);
  for (const Linear& layer : chain.layers) ABSL_RETURN_IF_ERROR(layers.Restore(layer.name()));
  const TensorType given = TensorType::Of(input);
  PassRun run(*chain.session, binding);
  Call& call = run.call();
  v1::ForwardRequest& op = *run.operation().mutable_forward();
  op.set_read_only(!options.record);
  ForwardResult result;
  if (options.keep) {
    // Made first, so that a pass whose answer is lost still drops what it kept.
    result.handle = KeptPass::NewHandle(chain, given, routing, binding);
    op.set_keep_as(KeptPass::In(result.handle)->name);
  }
  call.Send("input", input, StridesFor(chain.stages.front()), *op.mutable_input());
  if (routing != nullptr) {
    EncodeExperts(chain, *routing, call, *op.mutable_experts());
  } else if (chain.is_one_layer()) {
    op.set_layer(chain.layers.front().name());
  } else {
    EncodeBlock(chain, call, op);
  }

  const TensorType output{options.output_dtype.value_or(given.dtype),
                          OutputShape(chain, given.shape)};
  op.set_output_dtype(ToProto(output.dtype));
  if (options.output_to) {
    *op.mutable_output_to() = call.ExpectIn("output_to", output, *options.output_to);
  } else {
    call.Expect(output, [&op] { return op.mutable_output_to(); }, GpuOf(input));
  }

  const auto receive = [&](const v1::OperationResult& operation, TensorCodec& codec) {
    const v1::ForwardResponse& from = operation.forward();
    result.nonfinite = from.nonfinite();
    result.clipped = from.clipped();
    result.recasts = from.recasts();
    if (options.output_to) return absl::OkStatus();
    return ReceiveIfAny(from.output(), codec, result.output, GpuOf(input));
  };
  ABSL_ASSIGN_OR_RETURN(result.timing, run.Make(chain, options.timing, receive));
  return result;
}

}  // namespace

absl::StatusOr<ForwardResult> Forward(const Chain& chain, const Operand& input,
                                      const ForwardOptions& options, const Routing* routing) {
  return chain.session->Run(
      [&](ServerBinding& binding) { return ForwardOn(binding, chain, input, options, routing); });
}

}  // namespace fp8d::client::internal
