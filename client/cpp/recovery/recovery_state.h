#ifndef FP8D_CLIENT_CPP_RECOVERY_RECOVERY_STATE_H_
#define FP8D_CLIENT_CPP_RECOVERY_RECOVERY_STATE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/container/flat_hash_map.h"
#include "absl/container/flat_hash_set.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/types/span.h"
#include "fp8d/session.h"

namespace fp8d::client::internal {

// DATA_LOSS for `what`, as in `the weights of layer "fc"`.
absl::Status Lost(std::string_view what, std::string_view way_out);
// The same for what RestartStep() mends.
absl::Status StepLost(std::string_view what);

// As in `layer "fc"`.
std::string LayerLabel(std::string_view name);

struct LayerRecord {
  LayerInfo info;
  // Null where no copy is kept.
  std::shared_ptr<const Tensor> weight;
  std::shared_ptr<const Tensor> bias;
  // The server's name for the weights that this holder last set or saw, and so for the copies.
  uint64_t weight_id = 0;
  // Whether it set them, so that no other holder has a copy.
  bool written = false;
  // The epoch in which the layer was last seen.
  std::string epoch;
  // That of the sums which this holder added to; empty if there are none.
  std::string sums_epoch;
};

// What one holder of a session has left on the server, and a restart or a move may lose.
// Thread-safe.
class RecoveryState {
 public:
  // Only the latest step's are kept.
  void AddAmax(uint64_t step, std::string_view slot, std::optional<Format> format, float amax);
  std::vector<Observation> AmaxesOf(uint64_t step) const;

  // Replaces any of that name.
  void AddLayer(LayerRecord layer);
  void RemoveLayer(std::string_view name);
  // Does nothing to a layer that is not known. `edit` runs under the lock.
  void EditLayer(std::string_view name, absl::FunctionRef<void(LayerRecord&)> edit);
  bool HasLayer(std::string_view name) const;
  // Absent unless the layer is known, and was last seen in another epoch.
  std::optional<LayerRecord> MissingLayer(std::string_view name, std::string_view epoch) const;
  // The names of those that have a copy of their weight.
  std::vector<std::string> RestorableLayers(std::string_view epoch) const;

  // An error if the layer had sums in another epoch.
  absl::Status CheckSums(std::string_view layer, std::string_view epoch) const;
  void SetSums(std::string_view layer, std::string_view epoch);
  // The server has reported them lost, whoever added to them.
  void LoseSums(std::string_view layer);
  // The layers that have sums, wherever.
  std::vector<LayerRecord> LayersWithSums() const;

  void AddHandle(std::string_view name);
  void RemoveHandles(absl::Span<const std::string> names);
  std::vector<std::string> Handles() const;

 private:
  struct Amax {
    // Entries of earlier steps stay, so that a warm step allocates nothing.
    uint64_t step = 0;
    std::optional<Format> format;
    float value = 0;
  };

  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Amax> amaxes_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, LayerRecord> layers_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<std::string> handles_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_RECOVERY_RECOVERY_STATE_H_
