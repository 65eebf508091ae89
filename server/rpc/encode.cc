#include "server/rpc/encode.h"

#include "server/rpc/enums.h"

namespace fp8d::rpc {
namespace {

void EncodeTensor(const Tensor& tensor, v1::Tensor* wire) {
  wire->set_dtype(kDTypes.Encode(tensor.dtype));
  wire->mutable_shape()->Assign(tensor.shape.begin(), tensor.shape.end());
  if (const auto* range = std::get_if<BufferRange>(&tensor.storage)) {
    wire->mutable_buffer()->set_buffer_id(range->id);
    wire->mutable_buffer()->set_offset(range->offset);
    if (!range->temporary.empty()) wire->mutable_buffer()->set_temporary(range->temporary);
  } else {
    wire->set_data(std::get<absl::Cord>(tensor.storage));
  }
}

// What the responses of Forward and Backward share.
template <typename Message>
void EncodePass(const Counts& counts, const std::vector<Observation>& recorded, Message& wire) {
  wire.set_nonfinite(counts.nonfinite);
  wire.set_clipped(counts.clipped);
  wire.set_recasts(counts.recasts);
  for (const auto& [slot, format, amax] : recorded) {
    v1::Observation& observation = *wire.add_recorded();
    observation.set_slot(slot);
    if (format) observation.set_format(kFormats.Encode(*format));
    observation.set_amax(amax);
  }
}

template <typename Message>
void EncodeParameters(const Parameters& parameters, Message* wire) {
  if (parameters.weight) EncodeTensor(*parameters.weight, wire->mutable_weight());
  if (parameters.bias) EncodeTensor(*parameters.bias, wire->mutable_bias());
}

template <typename Message>
void EncodeGradients(const Parameters& gradients, Message& wire) {
  if (gradients.weight) EncodeTensor(*gradients.weight, wire.mutable_grad_weight());
  if (gradients.bias) EncodeTensor(*gradients.bias, wire.mutable_grad_bias());
}

void EncodeScales(const TensorScale& scale, v1::QuantizedTensor& wire) {
  v1::TensorScale& to = *wire.mutable_tensor_scale();
  to.set_scale(scale.scale);
  to.set_scale_inv(scale.scale_inv);
  to.set_amax(scale.amax);
}

void EncodeScales(const GroupScales& scales, v1::QuantizedTensor& wire) {
  v1::GroupScales& to = *wire.mutable_group_scales();
  if (scales.scale) EncodeTensor(*scales.scale, to.mutable_scale());
  if (scales.scale_inv) EncodeTensor(*scales.scale_inv, to.mutable_scale_inv());
  if (scales.amax) EncodeTensor(*scales.amax, to.mutable_amax());
  if (scales.e8m0) EncodeTensor(*scales.e8m0, to.mutable_e8m0());
}

void EncodeLayer(const LayerInfo& layer, v1::Layer* wire) {
  wire->set_name(layer.name);
  wire->set_recipe(kRecipes.Encode(layer.recipe));
  wire->set_in_features(layer.in_features);
  wire->set_out_features(layer.out_features);
  wire->set_experts(layer.experts);
  wire->set_has_bias(layer.has_bias);
  wire->set_weight_version(layer.weight_version);
  wire->set_weight_id(layer.weight_id);
  wire->set_weight_dtype(kDTypes.Encode(layer.weight_dtype));
  v1::LayerOptions& options = *wire->mutable_options();
  options.set_input_scaling(kScalings.Encode(layer.options.delayed_input));
  options.set_weight_scaling(kScalings.Encode(layer.options.delayed_weight));
  options.set_grad_output_scaling(kScalings.Encode(layer.options.delayed_grad_output));
  options.set_fast_output(*layer.options.fast_output);
  options.set_fast_grad_input(*layer.options.fast_grad_input);
  options.set_fast_grad_weight(*layer.options.fast_grad_weight);
  options.set_guard(*layer.options.guard);
}

void EncodeRecord(const LayerRecord& record, v1::LayerRecord* wire) {
  wire->set_name(record.name);
  wire->set_weight_version(record.weight_version);
  wire->set_weight_id(record.weight_id);
  wire->set_has_sums(record.has_sums);
}

void EncodeOptions(const ScalingOptions& options, v1::ScalingOptions* wire) {
  wire->set_history_len(options.history_len);
  wire->set_margin(options.margin);
  wire->set_algorithm(kAlgorithms.Encode(options.algorithm));
  if (options.initial_scale) wire->set_initial_scale(*options.initial_scale);
}

void EncodeSlot(const SlotSnapshot& slot, v1::Slot* wire) {
  wire->set_name(slot.name);
  wire->set_format(kFormats.Encode(slot.format));
  wire->mutable_history()->Assign(slot.history.begin(), slot.history.end());
  wire->set_open_amax(slot.open_amax);
  wire->set_previous_amax(slot.previous_amax);
  if (slot.scale) wire->set_scale(*slot.scale);
}

void EncodeResult(v1::Operation::KindCase kind, const Result& result, v1::OperationResult& wire) {
  switch (kind) {
    case v1::Operation::kQuantize:
      return Encode(result, *wire.mutable_quantize());
    case v1::Operation::kDequantize:
      return Encode(result, *wire.mutable_dequantize());
    case v1::Operation::kComputeScales:
      return Encode(result, *wire.mutable_compute_scales());
    case v1::Operation::kObserve:
      return Encode(result, *wire.mutable_observe());
    case v1::Operation::kReport:
      return wire.mutable_report()->set_unknown_kernels(
          std::get<op::Report::Result>(result).unknown_kernels);
    case v1::Operation::kStep:
      return Encode(result, *wire.mutable_step());
    case v1::Operation::kSetWeights:
      return Encode(result, *wire.mutable_set_weights());
    case v1::Operation::kForward:
      return Encode(result, *wire.mutable_forward());
    case v1::Operation::kGetWeights:
      return Encode(result, *wire.mutable_get_weights());
    case v1::Operation::kBackward:
      return Encode(result, *wire.mutable_backward());
    case v1::Operation::kFetchGradients:
      return Encode(result, *wire.mutable_fetch_gradients());
    case v1::Operation::kDropHandles:
      return Encode(result, *wire.mutable_drop_handles());
    case v1::Operation::KIND_NOT_SET:
      return;
  }
}

void EncodeTiming(const Outcome& outcome, v1::Timing& timing) {
  timing.set_queue_seconds(outcome.stages.queue);
  timing.set_copy_in_seconds(outcome.stages.copy_in);
  timing.set_compute_seconds(outcome.stages.compute);
  timing.set_copy_out_seconds(outcome.stages.copy_out);
  timing.set_host_seconds(outcome.host_seconds);
  for (const KernelTime& kernel : outcome.kernels) {
    v1::KernelTiming& wire = *timing.add_kernels();
    wire.set_kernel(Name(kernel.kernel));
    wire.set_start_seconds(kernel.start);
    wire.set_seconds(kernel.seconds);
  }
}

}  // namespace

void Encode(const Result& result, v1::QuantizeResponse& response) {
  for (const QuantizedTensor& tensor : std::get<op::Quantize::Result>(result)) {
    v1::QuantizedTensor& wire = *response.add_tensors();
    wire.set_name(tensor.name);
    if (tensor.data) EncodeTensor(*tensor.data, wire.mutable_data());
    if (tensor.transposed) EncodeTensor(*tensor.transposed, wire.mutable_transposed());
    if (tensor.residual_sum) EncodeTensor(*tensor.residual_sum, wire.mutable_residual_sum());
    std::visit([&](const auto& scales) { EncodeScales(scales, wire); }, tensor.scales);
    wire.set_nonfinite(tensor.counts.nonfinite);
    wire.set_clipped(tensor.counts.clipped);
    wire.set_recast(tensor.counts.recasts > 0);
    if (tensor.statistics) {
      v1::Statistics& statistics = *wire.mutable_statistics();
      statistics.set_flushed_share(tensor.statistics->flushed_share);
      statistics.set_clipped_share(tensor.statistics->clipped_share);
      statistics.set_sqnr_db(tensor.statistics->sqnr_db);
    }
  }
}

void Encode(const Result& result, v1::DequantizeResponse& response) {
  for (const Tensor& tensor : std::get<op::Dequantize::Result>(result)) {
    EncodeTensor(tensor, response.add_tensors());
  }
}

void Encode(const Result& result, v1::ComputeScalesResponse& response) {
  const auto& [scales, nonfinite] = std::get<op::ComputeScales::Result>(result);
  for (const TensorScale& scale : scales) {
    response.add_amax(scale.amax);
    response.add_scale(scale.scale);
    response.add_scale_inv(scale.scale_inv);
  }
  response.mutable_nonfinite()->Assign(nonfinite.begin(), nonfinite.end());
}

void Encode(const Result& result, v1::ObserveResponse& response) {
  response.set_nonfinite(std::get<op::Observe::Result>(result).nonfinite);
}

void Encode(const Result& result, v1::StepResponse& response) {
  response.set_step(std::get<op::Step::Result>(result).step);
}

void Encode(const Result& result, v1::CreateLayerResponse& response) {
  EncodeLayer(std::get<op::CreateLayer::Result>(result), response.mutable_layer());
}

void Encode(const Result& result, v1::SetWeightsResponse& response) {
  EncodeLayer(std::get<op::SetWeights::Result>(result), response.mutable_layer());
}

void Encode(const Result& result, v1::ForwardResponse& response) {
  const auto& forward = std::get<op::Forward::Result>(result);
  EncodeTensor(forward.output, response.mutable_output());
  if (forward.residual_sum) EncodeTensor(*forward.residual_sum, response.mutable_residual_sum());
  EncodePass(forward.counts, forward.recorded, response);
}

void Encode(const Result& result, v1::BackwardResponse& response) {
  const auto& [grad_input, layer, norm, through_norm, counts, recorded, parts, grad_router] =
      std::get<op::Backward::Result>(result);
  if (grad_input) EncodeTensor(*grad_input, response.mutable_grad_input());
  EncodeGradients(layer, response);
  if (norm.weight || norm.bias) EncodeParameters(norm, response.mutable_norm());
  if (through_norm.weight || through_norm.bias)
    EncodeParameters(through_norm, response.mutable_through_norm());
  for (const Parameters& part : parts) EncodeParameters(part, response.add_parts());
  if (grad_router) EncodeTensor(*grad_router, response.mutable_grad_router_weights());
  EncodePass(counts, recorded, response);
}

void Encode(const Result& result, v1::GetWeightsResponse& response) {
  const auto& [layer, parameters] = std::get<op::GetWeights::Result>(result);
  EncodeLayer(layer, response.mutable_layer());
  EncodeParameters(parameters, &response);
}

void Encode(const Result& result, v1::FetchGradientsResponse& response) {
  const auto& [gradients, count] = std::get<op::FetchGradients::Result>(result);
  EncodeGradients(gradients, response);
  response.set_count(count);
}

void Encode(const Result& result, v1::DropHandlesResponse& response) {
  response.set_dropped(std::get<op::DropHandles::Result>(result).dropped);
}

void Encode(const Result& result, v1::CreateBufferResponse& response) {
  const auto& [id, size, streams] = std::get<op::CreateBuffer::Result>(result);
  response.set_buffer_id(id);
  response.set_size(size);
  response.set_streams(streams);
}

void Encode(const Result& result, v1::ReadBufferResponse& response) {
  response.set_data(std::get<op::ReadBuffer::Result>(result));
}

void Encode(const v1::RunRequest& request, const Outcome& outcome, v1::RunResponse& response) {
  for (int i = 0; i < request.operations_size(); ++i) {
    EncodeResult(request.operations(i).kind_case(), outcome.results[i], *response.add_results());
  }
  if (request.report_timing()) EncodeTiming(outcome, *response.mutable_timing());
}

namespace {

void EncodeHealth(const OperandHealth& operand, v1::OperandHealth& wire) {
  const auto& [recasts, nonfinite, quality] = operand.health;
  wire.set_slot(operand.slot);
  wire.set_recasts(recasts);
  wire.set_nonfinite(nonfinite);
  if (!quality) return;
  wire.mutable_quality()->set_sqnr_db(quality->sqnr_db);
  wire.mutable_quality()->set_flushed_share(quality->flushed_share);
  wire.mutable_quality()->set_amax(quality->amax);
}

}  // namespace

void Encode(const SessionSummary& summary, v1::Session& session) {
  session.set_id(summary.id);
  session.set_label(summary.label);
  EncodeOptions(summary.options, session.mutable_options());
  session.set_step(summary.step);
  session.set_lease_seconds(absl::ToDoubleSeconds(summary.lease));
  session.set_expires_in_seconds(absl::ToDoubleSeconds(summary.expires_in));
  session.set_device(summary.device);
  session.set_slot_count(summary.slot_count);
  session.set_layer_count(summary.layer_count);
  session.set_handle_count(summary.handle_count);
  session.set_memory_bytes(summary.memory_bytes);
  session.set_paused(summary.paused);
  session.set_generation(summary.generation);
  session.set_moving(summary.moving);
  session.set_expired(summary.expired);
  session.set_epoch(summary.epoch);
  if (summary.worst) EncodeHealth(*summary.worst, *session.mutable_worst());
}

void Encode(const SessionDetail& detail, v1::GetSessionResponse& response) {
  Encode(detail.summary, *response.mutable_session());
  for (const SlotSnapshot& slot : detail.slots) EncodeSlot(slot, response.add_slots());
  for (const LayerInfo& layer : detail.layers) EncodeLayer(layer, response.add_layers());
  for (const LayerRecord& lost : detail.lost_layers) EncodeRecord(lost, response.add_lost_layers());
  for (const OperandHealth& operand : detail.health) EncodeHealth(operand, *response.add_health());
}

void Encode(const Snapshot& snapshot, v1::SessionState& state) {
  state.set_format_version(snapshot.format_version);
  if (snapshot.checksum) state.set_checksum(*snapshot.checksum);
  EncodeOptions(snapshot.options, state.mutable_options());
  state.set_step(snapshot.step);
  state.set_last_commit_digest(snapshot.last_commit_digest);
  for (const SlotSnapshot& slot : snapshot.slots) EncodeSlot(slot, state.add_slots());
}

void Encode(const SessionExport& exported, v1::SessionState& state) {
  Encode(exported.state, state);
  for (const LayerRecord& layer : exported.layers) EncodeRecord(layer, state.add_layer_records());
}

void Encode(const Gauges& gauges, const Limits& limits, v1::GetServerInfoResponse& response) {
  response.set_session_count(gauges.sessions);
  for (const DeviceStatus& status : gauges.devices) {
    v1::Device& device = *response.add_devices();
    device.set_name(status.name);
    device.set_description(status.description);
    device.set_uuid(status.uuid);
    device.set_memory_limit_bytes(status.memory.limit);
    device.set_memory_used_bytes(status.memory.used);
  }
  v1::Limits& wire = *response.mutable_limits();
  wire.set_max_message_bytes(limits.max_message_bytes);
  wire.set_max_call_tensors(limits.max_call_tensors);
  wire.set_max_call_operations(limits.max_call_operations);
  wire.set_max_rank(limits.max_rank);
  wire.set_max_name_bytes(limits.max_name_bytes);
  wire.set_max_history_len(limits.max_history_len);
  wire.set_max_slots(limits.max_slots);
  wire.set_max_sessions(limits.max_sessions);
  wire.set_max_session_bytes(limits.max_session_bytes);
  wire.set_max_session_objects(limits.max_session_objects);
  wire.set_max_queued_bytes(limits.max_queued_bytes);
  wire.set_max_unread_bytes(limits.max_unread_bytes);
  wire.set_max_shared_buffers(limits.max_shared_buffers);
  wire.set_max_lease_seconds(absl::ToDoubleSeconds(limits.max_lease));
}

}  // namespace fp8d::rpc
