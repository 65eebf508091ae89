#include "client/cpp/recovery/recovery_state.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/transport/round_trip.h"

namespace fp8d::client::internal {

absl::Status Lost(std::string_view what, std::string_view way_out) {
  return absl::DataLossError(absl::StrCat(
      "a restart of the server, a move or the end of the lease lost ", what, "; ", way_out));
}

absl::Status StepLost(std::string_view what) {
  return WithReason("STEP_LOST", Lost(what, "call RestartStep(), and repeat the step"));
}

std::string LayerLabel(std::string_view name) {
  return absl::StrCat("layer \"", absl::Utf8SafeCEscape(name), "\"");
}

void RecoveryState::AddAmax(uint64_t step, std::string_view slot, std::optional<Format> format,
                            float amax) {
  if (!std::isfinite(amax)) return;
  absl::MutexLock lock(mutex_);
  Amax& known = amaxes_[slot];
  if (step < known.step) return;
  known.value = step == known.step ? std::max(known.value, amax) : amax;
  known.step = step;
  if (format) known.format = format;
}

std::vector<Observation> RecoveryState::AmaxesOf(uint64_t step) const {
  std::vector<Observation> observations;
  absl::MutexLock lock(mutex_);
  for (const auto& [slot, amax] : amaxes_) {
    if (amax.step == step) observations.push_back({slot, amax.value, amax.format});
  }
  return observations;
}

void RecoveryState::AddLayer(LayerRecord layer) {
  absl::MutexLock lock(mutex_);
  LayerRecord& known = layers_[layer.info.name];
  // Making a layer again does not bring its sums back.
  layer.sums_epoch = std::move(known.sums_epoch);
  known = std::move(layer);
}

void RecoveryState::RemoveLayer(std::string_view name) {
  absl::MutexLock lock(mutex_);
  layers_.erase(name);
}

void RecoveryState::EditLayer(std::string_view name, absl::FunctionRef<void(LayerRecord&)> edit) {
  absl::MutexLock lock(mutex_);
  if (const auto found = layers_.find(name); found != layers_.end()) edit(found->second);
}

bool RecoveryState::HasLayer(std::string_view name) const {
  absl::MutexLock lock(mutex_);
  return layers_.contains(name);
}

std::optional<LayerRecord> RecoveryState::MissingLayer(std::string_view name,
                                                       std::string_view epoch) const {
  absl::MutexLock lock(mutex_);
  const auto found = layers_.find(name);
  if (found == layers_.end() || found->second.epoch == epoch) return std::nullopt;
  return found->second;
}

std::vector<std::string> RecoveryState::RestorableLayers(std::string_view epoch) const {
  std::vector<std::string> names;
  absl::MutexLock lock(mutex_);
  for (const auto& [name, layer] : layers_) {
    if (layer.epoch != epoch && layer.weight != nullptr) names.push_back(name);
  }
  return names;
}

absl::Status RecoveryState::CheckSums(std::string_view layer, std::string_view epoch) const {
  absl::MutexLock lock(mutex_);
  const auto found = layers_.find(layer);
  if (found == layers_.end()) return absl::OkStatus();
  const std::string& place = found->second.sums_epoch;
  if (place.empty() || place == epoch) return absl::OkStatus();
  return StepLost(absl::StrCat("the accumulated gradients of ", LayerLabel(layer)));
}

void RecoveryState::SetSums(std::string_view layer, std::string_view epoch) {
  EditLayer(layer, [&](LayerRecord& record) { record.sums_epoch = epoch; });
}

void RecoveryState::LoseSums(std::string_view layer) {
  EditLayer(layer, [](LayerRecord& record) {
    // Sums of the present epoch stay this holder's to discard.
    if (record.sums_epoch.empty()) record.sums_epoch = "lost";
  });
}

std::vector<LayerRecord> RecoveryState::LayersWithSums() const {
  std::vector<LayerRecord> layers;
  absl::MutexLock lock(mutex_);
  for (const auto& [name, layer] : layers_) {
    if (!layer.sums_epoch.empty()) layers.push_back(layer);
  }
  return layers;
}

void RecoveryState::AddHandle(std::string_view name) {
  absl::MutexLock lock(mutex_);
  handles_.emplace(name);
}

void RecoveryState::RemoveHandles(absl::Span<const std::string> names) {
  absl::MutexLock lock(mutex_);
  for (const std::string& name : names) handles_.erase(name);
}

std::vector<std::string> RecoveryState::Handles() const {
  absl::MutexLock lock(mutex_);
  return {handles_.begin(), handles_.end()};
}

}  // namespace fp8d::client::internal
