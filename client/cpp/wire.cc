#include "client/cpp/wire.h"

#include <optional>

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
static_assert(static_cast<int>(Recipe::kTensorwise) == v1::RECIPE_TENSORWISE);
static_assert(static_cast<int>(AmaxAlgorithm::kMostRecent) == v1::AMAX_ALGORITHM_MOST_RECENT);

v1::ScalingOptions ToProto(const ScalingOptions& options) {
  v1::ScalingOptions proto;
  proto.set_history_len(options.history_len);
  proto.set_margin(options.margin);
  proto.set_algorithm(static_cast<v1::AmaxAlgorithm>(options.algorithm));
  if (options.initial_scale) proto.set_initial_scale(*options.initial_scale);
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
                             .max_queued_bytes = limits.max_queued_bytes(),
                             .max_lease = absl::Seconds(limits.max_lease_seconds())},
                  .session_count = proto.session_count()};
  for (const v1::Device& device : proto.devices()) {
    info.devices.push_back({.name = device.name(),
                            .description = device.description(),
                            .memory_limit_bytes = device.memory_limit_bytes(),
                            .memory_used_bytes = device.memory_used_bytes()});
  }
  return info;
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
          .memory_bytes = proto.memory_bytes()};
}

LayerInfo FromProto(const v1::Layer& proto) {
  return {.name = proto.name(),
          .recipe = static_cast<Recipe>(proto.recipe()),
          .in_features = proto.in_features(),
          .out_features = proto.out_features(),
          .has_bias = proto.has_bias(),
          .weight_version = proto.weight_version()};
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
  return details;
}

}  // namespace fp8d::client::internal
