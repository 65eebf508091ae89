#ifndef FP8D_CORE_SCALING_STATE_H_
#define FP8D_CORE_SCALING_STATE_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/container/node_hash_map.h"
#include "core/snapshot.h"
#include "kernels/guard.h"

namespace fp8d {

// What one call does to a ScalingState.
struct ScalingChange {
  struct Amax {
    std::string slot;
    Format format = Format::kE4M3;
    float amax = 0;
  };

  // The open step.
  uint64_t step = 0;
  // Those that make a slot or raise its open amax.
  std::vector<Amax> amaxes;
  // Whether it then commits the step, and as which call.
  bool commits = false;
  uint64_t digest = 0;

  bool empty() const { return amaxes.empty() && !commits; }
};

// A run's slots and its step: the delayed-scaling rules of docs/sessions.md. Not thread-safe.
class ScalingState {
 private:
  struct Slot;

 public:
  // Saves looking a slot up by name, and lasts as long as the state. Null is a slot that is not
  // there.
  using Handle = Slot*;

  // `snapshot` has passed Validate().
  explicit ScalingState(const Snapshot& snapshot);
  ScalingState(const ScalingState&) = delete;
  ScalingState& operator=(const ScalingState&) = delete;

  const ScalingOptions& options() const { return options_; }
  uint64_t step() const { return step_; }
  size_t slot_count() const { return slots_.size(); }
  uint64_t last_commit_digest() const { return last_commit_digest_; }

  // Empty for a slot that is not there.
  std::optional<Format> FormatOf(std::string_view slot) const;
  std::optional<float> OpenAmax(std::string_view slot) const;
  // For a cast in `step`, which is the open step or the one before it.
  DelayedScale ScaleOf(std::string_view slot, Format format, uint64_t step) const;

  std::optional<SlotSnapshot> FindSlot(std::string_view name) const;
  Snapshot Export() const;

  void Apply(const ScalingChange& change);

  Handle HandleOf(std::string_view slot);
  // For a cast in the open step.
  DelayedScale ScaleOf(Handle slot, Format format) const;
  // These raise a slot's open amax. The second makes the slot if it is not there.
  void Merge(Handle slot, float amax);
  Handle Merge(std::string_view name, Format format, float amax);

 private:
  struct Slot {
    Format format;
    std::vector<float> history;  // Oldest first.
    float open_amax = 0;
    // The entry of `history` that sets the scale from step `since` on, and the one that set it
    // before; 0 for none.
    float amax = 0;
    float previous_amax = 0;
    uint64_t since = 0;

    float AmaxIn(uint64_t step) const { return step >= since ? amax : previous_amax; }
  };

  DelayedScale ScaleFor(float amax, Format format) const;
  float Choose(const std::vector<float>& history) const;
  SlotSnapshot Describe(std::string_view name, const Slot& slot) const;

  // Takes time in proportion to the slots that saw an amax.
  void Commit(uint64_t digest);

  const ScalingOptions options_;
  uint64_t step_;
  uint64_t last_commit_digest_;
  absl::node_hash_map<std::string, Slot> slots_;
  std::vector<Slot*> open_;  // Those whose open_amax is above 0.
};

}  // namespace fp8d

#endif  // FP8D_CORE_SCALING_STATE_H_
