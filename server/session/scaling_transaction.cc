#include "server/session/scaling_transaction.h"

#include <algorithm>

#include "server/errors.h"

namespace fp8d {

ScalingTransaction::ScalingTransaction(ScalingState& state, const Limits& limits, uint64_t step,
                                       bool ends_step)
    : state_(state),
      limits_(limits),
      step_(step),
      ends_step_(ends_step),
      retry_(ends_step && state.step() > 0 && step == state.step() - 1) {}

absl::Status ScalingTransaction::StaleStep(std::string_view detail) const {
  return absl::AbortedError(absl::StrCat("the call is for step ", step_,
                                         ", but the session is at step ", state_.step(), detail));
}

absl::Status ScalingTransaction::CheckStep() const {
  return step_ == state_.step() || retry_ ? absl::OkStatus() : StaleStep("");
}

std::optional<Format> ScalingTransaction::FormatOf(std::string_view slot) const {
  if (const auto it = state_.slots_.find(slot); it != state_.slots_.end()) return it->second.format;
  if (const auto it = recorded_.find(slot); it != recorded_.end()) return it->second.format;
  return std::nullopt;
}

absl::StatusOr<std::optional<float>> ScalingTransaction::Use(std::string_view slot, Format format,
                                                             bool record) {
  ABSL_RETURN_IF_ERROR(CheckStep());
  if (absl::Status status = ValidateName(slot, limits_); !status.ok()) {
    return In(status, "slot " + Quote(slot));
  }
  const std::optional<Format> known = FormatOf(slot);
  if (known && *known != format) {
    return Invalid("slot ", Quote(slot), " has the format ", Name(*known), ", not ", Name(format),
                   "; use another slot");
  }
  if (record) {
    if (!known) {
      ABSL_RETURN_IF_ERROR(CheckLimit("slots in the session", state_.slot_count() + ++new_slots_,
                                      limits_.max_slots, "max_slots"));
    }
    recorded_.try_emplace(slot, Entry{format});
  }
  const auto found = state_.slots_.find(slot);
  return state_.ScaleFor(found == state_.slots_.end() ? 0 : found->second.AmaxIn(step_), format);
}

void ScalingTransaction::Record(std::string_view slot, float amax) {
  Entry& entry = recorded_.at(slot);
  entry.amax = std::max(entry.amax, amax);
}

absl::Status ScalingTransaction::Commit() {
  Digest digest;
  if (ends_step_) {
    ABSL_RETURN_IF_ERROR(CheckStep());
    for (const auto& [slot, entry] : recorded_) digest.Add(slot, entry.format, entry.amax);
  }
  if (retry_) {
    return digest.value() == state_.last_commit_digest_
               ? absl::OkStatus()
               : StaleStep(", and this is not a retry of the call that committed the last step");
  }
  for (const auto& [slot, entry] : recorded_) state_.Merge(slot, entry.format, entry.amax);
  if (ends_step_) state_.Commit(digest.value());
  return absl::OkStatus();
}

}  // namespace fp8d
