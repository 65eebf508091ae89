// What a session keeps of its layers between calls.

#ifndef FP8D_SERVER_SESSIONS_LAYER_H_
#define FP8D_SERVER_SESSIONS_LAYER_H_

#include <array>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/block.h"
#include "core/experts.h"
#include "core/linear.h"
#include "core/producer.h"
#include "server/base/errors.h"
#include "server/memory/region.h"
#include "server/messages/operations.h"

namespace fp8d {

// The low-precision copies of one version of a weight.
struct CastWeight {
  // Whether a cast under what the slot says `now` would give these copies again.
  bool Matches(const DelayedScale& now) const {
    // A history that holds the weight's own amax gives the scale of its dynamic cast.
    if (given.scale == 0 && now.scale != 0) return now.amax == amax;
    return now.scale == given.scale && now.amax == given.amax;
  }

  Operands operands;
  // False if an evaluation made them.
  bool recorded = false;
  // What the weight's slot said then. The guard may have used another scale.
  DelayedScale given;
  // Under delayed scaling, once the call that made the copies has run.
  float amax = 0;
};

// Whether a restored layer had sums when it was lost, and what ends the report of that. A client
// that restores without saying so does not discard them either.
enum class SumsLoss : uint8_t { kNone, kUntilDiscarded, kUntilAdded };

// dW and db in fp32, as SumsLayout places them.
struct GradientSums {
  absl::Status Check() const {
    if (loss != SumsLoss::kNone) {
      return WithReason("STEP_LOST",
                        absl::DataLossError("its accumulated gradients were lost in a restart, a "
                                            "move or the end of the lease, so "
                                            "restart the step"));
    }
    if (spoiled_by.empty()) return absl::OkStatus();
    return WithReason(
        "STEP_LOST",
        absl::DataLossError(absl::StrCat(
            "a call failed after it had added to the accumulated gradients, so restart the step; ",
            "its error was: ", spoiled_by)));
  }

  Kept memory;
  // With 0, the memory holds the sums that were fetched last, of `fetched_count` terms.
  uint64_t count = 0;
  uint64_t fetched_count = 0;
  // The error of a call that has written to the memory, but is not in the count.
  std::string spoiled_by;
  SumsLoss loss = SumsLoss::kNone;
};

// Never changed once made: a call that changes a layer replaces it.
struct Layer {
  SumsLayout sums_layout() const { return {info.recipe, info.out_features, info.in_features}; }
  bool has_delayed_weight() const { return *info.options.delayed_weight && given_scale == 0; }

  LayerInfo info;
  Input weight;
  Input bias;
  std::shared_ptr<CastWeight> cast;
  GradientSums sums;
  // If not 0, the weight came as FP8 under this scale, which casts it back to the same bytes.
  float given_scale = 0;
};

// The layer that a Forward used. Its handle is stale once the layer has another weight.
struct UsedLayer {
  std::string name;
  std::weak_ptr<Region> weight;
};

// What a Forward keeps for its Backward: of its producer, its layer or both, or else of its block
// or its experts.
struct Handle {
  struct ProducerPart {
    SavedProducer saved;
    Shape input_shape;
  };

  struct LayerPart {
    UsedLayer used;
    SavedLinear saved;
  };

  struct Block {
    SavedBlock saved;
    // In the order of the parts.
    std::vector<UsedLayer> layers;
    // One for each part, for errors.
    std::vector<std::string> labels;
    Shape output_shape;
  };

  struct Routed {
    SavedExperts saved;
    // gate_up and down.
    std::array<UsedLayer, 2> layers;
    DType router_dtype;
    Shape router_shape;
  };

  // Of X, which is the producer's output and the layer's input; or of the block's or experts'
  // input.
  Shape shape;
  DType input_dtype;
  std::optional<ProducerPart> producer;
  std::optional<LayerPart> layer;
  std::optional<Block> block;
  std::optional<Routed> experts;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_LAYER_H_
