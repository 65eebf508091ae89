#include "client/cpp/tensors/wire.h"

#include <optional>

#include "absl/strings/str_cat.h"

namespace fp8d::client::internal {
namespace {

template <typename T>
std::optional<T> OptionalIf(bool present, T value) {
  return present ? std::optional(value) : std::nullopt;
}

}  // namespace

static_assert(static_cast<int>(DType::kE8M0) == v1::DATA_TYPE_E8M0);
static_assert(static_cast<int>(Format::kE5M2) == v1::FORMAT_E5M2);
static_assert(static_cast<int>(Granularity::kMx) == v1::GRANULARITY_MX);
static_assert(static_cast<int>(Layout::kBoth) == v1::LAYOUT_BOTH);
static_assert(static_cast<int>(NormKind::kRms) == v1::NORM_KIND_RMS);
static_assert(static_cast<int>(Recipe::kBf16) == v1::RECIPE_BF16);
static_assert(static_cast<int>(Scaling::kDynamic) == v1::SCALING_DYNAMIC);
static_assert(static_cast<int>(WeightGradient::kSkip) == v1::WEIGHT_GRADIENT_SKIP);
static_assert(static_cast<int>(AmaxAlgorithm::kMostRecent) == v1::AMAX_ALGORITHM_MOST_RECENT);

v1::ScalingOptions ToProto(const ScalingOptions& options) {
  v1::ScalingOptions proto;
  proto.set_history_len(options.history_len);
  proto.set_margin(options.margin);
  proto.set_algorithm(static_cast<v1::AmaxAlgorithm>(options.algorithm));
  if (options.initial_scale) proto.set_initial_scale(*options.initial_scale);
  return proto;
}

v1::LayerOptions ToProto(const LayerOptions& options) {
  v1::LayerOptions proto;
  if (options.input_scaling) proto.set_input_scaling(ToProto(*options.input_scaling));
  if (options.weight_scaling) proto.set_weight_scaling(ToProto(*options.weight_scaling));
  if (options.grad_output_scaling) {
    proto.set_grad_output_scaling(ToProto(*options.grad_output_scaling));
  }
  if (options.fast_output) proto.set_fast_output(*options.fast_output);
  if (options.fast_grad_input) proto.set_fast_grad_input(*options.fast_grad_input);
  if (options.fast_grad_weight) proto.set_fast_grad_weight(*options.fast_grad_weight);
  if (options.guard) proto.set_guard(*options.guard);
  return proto;
}

ServerInfo FromProto(const v1::GetServerInfoResponse& proto) {
  const v1::Limits& limits = proto.limits();
  ServerInfo info{.version = proto.version(),
                  .limits = {.max_message_bytes = limits.max_message_bytes(),
                             .max_call_tensors = limits.max_call_tensors(),
                             .max_call_operations = limits.max_call_operations(),
                             .max_rank = limits.max_rank(),
                             .max_name_bytes = limits.max_name_bytes(),
                             .max_history_len = limits.max_history_len(),
                             .max_slots = limits.max_slots(),
                             .max_sessions = limits.max_sessions(),
                             .max_session_bytes = limits.max_session_bytes(),
                             .max_session_objects = limits.max_session_objects(),
                             .max_queued_bytes = limits.max_queued_bytes(),
                             .max_unread_bytes = limits.max_unread_bytes(),
                             .max_shared_buffers = limits.max_shared_buffers(),
                             .max_lease = absl::Seconds(limits.max_lease_seconds())},
                  .session_count = proto.session_count(),
                  .instance_id = proto.instance_id(),
                  .draining = proto.draining(),
                  .stores_sessions = proto.stores_sessions()};
  for (const v1::Device& device : proto.devices()) {
    info.devices.push_back({.name = device.name(),
                            .description = device.description(),
                            .memory_limit_bytes = device.memory_limit_bytes(),
                            .memory_used_bytes = device.memory_used_bytes(),
                            .uuid = device.uuid()});
  }
  return info;
}

OperandHealth FromProto(const v1::OperandHealth& proto) {
  const v1::CastQuality& quality = proto.quality();
  return {proto.slot(), proto.recasts(), proto.nonfinite(),
          OptionalIf(proto.has_quality(),
                     CastQuality{quality.sqnr_db(), quality.flushed_share(), quality.amax()})};
}

SessionInfo FromProto(const v1::Session& proto) {
  const v1::ScalingOptions& scaling = proto.options();
  return {.id = proto.id(),
          .label = proto.label(),
          .scaling = {.history_len = scaling.history_len(),
                      .margin = scaling.margin(),
                      .algorithm = static_cast<AmaxAlgorithm>(scaling.algorithm()),
                      .initial_scale =
                          OptionalIf(scaling.has_initial_scale(), scaling.initial_scale())},
          .step = proto.step(),
          .lease = absl::Seconds(proto.lease_seconds()),
          .expires_in = absl::Seconds(proto.expires_in_seconds()),
          .device = proto.device(),
          .slot_count = proto.slot_count(),
          .layer_count = proto.layer_count(),
          .handle_count = proto.handle_count(),
          .memory_bytes = proto.memory_bytes(),
          .paused = proto.paused(),
          .moving = proto.moving(),
          .expired = proto.expired(),
          .worst = OptionalIf(proto.has_worst(), FromProto(proto.worst()))};
}

LayerInfo FromProto(const v1::Layer& proto) {
  const v1::LayerOptions& options = proto.options();
  const auto scaling = [](v1::Scaling value) {
    return OptionalIf(value != v1::SCALING_UNSPECIFIED, static_cast<Scaling>(value));
  };
  return {.name = proto.name(),
          .recipe = static_cast<Recipe>(proto.recipe()),
          .in_features = proto.in_features(),
          .out_features = proto.out_features(),
          .has_bias = proto.has_bias(),
          .weight_version = proto.weight_version(),
          .weight_dtype = static_cast<DType>(proto.weight_dtype()),
          .options = {.input_scaling = scaling(options.input_scaling()),
                      .weight_scaling = scaling(options.weight_scaling()),
                      .grad_output_scaling = scaling(options.grad_output_scaling()),
                      .fast_output = options.fast_output(),
                      .fast_grad_input = options.fast_grad_input(),
                      .fast_grad_weight = options.fast_grad_weight(),
                      .guard = options.guard()},
          .experts = proto.experts()};
}

SessionDetails FromProto(const v1::GetSessionResponse& proto) {
  SessionDetails details{.session = FromProto(proto.session())};
  for (const v1::Slot& slot : proto.slots()) {
    details.slots.push_back({.name = slot.name(),
                             .format = static_cast<Format>(slot.format()),
                             .history = {slot.history().begin(), slot.history().end()},
                             .open_amax = slot.open_amax(),
                             .scale = OptionalIf(slot.has_scale(), slot.scale())});
  }
  for (const v1::Layer& layer : proto.layers()) details.layers.push_back(FromProto(layer));
  for (const v1::OperandHealth& each : proto.health()) details.health.push_back(FromProto(each));
  return details;
}

Timing FromProto(const v1::Timing& proto) {
  Timing timing{.queue = absl::Seconds(proto.queue_seconds()),
                .copy_in = absl::Seconds(proto.copy_in_seconds()),
                .compute = absl::Seconds(proto.compute_seconds()),
                .copy_out = absl::Seconds(proto.copy_out_seconds()),
                .host = absl::Seconds(proto.host_seconds())};
  for (const v1::KernelTiming& kernel : proto.kernels()) {
    timing.kernels.push_back({.name = kernel.kernel(),
                              .start = absl::Seconds(kernel.start_seconds()),
                              .duration = absl::Seconds(kernel.seconds())});
  }
  return timing;
}

absl::Status CheckResultCount(int got, size_t expected) {
  if (static_cast<size_t>(got) == expected) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("the server sent ", got, " results where ", expected, " were due"));
}

}  // namespace fp8d::client::internal
