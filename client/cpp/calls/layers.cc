#include "client/cpp/calls/layers.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/calls/call.h"
#include "client/cpp/tensors/wire.h"
#include "client/cpp/transport/retry_budget.h"

namespace fp8d::client::internal {
namespace {

bool IsWhole(const Weights& weights, const LayerInfo& info) {
  return weights.weight && weights.bias.has_value() == info.has_bias &&
         TensorType::Of(*weights.weight).shape ==
             WeightShape(info.experts, info.out_features, info.in_features);
}

Weights CopiesOf(const LayerRecord& layer) {
  Weights copies;
  if (layer.weight != nullptr) copies.weight = layer.weight->view();
  if (layer.bias != nullptr) copies.bias = layer.bias->view();
  return copies;
}

// As many as one message takes, and at least one.
absl::Span<const std::string> FirstBatch(absl::Span<const std::string> names,
                                         const RetryingChannel& channel) {
  constexpr uint64_t kTagAndLengthBytes = 6;
  names = names.subspan(0, channel.limits().max_call_tensors);
  uint64_t bytes = 0;
  for (size_t i = 0; i < names.size(); ++i) {
    bytes += kTagAndLengthBytes + names[i].size();
    if (i > 0 && bytes > channel.message_room()) return names.first(i);
  }
  return names;
}

}  // namespace

absl::Status Layers::RestoreFromCopy(RecoveryState& recovery_state, ServerBinding& binding,
                                     std::string_view name) {
  const auto missing = recovery_state.MissingLayer(name, binding.channel()->epoch());
  if (!missing) return absl::OkStatus();
  if (const Weights copies = CopiesOf(*missing); IsWhole(copies, missing->info)) {
    Layers layers(recovery_state, binding);
    const absl::Status made = layers.SendCreate(missing->info, copies, missing->weight_id).status();
    if (made.ok() || absl::IsAlreadyExists(made)) return layers.NotePresent(name);
    // Otherwise another holder has replaced its weights, or deleted it.
    if (!HasReason(made, "STALE_WEIGHTS")) {
      ABSL_RETURN_IF_ERROR(made).SetPrepend() << "after a restart or a move: ";
    }
  }
  recovery_state.EditLayer(name, [&](LayerRecord& layer) {
    if (layer.weight == missing->weight) layer.weight = layer.bias = nullptr;
  });
  return absl::OkStatus();
}

absl::Status Layers::Restore(std::string_view name, absl::Duration wait) {
  ABSL_RETURN_IF_ERROR(RestoreFromCopy(recovery_state_, binding_, name));
  const std::optional<LayerRecord> missing = recovery_state_.MissingLayer(name, channel_.epoch());
  if (!missing) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(Find(name, &*missing, wait).status());
  return NotePresent(name);
}

absl::StatusOr<LayerInfo> Layers::Create(std::string_view name, const Operand& weight,
                                         const LinearOptions& options) {
  // The name of a layer that can be restored is still taken.
  if (absl::Status restored = Restore(name, absl::ZeroDuration());
      !restored.ok() && !absl::IsDataLoss(restored) && !absl::IsNotFound(restored)) {
    return restored;
  }
  const Weights weights = {weight, options.bias};
  ABSL_ASSIGN_OR_RETURN(
      const v1::Layer layer,
      SendCreate({.name = std::string(name), .recipe = options.recipe, .options = options.options},
                 weights, std::nullopt));
  LayerInfo info = FromProto(layer);
  recovery_state_.AddLayer({.info = info, .epoch = channel_.epoch()});
  ABSL_RETURN_IF_ERROR(NoteWeights(name, weights, layer));
  return info;
}

absl::StatusOr<LayerInfo> Layers::Get(std::string_view name) {
  ABSL_RETURN_IF_ERROR(Restore(name));
  ABSL_ASSIGN_OR_RETURN(const v1::Layer layer, Find(name, nullptr, other_holder_wait));
  LayerInfo info = FromProto(layer);
  if (!recovery_state_.HasLayer(name)) {
    recovery_state_.AddLayer(
        {.info = info, .weight_id = layer.weight_id(), .epoch = channel_.epoch()});
  }
  return info;
}

absl::StatusOr<uint64_t> Layers::SetWeights(std::string_view name, const Weights& weights) {
  const std::optional<LayerRecord> missing = recovery_state_.MissingLayer(name, channel_.epoch());
  if (!missing || !IsWhole(weights, missing->info)) {
    ABSL_RETURN_IF_ERROR(Restore(name));
  } else if (absl::Status found = Find(name, &*missing, absl::ZeroDuration()).status();
             absl::IsDataLoss(found)) {
    const absl::StatusOr<v1::Layer> made = SendCreate(missing->info, weights, /*weight_id=*/0);
    if (made.ok()) {
      ABSL_RETURN_IF_ERROR(NoteWeights(name, weights, *made));
      return made->weight_version();
    }
    if (!absl::IsAlreadyExists(made.status())) return made.status();
  } else if (!found.ok()) {
    return found;
  }
  v1::SetWeightsRequest request;
  request.set_layer(name);
  Call call(binding_);
  if (weights.bias) call.Send("bias", *weights.bias, Strides::kContiguous, *request.mutable_bias());
  if (weights.weight) {
    call.Send("weight", *weights.weight, Strides::kRowsOrColumns, *request.mutable_weight());
  }
  // If the answer is lost, the copies keep their old id, which the server may then refuse.
  ABSL_ASSIGN_OR_RETURN(const auto response, call.Make(&Stub::SetWeights, request));
  ABSL_RETURN_IF_ERROR(NoteWeights(name, weights, response.layer()));
  return response.layer().weight_version();
}

absl::StatusOr<AccumulatedGradients> Layers::Fetch(const Linear& layer,
                                                   const FetchOptions& options) {
  v1::FetchGradientsRequest request;
  request.set_layer(layer.name());
  request.set_dtype(ToProto(options.dtype));
  request.set_keep(options.keep);
  Call call(binding_);
  call.Expect(
      {options.dtype, {layer.out_features(), layer.in_features()}},
      [&] { return request.mutable_grad_weight_to(); }, options.gpu);
  if (layer.has_bias()) call.ExpectInline({options.dtype, {layer.out_features()}});
  AccumulatedGradients result;
  ABSL_RETURN_IF_ERROR(call.Make(&Stub::FetchGradients, request,
                                 [&](const auto& response, TensorCodec& codec) -> absl::Status {
                                   result.count = response.count();
                                   ABSL_RETURN_IF_ERROR(ReceiveIfAny(response.grad_weight(), codec,
                                                                     result.weight, options.gpu));
                                   return ReceiveIfAny(response.grad_bias(), codec, result.bias);
                                 }));
  return result;
}

absl::Status Layers::Delete(std::string_view name) {
  v1::DeleteLayerRequest request;
  request.set_session_id(binding_.session_id());
  request.set_layer(name);
  absl::Status status = channel_.Call(&Stub::DeleteLayer, request).status();
  if (HasReason(status, "NO_LAYER") && recovery_state_.MissingLayer(name, channel_.epoch())) {
    status = absl::OkStatus();
  }
  if (status.ok()) recovery_state_.RemoveLayer(name);
  return status;
}

absl::Status Layers::DiscardPasses() {
  const std::vector<std::string> handles = recovery_state_.Handles();
  for (size_t begin = 0; begin < handles.size();) {
    const auto names = FirstBatch(absl::MakeConstSpan(handles).subspan(begin), channel_);
    v1::DropHandlesRequest request;
    request.set_session_id(binding_.session_id());
    request.mutable_handles()->Assign(names.begin(), names.end());
    ABSL_RETURN_IF_ERROR(channel_.Call(&Stub::DropHandles, request).status());
    recovery_state_.RemoveHandles(names);
    begin += names.size();
  }
  for (const LayerRecord& layer : recovery_state_.LayersWithSums()) {
    v1::FetchGradientsRequest request;
    request.set_session_id(binding_.session_id());
    request.set_layer(layer.info.name);
    request.set_discard(layer.sums_epoch == channel_.epoch());
    // Another holder may have discarded the lost sums, and begun new ones.
    request.set_discard_if_lost(true);
    const absl::Status status = channel_.Call(&Stub::FetchGradients, request).status();
    if (!status.ok() && !HasReason(status, "NO_LAYER")) return status;
    recovery_state_.SetSums(layer.info.name, "");
  }
  return absl::OkStatus();
}

absl::StatusOr<v1::Layer> Layers::SendCreate(const LayerInfo& info, const Weights& weights,
                                             std::optional<uint64_t> weight_id) {
  v1::CreateLayerRequest request;
  if (weight_id) request.mutable_restore()->set_weight_id(*weight_id);
  request.set_name(info.name);
  request.set_recipe(ToProto(info.recipe));
  *request.mutable_options() = ToProto(info.options);
  Call call(binding_);
  if (weights.bias) call.Send("bias", *weights.bias, Strides::kContiguous, *request.mutable_bias());
  call.Send("weight", *weights.weight, Strides::kRowsOrColumns, *request.mutable_weight());
  ABSL_ASSIGN_OR_RETURN(const auto response, call.Make(&Stub::CreateLayer, request));
  return response.layer();
}

absl::StatusOr<v1::Layer> Layers::Find(std::string_view name, const LayerRecord* known,
                                       absl::Duration wait) {
  // It ends well before the call's own deadline, whose error would hide the cause.
  const absl::Time now = absl::Now();
  const absl::Time deadline =
      now + std::min({wait, channel_.options().reconnect, (Bounds::Current().deadline - now) / 2});
  v1::GetSessionRequest request;
  request.set_session_id(binding_.session_id());
  while (true) {
    ABSL_ASSIGN_OR_RETURN(const auto response, channel_.Call(&Stub::GetSession, request));
    if (!channel_.IsInEpoch(response.session()) || response.session().moving()) {
      return Displaced("the session is in another epoch, or is moving");
    }
    const auto named = [name](const auto& each) { return each.name() == name; };
    const auto layer = std::ranges::find_if(response.layers(), named);
    if (layer != response.layers().end()) return *layer;
    const auto record = std::ranges::find_if(response.lost_layers(), named);
    const bool recorded = record != response.lost_layers().end();
    // A server that gives no ids leaves no records.
    if (!recorded && (known == nullptr || known->weight_id != 0)) {
      return absl::NotFoundError(absl::StrCat("the session has no ", LayerLabel(name)));
    }
    const bool was_last_writer =
        known != nullptr && known->written &&
        (!recorded || known->info.weight_version >= record->weight_version());
    if (was_last_writer || absl::Now() >= deadline) {
      return Lost(
          absl::StrCat("the weights of ", LayerLabel(name), ", of which no copy is kept here"),
          "give all of them to SetWeights(), or let the holder that last set them use the layer");
    }
    ABSL_RETURN_IF_ERROR(SleepAbout(std::min(absl::Milliseconds(200), deadline - absl::Now())));
  }
}

absl::Status Layers::NotePresent(std::string_view name) {
  recovery_state_.EditLayer(name, [&](LayerRecord& layer) { layer.epoch = channel_.epoch(); });
  return absl::OkStatus();
}

absl::Status Layers::NoteWeights(std::string_view name, const Weights& changed,
                                 const v1::Layer& layer) {
  LayerRecord next = {.info = FromProto(layer), .weight_id = layer.weight_id()};
  recovery_state_.EditLayer(name, [&](LayerRecord& known) {
    // Otherwise another holder has set weights since the copies were made.
    if (next.weight_id == 0 || next.weight_id == known.weight_id + 1) {
      if (!changed.weight) next.weight = known.weight;
      if (!changed.bias) next.bias = known.bias;
    }
    known.epoch = channel_.epoch();
    // First, so that the new copies can take their memory.
    known.weight = known.bias = nullptr;
  });
  for (const auto& [operand, kept] :
       {std::pair(&changed.weight, &next.weight), std::pair(&changed.bias, &next.bias)}) {
    const TensorView* view = *operand ? std::get_if<TensorView>(&**operand) : nullptr;
    if (view == nullptr || !channel_.options().keep_weights) continue;
    ABSL_ASSIGN_OR_RETURN(
        Tensor copy, Tensor::CopyOf(*view),
        _.SetPrepend() << LayerLabel(name) << " has its weights, but keep_weights made no copy: ");
    *kept = std::make_shared<const Tensor>(std::move(copy));
  }
  // At once, so that threads that race leave no copy under another's id.
  recovery_state_.EditLayer(name, [&](LayerRecord& known) {
    known.info = next.info;
    known.weight = next.weight;
    known.bias = next.bias;
    known.weight_id = next.weight_id;
    known.written = true;
  });
  return absl::OkStatus();
}

}  // namespace fp8d::client::internal
