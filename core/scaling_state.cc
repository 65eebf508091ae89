#include "core/scaling_state.h"

#include <algorithm>
#include <utility>

#include "kernels/numerics.h"

namespace fp8d {

ScalingState::ScalingState(const Snapshot& snapshot)
    : options_(snapshot.options),
      step_(snapshot.step),
      last_commit_digest_(snapshot.last_commit_digest) {
  for (const SlotSnapshot& slot : snapshot.slots) {
    slots_[slot.name] = {.format = slot.format,
                         .history = slot.history,
                         .amax = Choose(slot.history),
                         .previous_amax = slot.previous_amax,
                         .since = step_};
    Merge(slot.name, slot.format, slot.open_amax);
  }
}

float ScalingState::Choose(const std::vector<float>& history) const {
  if (history.empty()) return 0;
  return options_.algorithm == AmaxAlgorithm::kMax ? std::ranges::max(history) : history.back();
}

DelayedScale ScalingState::ScaleFor(float amax, Format format) const {
  const ScaleRule rule{.format = format, .margin = static_cast<uint8_t>(options_.margin)};
  if (amax > 0) return {ScaleFromAmax(amax, rule), amax};
  if (!options_.initial_scale) return {};
  // The guard judges an initial scale as if the amax that gives it had been seen.
  return {*options_.initial_scale, ScaleFromAmax(1, rule) / *options_.initial_scale};
}

DelayedScale ScalingState::ScaleOf(std::string_view slot, Format format, uint64_t step) const {
  const auto found = slots_.find(slot);
  return ScaleFor(found == slots_.end() ? 0 : found->second.AmaxIn(step), format);
}

std::optional<Format> ScalingState::FormatOf(std::string_view slot) const {
  const auto found = slots_.find(slot);
  return found == slots_.end() ? std::nullopt : std::optional(found->second.format);
}

std::optional<float> ScalingState::OpenAmax(std::string_view slot) const {
  const auto found = slots_.find(slot);
  return found == slots_.end() ? std::nullopt : std::optional(found->second.open_amax);
}

SlotSnapshot ScalingState::Describe(std::string_view name, const Slot& slot) const {
  const float scale = ScaleFor(slot.amax, slot.format).scale;
  return {.name = std::string(name),
          .format = slot.format,
          .history = slot.history,
          .open_amax = slot.open_amax,
          .previous_amax = step_ > 0 ? slot.AmaxIn(step_ - 1) : 0,
          .scale = scale != 0 ? std::optional(scale) : std::nullopt};
}

std::optional<SlotSnapshot> ScalingState::FindSlot(std::string_view name) const {
  const auto found = slots_.find(name);
  if (found == slots_.end()) return std::nullopt;
  return Describe(name, found->second);
}

Snapshot ScalingState::Export() const {
  Snapshot snapshot{.options = options_, .step = step_, .last_commit_digest = last_commit_digest_};
  snapshot.slots.reserve(slots_.size());
  for (const auto& [name, slot] : slots_) snapshot.slots.push_back(Describe(name, slot));
  std::ranges::sort(snapshot.slots, {}, &SlotSnapshot::name);
  snapshot.checksum = Checksum(snapshot);
  return snapshot;
}

void ScalingState::Apply(const ScalingChange& change) {
  for (const auto& [slot, format, amax] : change.amaxes) Merge(slot, format, amax);
  if (change.commits) Commit(change.digest);
}

ScalingState::Handle ScalingState::HandleOf(std::string_view slot) {
  const auto found = slots_.find(slot);
  return found == slots_.end() ? nullptr : &found->second;
}

DelayedScale ScalingState::ScaleOf(Handle slot, Format format) const {
  return ScaleFor(slot == nullptr ? 0 : slot->amax, format);
}

void ScalingState::Merge(Handle slot, float amax) {
  if (amax <= slot->open_amax) return;
  if (slot->open_amax == 0) open_.push_back(slot);
  slot->open_amax = amax;
}

ScalingState::Handle ScalingState::Merge(std::string_view name, Format format, float amax) {
  Handle slot = &slots_.try_emplace(name, Slot{.format = format}).first->second;
  Merge(slot, amax);
  return slot;
}

void ScalingState::Commit(uint64_t digest) {
  ++step_;
  last_commit_digest_ = digest;
  for (Slot* slot : open_) {
    const float newest = std::exchange(slot->open_amax, 0);
    bool lost_max = false;
    if (std::ssize(slot->history) == options_.history_len) {
      lost_max = slot->history.front() == slot->amax;
      slot->history.erase(slot->history.begin());
    }
    if (slot->history.size() == slot->history.capacity()) {  // Never more than a full history.
      slot->history.reserve(std::min<size_t>(2 * slot->history.size() + 1, options_.history_len));
    }
    slot->history.push_back(newest);
    slot->previous_amax = slot->amax;
    slot->since = step_;
    if (newest >= slot->amax || lost_max || options_.algorithm != AmaxAlgorithm::kMax) {
      slot->amax = newest >= slot->amax ? newest : Choose(slot->history);
    }
  }
  open_.clear();
}

}  // namespace fp8d
