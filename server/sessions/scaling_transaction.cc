#include "server/sessions/scaling_transaction.h"

#include <algorithm>

#include "absl/container/btree_map.h"
#include "core/last_step.h"
#include "server/base/errors.h"
#include "server/messages/validate.h"
#include "server/sessions/scaling_budget.h"

namespace fp8d {

ScalingTransaction::ScalingTransaction(const ScalingState& state, const Limits& limits,
                                       uint64_t step, std::optional<uint32_t> commit_request)
    : state_(state),
      limits_(limits),
      step_(step),
      commit_request_(commit_request),
      retry_(state.step() > 0 && step == state.step() - 1 &&
             commit_request == state.last_commit_digest() >> 32) {}

absl::Status ScalingTransaction::StaleStep(std::string_view detail) const {
  return absl::AbortedError(absl::StrCat("the call is for step ", step_,
                                         ", but the session is at step ", state_.step(), detail));
}

absl::Status ScalingTransaction::CheckStep() const {
  if (step_ != state_.step() && !retry_) return StaleStep("");
  if (step_ < kLastStep || !commit_request_) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "step 2^62 is the last, and cannot be committed; import the state with a lower step");
}

std::optional<Format> ScalingTransaction::FormatOf(std::string_view slot) const {
  if (const std::optional<Format> format = state_.FormatOf(slot)) return format;
  if (const auto it = recorded_.find(slot); it != recorded_.end()) return it->second.format;
  return std::nullopt;
}

absl::StatusOr<DelayedScale> ScalingTransaction::Use(std::string_view slot, Format format,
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
      new_slot_bytes_ += SlotBytes(slot, state_.options());
    }
    recorded_.try_emplace(slot, Entry{format});
  }
  return state_.ScaleOf(slot, format, step_);
}

Format ScalingTransaction::Record(std::string_view slot, float amax) {
  Entry& entry = recorded_.at(slot);
  entry.amax = std::max(entry.amax, amax);
  return entry.format;
}

absl::StatusOr<ScalingChange> ScalingTransaction::Finish() const {
  uint64_t digest = 0;
  if (commit_request_) {
    ABSL_RETURN_IF_ERROR(CheckStep());
    Digest amaxes;
    for (const auto& [slot, entry] :
         absl::btree_map<std::string_view, Entry>(recorded_.begin(), recorded_.end()))
      amaxes.Add(slot, entry.format, entry.amax);
    digest = uint64_t{*commit_request_} << 32 | amaxes.value();
  }
  if (retry_) {
    if (digest == state_.last_commit_digest()) return ScalingChange{};
    return StaleStep(", and this is not a retry of the call that committed the last step");
  }
  ScalingChange change{
      .step = state_.step(), .commits = commit_request_.has_value(), .digest = digest};
  for (const auto& [slot, entry] : recorded_) {
    if (const std::optional<float> open = state_.OpenAmax(slot); !open || entry.amax > *open) {
      change.amaxes.push_back({slot, entry.format, entry.amax});
    }
  }
  return change;
}

}  // namespace fp8d
