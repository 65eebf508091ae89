#include "server/rpc/decode.h"

#include <algorithm>
#include <cmath>
#include <tuple>
#include <utility>

#include "server/base/errors.h"
#include "server/base/limits.h"
#include "server/messages/validate.h"
#include "server/rpc/enums.h"

namespace fp8d::rpc {
namespace {

BufferRange DecodeRange(const v1::BufferRange& range) {
  return {range.buffer_id(), range.offset(), range.temporary(), range.uploaded(),
          range.has_progress_offset() ? std::optional(range.progress_offset()) : std::nullopt};
}

Destination DecodeDestination(bool present, const v1::BufferRange& range) {
  return present ? Destination(DecodeRange(range)) : std::nullopt;
}

absl::StatusOr<Tensor> DecodeTensor(bool present, const v1::Tensor& wire) {
  if (!present) return Invalid("it is missing");
  Tensor tensor{.shape = {wire.shape().begin(), wire.shape().end()},
                .strides = {wire.strides().begin(), wire.strides().end()}};
  ABSL_ASSIGN_OR_RETURN(tensor.dtype, kDTypes.Decode(wire.dtype()));
  if (wire.has_buffer()) {
    tensor.storage = DecodeRange(wire.buffer());
  } else if (wire.has_floats()) {
    if (tensor.dtype != DType::kFp32) {
      return Invalid("`floats` holds fp32, but the dtype is ", Name(tensor.dtype));
    }
    const auto& values = wire.floats().values();
    tensor.storage = absl::Cord(std::string_view(reinterpret_cast<const char*>(values.data()),
                                                 values.size() * sizeof(float)));
  } else {
    tensor.storage = wire.data();
  }
  return tensor;
}

absl::StatusOr<std::optional<Tensor>> DecodeOptional(bool present, const v1::Tensor& wire,
                                                     std::string_view field) {
  if (!present) return std::nullopt;
  ABSL_ASSIGN_OR_RETURN(Tensor tensor, DecodeTensor(true, wire), In(_, field));
  return tensor;
}

absl::StatusOr<std::optional<DType>> DecodeOptional(v1::DataType dtype) {
  if (dtype == v1::DATA_TYPE_UNSPECIFIED) return std::nullopt;
  return kDTypes.Decode(dtype);
}

absl::StatusOr<Norm> DecodeNorm(const v1::Norm& wire) {
  Norm norm{.residual_sum_to =
                DecodeDestination(wire.has_residual_sum_to(), wire.residual_sum_to())};
  if (wire.has_eps()) norm.eps = wire.eps();
  ABSL_ASSIGN_OR_RETURN(norm.kind, kNormKinds.Decode(wire.kind()));
  ABSL_ASSIGN_OR_RETURN(norm.weight,
                        DecodeOptional(wire.has_weight(), wire.weight(), "the norm's weight"));
  ABSL_ASSIGN_OR_RETURN(norm.bias, DecodeOptional(wire.has_bias(), wire.bias(), "the norm's bias"));
  ABSL_ASSIGN_OR_RETURN(norm.residual,
                        DecodeOptional(wire.has_residual(), wire.residual(), "the residual"));
  return norm;
}

template <typename Message>
absl::StatusOr<ProducerSpec> DecodeProducer(const Message& wire) {
  if (wire.has_norm()) return DecodeNorm(wire.norm());
  if (!wire.has_swiglu()) return ProducerSpec();
  ABSL_ASSIGN_OR_RETURN(auto up,
                        DecodeOptional(wire.swiglu().has_up(), wire.swiglu().up(), "SwiGLU's up"));
  return SwiGlu{std::move(up)};
}

absl::StatusOr<BlockPart> DecodePart(const v1::BlockPart& wire) {
  BlockPart part{.kind = wire.layer()};
  if (wire.has_residual_from()) part.residual_from = wire.residual_from();
  ABSL_ASSIGN_OR_RETURN(ProducerSpec producer, DecodeProducer(wire));
  if (auto* norm = std::get_if<Norm>(&producer)) {
    part.kind = std::move(*norm);
  } else if (auto* swiglu = std::get_if<SwiGlu>(&producer)) {
    part.kind = std::move(*swiglu);
  } else if (!wire.has_layer()) {
    return Invalid("it is empty, or of a kind that this server does not know");
  }
  return part;
}

absl::StatusOr<RoutedExperts> DecodeExperts(const v1::RoutedExperts& wire) {
  RoutedExperts experts{.gate_up = wire.gate_up(), .down = wire.down(), .choices = wire.choices()};
  ABSL_ASSIGN_OR_RETURN(experts.activation, kActivations.Decode(wire.activation()));
  ABSL_ASSIGN_OR_RETURN(experts.router_weights,
                        DecodeTensor(wire.has_router_weights(), wire.router_weights()),
                        In(_, "router_weights"));
  return experts;
}

absl::Status DecodeItem(const v1::QuantizeItem& wire, QuantizeItem& item) {
  item.pow2 = wire.pow2();
  item.statistics = wire.statistics();
  if (wire.has_data_to()) item.data_to = DecodeRange(wire.data_to());
  if (wire.has_transposed_to()) item.transposed_to = DecodeRange(wire.transposed_to());
  if (wire.has_scales_to()) item.scales_to = DecodeRange(wire.scales_to());
  ABSL_ASSIGN_OR_RETURN(item.input, DecodeTensor(wire.has_input(), wire.input()), In(_, "input"));
  ABSL_ASSIGN_OR_RETURN(item.format, kFormats.Decode(wire.format()));
  ABSL_ASSIGN_OR_RETURN(item.group, kGranularities.Decode(wire.granularity()));
  ABSL_ASSIGN_OR_RETURN(std::tie(item.row_major, item.transposed), kLayouts.Decode(wire.layout()));
  ABSL_ASSIGN_OR_RETURN(item.producer, DecodeProducer(wire));
  if (wire.has_delayed()) {
    item.scaling =
        Delayed{wire.delayed().slot(), !wire.delayed().read_only(), wire.delayed().guard()};
  } else if (wire.has_scale()) {
    ABSL_ASSIGN_OR_RETURN(item.scaling, DecodeTensor(true, wire.scale()), In(_, "scale"));
  }
  return absl::OkStatus();
}

absl::Status DecodeItem(const v1::DequantizeItem& wire, DequantizeItem& item) {
  if (wire.has_output_to()) item.output_to = DecodeRange(wire.output_to());
  ABSL_ASSIGN_OR_RETURN(item.data, DecodeTensor(wire.has_data(), wire.data()), In(_, "data"));
  ABSL_ASSIGN_OR_RETURN(item.group, kGranularities.Decode(wire.granularity()));
  ABSL_ASSIGN_OR_RETURN(item.scale_inv, DecodeTensor(wire.has_scale_inv(), wire.scale_inv()),
                        In(_, "scale_inv"));
  ABSL_ASSIGN_OR_RETURN(const std::optional<DType> dtype, DecodeOptional(wire.dtype()));
  item.dtype = dtype.value_or(DType::kFp32);
  return absl::OkStatus();
}

absl::StatusOr<LayerOptions> DecodeLayerOptions(const v1::LayerOptions& wire) {
  LayerOptions options;
  ABSL_ASSIGN_OR_RETURN(options.delayed_input, kScalings.Decode(wire.input_scaling()));
  ABSL_ASSIGN_OR_RETURN(options.delayed_weight, kScalings.Decode(wire.weight_scaling()));
  ABSL_ASSIGN_OR_RETURN(options.delayed_grad_output, kScalings.Decode(wire.grad_output_scaling()));
  if (wire.has_fast_output()) options.fast_output = wire.fast_output();
  if (wire.has_fast_grad_input()) options.fast_grad_input = wire.fast_grad_input();
  if (wire.has_fast_grad_weight()) options.fast_grad_weight = wire.fast_grad_weight();
  if (wire.has_guard()) options.guard = wire.guard();
  return options;
}

template <typename Op, typename Request>
absl::StatusOr<Op> DecodeItems(const Request& request) {
  Op op;
  op.items.reserve(request.items_size());
  for (const auto& wire : request.items()) {
    const absl::Status status = DecodeItem(wire, op.items.emplace_back(wire.name()));
    if (!status.ok()) return In(status, TensorLabel(wire.name(), op.items.size() - 1));
  }
  return op;
}

}  // namespace

absl::StatusOr<op::Quantize> Decode(const v1::QuantizeRequest& request) {
  return DecodeItems<op::Quantize>(request);
}

absl::StatusOr<op::Dequantize> Decode(const v1::DequantizeRequest& request) {
  return DecodeItems<op::Dequantize>(request);
}

absl::StatusOr<op::ComputeScales> Decode(const v1::ComputeScalesRequest& request) {
  op::ComputeScales op{.pow2 = request.pow2()};
  ABSL_ASSIGN_OR_RETURN(op.format, kFormats.Decode(request.format()));
  op.tensors.reserve(request.tensors_size());
  for (const v1::Tensor& wire : request.tensors()) {
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, DecodeTensor(true, wire),
                          In(_, TensorLabel("", op.tensors.size())));
    op.tensors.push_back(std::move(tensor));
  }
  return op;
}

absl::StatusOr<op::Observe> Decode(const v1::ObserveRequest& request) {
  op::Observe op;
  for (const v1::Observation& wire : request.observations()) {
    Observation& observation = op.observations.emplace_back(wire.slot(), std::nullopt, wire.amax());
    if (wire.format() == v1::FORMAT_UNSPECIFIED) continue;
    ABSL_ASSIGN_OR_RETURN(observation.format, kFormats.Decode(wire.format()),
                          In(_, "slot " + Quote(wire.slot())));
  }
  return op;
}

absl::StatusOr<op::Report> Decode(const v1::ReportRequest& request) {
  op::Report op;
  op.report.counts = {.nonfinite = request.nonfinite(),
                      .clipped = request.clipped(),
                      .elements = request.elements(),
                      .recasts = request.recasts()};
  ABSL_ASSIGN_OR_RETURN(op.report.device, kDeviceKinds.Decode(request.device()));
  for (int i = 0; i < request.kernels_size(); ++i) {
    const v1::KernelSample& sample = request.kernels(i);
    if (std::isnan(sample.seconds()) || sample.seconds() < 0 ||
        sample.seconds() > kMaxKernelSeconds) {
      return Invalid("kernel sample ", i, ": its seconds are ", sample.seconds(),
                     ", but must be from 0 to ", kMaxKernelSeconds);
    }
    const auto* const known = std::ranges::find(kKernelNames, sample.kernel());
    if (known == kKernelNames.end()) {
      ++op.unknown_kernels;
      continue;
    }
    op.report.kernels.push_back({.kernel = static_cast<Kernel>(known - kKernelNames.begin()),
                                 .seconds = sample.seconds(),
                                 .work = {sample.bytes(), sample.flops()}});
  }
  for (const v1::OperandHealth& wire : request.worst()) {
    Health& health =
        op.worst.emplace_back(wire.slot(), Health{wire.recasts(), wire.nonfinite()}).health;
    if (!wire.has_quality()) continue;
    const v1::CastQuality& quality = wire.quality();
    if (!(quality.flushed_share() >= 0 && quality.flushed_share() <= 1) ||
        std::isnan(quality.sqnr_db())) {
      return Invalid("operand ", Quote(wire.slot()),
                     ": its SQNR must be a number, and its flushed share from 0 to 1");
    }
    health.quality = {quality.sqnr_db(), quality.flushed_share(), quality.amax()};
  }
  return op;
}

absl::StatusOr<op::Step> Decode(const v1::StepRequest&) { return op::Step{}; }

absl::StatusOr<op::CreateLayer> Decode(const v1::CreateLayerRequest& request) {
  op::CreateLayer op{.name = request.name()};
  ABSL_ASSIGN_OR_RETURN(op.recipe, kRecipes.Decode(request.recipe()));
  ABSL_ASSIGN_OR_RETURN(op.options, DecodeLayerOptions(request.options()));
  ABSL_ASSIGN_OR_RETURN(op.weight, DecodeTensor(request.has_weight(), request.weight()),
                        In(_, "weight"));
  ABSL_ASSIGN_OR_RETURN(op.bias, DecodeOptional(request.has_bias(), request.bias(), "bias"));
  if (!request.has_restore()) return op;
  const v1::LayerRestore& restore = request.restore();
  ABSL_ASSIGN_OR_RETURN(const auto dtype, DecodeOptional(restore.weight_dtype()));
  op.restore = {restore.weight_id(),
                restore.has_weight_scale() ? std::optional(restore.weight_scale()) : std::nullopt,
                dtype.value_or(DType::kBf16)};
  return op;
}

absl::StatusOr<op::SetWeights> Decode(const v1::SetWeightsRequest& request) {
  op::SetWeights op{.layer = request.layer()};
  if (request.has_weight_scale()) op.weight_scale = request.weight_scale();
  ABSL_ASSIGN_OR_RETURN(op.weight,
                        DecodeOptional(request.has_weight(), request.weight(), "weight"));
  ABSL_ASSIGN_OR_RETURN(op.bias, DecodeOptional(request.has_bias(), request.bias(), "bias"));
  return op;
}

absl::StatusOr<op::DeleteLayer> Decode(const v1::DeleteLayerRequest& request) {
  return op::DeleteLayer{request.layer()};
}

absl::StatusOr<op::Forward> Decode(const v1::ForwardRequest& request) {
  op::Forward op{.layer = request.layer(),
                 .record = !request.read_only(),
                 .keep_as = request.keep_as(),
                 .return_residual_sum = request.return_residual_sum(),
                 .output_to = DecodeDestination(request.has_output_to(), request.output_to()),
                 .weight_ids = {request.weight_ids().begin(), request.weight_ids().end()},
                 .sample_health = request.sample_health()};
  ABSL_ASSIGN_OR_RETURN(op.input, DecodeTensor(request.has_input(), request.input()),
                        In(_, "input"));
  ABSL_ASSIGN_OR_RETURN(op.output_dtype, DecodeOptional(request.output_dtype()));
  ABSL_ASSIGN_OR_RETURN(op.producer, DecodeProducer(request));
  for (const v1::BlockPart& wire : request.block()) {
    ABSL_ASSIGN_OR_RETURN(BlockPart part, DecodePart(wire), In(_, PartLabel(op.block.size())));
    op.block.push_back(std::move(part));
  }
  if (request.has_experts()) {
    ABSL_ASSIGN_OR_RETURN(op.experts, DecodeExperts(request.experts()));
  }
  return op;
}

absl::StatusOr<op::Backward> Decode(const v1::BackwardRequest& request) {
  op::Backward op{
      .handle = request.handle(),
      .defer_producer = request.defer_producer(),
      .skip_grad_input = request.skip_grad_input(),
      .grad_input_to = DecodeDestination(request.has_grad_input_to(), request.grad_input_to()),
      .grad_weight_to = DecodeDestination(request.has_grad_weight_to(), request.grad_weight_to()),
      .sample_health = request.sample_health(),
      .grad_router_weights_to = DecodeDestination(request.has_grad_router_weights_to(),
                                                  request.grad_router_weights_to())};
  ABSL_ASSIGN_OR_RETURN(op.grad_output,
                        DecodeTensor(request.has_grad_output(), request.grad_output()),
                        In(_, "grad_output"));
  ABSL_ASSIGN_OR_RETURN(op.grad_residual, DecodeOptional(request.has_grad_residual(),
                                                         request.grad_residual(), "grad_residual"));
  ABSL_ASSIGN_OR_RETURN(op.weight_gradient, kWeightGradients.Decode(request.weight_gradient()));
  ABSL_ASSIGN_OR_RETURN(op.grad_weight_dtype, DecodeOptional(request.grad_weight_dtype()));
  for (const v1::WeightGradientOutput& wire : request.grad_weights()) {
    ABSL_ASSIGN_OR_RETURN(const std::optional<DType> dtype, DecodeOptional(wire.dtype()),
                          In(_, "grad_weights"));
    op.grad_weights.push_back({dtype, DecodeDestination(wire.has_to(), wire.to())});
  }
  if (request.has_through()) {
    const v1::FusedProducer& wire = request.through();
    op.through = {.handle = wire.handle(),
                  .grad_to = DecodeDestination(wire.has_grad_to(), wire.grad_to())};
    ABSL_ASSIGN_OR_RETURN(
        op.through->grad_residual,
        DecodeOptional(wire.has_grad_residual(), wire.grad_residual(), "through.grad_residual"));
  }
  return op;
}

absl::StatusOr<op::GetWeights> Decode(const v1::GetWeightsRequest& request) {
  return op::GetWeights{request.layer(),
                        DecodeDestination(request.has_weight_to(), request.weight_to())};
}

absl::StatusOr<op::FetchGradients> Decode(const v1::FetchGradientsRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const std::optional<DType> dtype, DecodeOptional(request.dtype()));
  return op::FetchGradients{
      request.layer(),   dtype.value_or(DType::kFp32),
      request.keep(),    DecodeDestination(request.has_grad_weight_to(), request.grad_weight_to()),
      request.discard(), request.discard_if_lost()};
}

absl::StatusOr<op::DropHandles> Decode(const v1::DropHandlesRequest& request) {
  return op::DropHandles{{request.handles().begin(), request.handles().end()}, request.all()};
}

absl::StatusOr<op::CreateBuffer> Decode(const v1::CreateBufferRequest& request) {
  ABSL_ASSIGN_OR_RETURN(const BufferKind kind, kBufferKinds.Decode(request.kind()));
  return op::CreateBuffer{request.size(), kind};
}

absl::StatusOr<op::WriteBuffer> Decode(const v1::WriteBufferRequest& request) {
  return op::WriteBuffer{DecodeRange(request.to()), request.data()};
}

absl::StatusOr<op::ReadBuffer> Decode(const v1::ReadBufferRequest& request) {
  return op::ReadBuffer{DecodeRange(request.source()), request.size()};
}

absl::StatusOr<op::DeleteBuffer> Decode(const v1::DeleteBufferRequest& request) {
  return op::DeleteBuffer{request.buffer_id()};
}

static absl::StatusOr<Operation> DecodeOperation(const v1::Operation& operation,
                                                 const v1::RunRequest& run) {
  const auto decode = [&](const auto& request) -> absl::StatusOr<Operation> {
    if (!request.session_id().empty() && request.session_id() != run.session_id()) {
      return Invalid("its session_id is not the Run's");
    }
    if constexpr (requires { request.step(); }) {
      if (request.step() != 0 && request.step() != run.step()) {
        return Invalid("its step is ", request.step(), ", but the Run's is ", run.step());
      }
    }
    return Decode(request);
  };
  switch (operation.kind_case()) {
    case v1::Operation::kQuantize:
      return decode(operation.quantize());
    case v1::Operation::kDequantize:
      return decode(operation.dequantize());
    case v1::Operation::kComputeScales:
      return decode(operation.compute_scales());
    case v1::Operation::kObserve:
      return decode(operation.observe());
    case v1::Operation::kReport:
      return Decode(operation.report());
    case v1::Operation::kStep:
      return decode(operation.step());
    case v1::Operation::kSetWeights:
      return decode(operation.set_weights());
    case v1::Operation::kForward:
      return decode(operation.forward());
    case v1::Operation::kGetWeights:
      return decode(operation.get_weights());
    case v1::Operation::kBackward:
      return decode(operation.backward());
    case v1::Operation::kFetchGradients:
      return decode(operation.fetch_gradients());
    case v1::Operation::kDropHandles:
      return decode(operation.drop_handles());
    case v1::Operation::KIND_NOT_SET:
      break;
  }
  return Invalid("it is empty, or of a kind that this server does not know");
}

absl::StatusOr<std::vector<Operation>> Decode(const v1::RunRequest& request) {
  std::vector<Operation> operations;
  operations.reserve(request.operations_size());
  for (const v1::Operation& wire : request.operations()) {
    ABSL_ASSIGN_OR_RETURN(Operation operation, DecodeOperation(wire, request),
                          In(_, absl::StrCat("operation ", operations.size())));
    operations.push_back(std::move(operation));
  }
  return operations;
}

uint32_t DigestOf(const v1::RunRequest& request) {
  absl::crc32c_t crc{0};
  if (request.operations().empty() || !request.operations().rbegin()->has_step()) return 0;
  for (int i = 0; i + 1 < request.operations_size(); ++i) {
    v1::Operation operation = request.operations(i);  // Tensor bytes are shared, not copied.
    const auto* kind = operation.GetDescriptor()->FindFieldByNumber(operation.kind_case());
    google::protobuf::Message* inner = operation.GetReflection()->MutableMessage(&operation, kind);
    if (const auto* id = inner->GetDescriptor()->FindFieldByName("session_id")) {
      inner->GetReflection()->ClearField(inner, id);
    }
    const absl::Cord bytes = operation.SerializeAsCord();
    for (const std::string_view chunk : bytes.Chunks()) crc = absl::ExtendCrc32c(crc, chunk);
  }
  return static_cast<uint32_t>(crc);
}

absl::StatusOr<ScalingOptions> Decode(const v1::ScalingOptions& options) {
  ScalingOptions plain{.margin = options.margin()};
  if (options.has_history_len()) plain.history_len = options.history_len();
  if (options.has_initial_scale()) plain.initial_scale = options.initial_scale();
  ABSL_ASSIGN_OR_RETURN(plain.algorithm, kAlgorithms.Decode(options.algorithm()));
  return plain;
}

absl::StatusOr<Snapshot> Decode(const v1::SessionState& state) {
  Snapshot snapshot{.format_version = state.format_version(),
                    .step = state.step(),
                    .last_commit_digest = state.last_commit_digest()};
  // Another version's fields may mean anything. Validate() refuses it by name.
  if (snapshot.format_version != Snapshot::kFormatVersion) return snapshot;
  if (state.has_checksum()) snapshot.checksum = state.checksum();
  ABSL_ASSIGN_OR_RETURN(snapshot.options, Decode(state.options()));
  for (const v1::Slot& slot : state.slots()) {
    ABSL_ASSIGN_OR_RETURN(const Format format, kFormats.Decode(slot.format()),
                          In(_, "slot " + Quote(slot.name())));
    snapshot.slots.push_back({.name = slot.name(),
                              .format = format,
                              .history = {slot.history().begin(), slot.history().end()},
                              .open_amax = slot.open_amax(),
                              .previous_amax = slot.previous_amax()});
  }
  return snapshot;
}

absl::StatusOr<LayerRecords> DecodeLayerRecords(const v1::SessionState& state,
                                                const Limits& limits) {
  LayerRecords records;
  for (const v1::LayerRecord& wire : state.layer_records()) {
    const std::string label = "the record of layer " + Quote(wire.name());
    const auto record = std::make_shared<const LayerRecord>(
        LayerRecord{wire.name(), wire.weight_version(), wire.weight_id(), wire.has_sums()});
    ABSL_RETURN_IF_ERROR(In(Validate(*record, limits), label));
    if (!records.emplace(wire.name(), record).second) return Invalid(label, " is given twice");
  }
  return records;
}

}  // namespace fp8d::rpc
