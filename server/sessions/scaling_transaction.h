#ifndef FP8D_SERVER_SESSIONS_SCALING_TRANSACTION_H_
#define FP8D_SERVER_SESSIONS_SCALING_TRANSACTION_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "core/scaling_state.h"
#include "server/base/limits.h"

namespace fp8d {

// One call's use of a ScalingState. It leaves the state as it is, and nothing else may change the
// state while it lives.
class ScalingTransaction {
 public:
  // `step` is the number that the call carries. A call that ends with a Step also has a digest of
  // its request. If both are those of the call that committed the last step, it is run as a retry:
  // it sees that step's scales and commits nothing.
  ScalingTransaction(const ScalingState& state, const Limits& limits, uint64_t step,
                     std::optional<uint32_t> commit_request);

  // ABORTED unless the call carries the open step's number or may be a retry.
  absl::Status CheckStep() const;

  // The slot's scale, which is 0 if the cast must be dynamic. With `record`, the call may then
  // Record() into the slot.
  absl::StatusOr<DelayedScale> Use(std::string_view slot, Format format, bool record);

  // The slot's format, or nothing if it is new.
  std::optional<Format> FormatOf(std::string_view slot) const;

  // Returns the slot's format.
  Format Record(std::string_view slot, float amax);

  // What to apply once the call has succeeded. Fails only for a retry that recorded other amaxes
  // than its original: its buffers have changed.
  absl::StatusOr<ScalingChange> Finish() const;

  const ScalingOptions& options() const { return state_.options(); }
  // What the slots that the call makes count against --max_scaling_bytes.
  uint64_t new_slot_bytes() const { return new_slot_bytes_; }
  bool is_retry() const { return retry_; }
  uint64_t step() const { return step_; }

 private:
  struct Entry {
    Format format;
    float amax = 0;
  };

  absl::Status StaleStep(std::string_view detail) const;

  const ScalingState& state_;
  const Limits& limits_;
  const uint64_t step_;
  const std::optional<uint32_t> commit_request_;
  const bool retry_;
  absl::flat_hash_map<std::string, Entry> recorded_;
  size_t new_slots_ = 0;
  uint64_t new_slot_bytes_ = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_SCALING_TRANSACTION_H_
