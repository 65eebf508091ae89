// The calls that make, change and delete a session's layers, and keep its RecoveryState in step
// with them.

#ifndef FP8D_CLIENT_CPP_CALLS_LAYERS_H_
#define FP8D_CLIENT_CPP_CALLS_LAYERS_H_

#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cpp/recovery/recovery_state.h"
#include "client/cpp/transport/server_binding.h"
#include "fp8d/linear.h"

namespace fp8d::client::internal {

// `experts` is 0 unless the layer is a stack.
inline Shape WeightShape(int64_t experts, int64_t out_features, int64_t in_features) {
  return experts > 0 ? Shape{experts, out_features, in_features} : Shape{out_features, in_features};
}

// For one operation, inside the session's gate.
class Layers {
 public:
  // For the holder that has a lost layer's weights to make it again. Only tests change it.
  static inline absl::Duration other_holder_wait = absl::Seconds(10);

  Layers(RecoveryState& recovery_state, ServerBinding& binding)
      : recovery_state_(recovery_state), binding_(binding), channel_(*binding.channel()) {}

  // Makes the layer again if this server lacks it. Comes before each use.
  absl::Status Restore(std::string_view name) { return Restore(name, other_holder_wait); }
  // The part of that which needs no other holder. It drops a copy that is of no use.
  static absl::Status RestoreFromCopy(RecoveryState& recovery_state, ServerBinding& binding,
                                      std::string_view name);

  absl::StatusOr<LayerInfo> Create(std::string_view name, const Operand& weight,
                                   const LinearOptions& options);
  absl::StatusOr<LayerInfo> Get(std::string_view name);
  // Returns the new weight version.
  absl::StatusOr<uint64_t> SetWeights(std::string_view name, const Weights& weights);
  absl::StatusOr<AccumulatedGradients> Fetch(const Linear& layer, const FetchOptions& options);
  absl::Status Delete(std::string_view name);

  // As Session::RestartStep.
  absl::Status DiscardPasses();

 private:
  absl::Status Restore(std::string_view name, absl::Duration wait);
  // `weight_id` restores a lost layer, as in LayerRestore.
  absl::StatusOr<v1::Layer> SendCreate(const LayerInfo& info, const Weights& weights,
                                       std::optional<uint64_t> weight_id);
  // DATA_LOSS for a layer that is lost. It waits if another holder may restore it. `known` may
  // be null.
  absl::StatusOr<v1::Layer> Find(std::string_view name, const LayerRecord* known,
                                 absl::Duration wait);
  absl::Status NotePresent(std::string_view name);
  // Notes that this server has the layer, with `changed` in place of its earlier weights.
  absl::Status NoteWeights(std::string_view name, const Weights& changed, const v1::Layer& layer);

  RecoveryState& recovery_state_;
  ServerBinding& binding_;
  RetryingChannel& channel_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CALLS_LAYERS_H_
