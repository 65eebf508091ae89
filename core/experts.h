// A block of experts, each a gated MLP with no bias. For a token x that has chosen the experts e,
// with the router's weights w:
//
//   y = the sum of down_e(w * f(gate_e(x)) * up_e(x))
//
// Applying w before `down` lets backward find its gradient without any expert's output. Each expert
// is two layers, with scales of their own. What passes between them is bf16.

#ifndef FP8D_CORE_EXPERTS_H_
#define FP8D_CORE_EXPERTS_H_

#include <cstdint>
#include <optional>

#include "core/grouped_steps.h"

namespace fp8d {

// One of the two layers, for all experts.
struct StackedLayer {
  // [experts * N, K], contiguous. It must last until the backward pass.
  Input weight;
  // For a weight that is E4M3 already: one for each expert, or under the recipe blockwise
  // [experts, N / 128, K / 128], rounded up.
  Place weight_scale_inv;
  ExpertScaling input_scaling;
  ExpertScaling weight_scaling;
};

struct Experts {
  Recipe recipe = Recipe::kDelayed;
  // As Complete() gives them.
  LayerOptions options;
  Activation activation = Activation::kSilu;
  int64_t count = 0;
  // An expert's rows hold its gate and then its `up`.
  StackedLayer gate_up;
  StackedLayer down;

  int64_t width() const { return gate_up.weight.cols; }
  int64_t hidden() const { return down.weight.cols; }
};

// Refuses, with the cause, experts that this device cannot run: INVALID_ARGUMENT for the recipe or
// the sizes, and FAILED_PRECONDITION for the device.
absl::Status CheckExperts(Recipe recipe, int64_t count, const Backend& backend);
absl::Status CheckExperts(Recipe recipe, int64_t count, int64_t width, int64_t hidden,
                          const Backend& backend);

// The gradients that a forward pass prepares for. That of the router's weights needs nothing.
struct PreparedExperts {
  bool gate_up = false;
  bool down = false;
};

// All of its tensors are contiguous, and on a GPU x, y and the stacks are aligned to 16 bytes.
struct ExpertsForward {
  // [tokens, width].
  Input x;
  // Each token's experts, as int64, and their weights: both [tokens, top_k]. See kNoRow.
  Place choices;
  Input weights;
  Output y;
  // Empty if there will be no backward pass. What is saved is then of no use.
  std::optional<PreparedExperts> prepared;
};

struct SavedExperts {
  struct Layer {
    // If dW is wanted.
    GroupedOperand input_transposed;
    // The `used` tables of the input's cast and then of the weight's.
    Held scales;
  };

  Experts experts;
  RoutingPlan routing;
  // The first layer's output.
  Held gate_and_up;
  Layer gate_up;
  Layer down;
};

// It checks that the shapes fit together. With no tokens, nothing is cast or recorded.
absl::StatusOr<SavedExperts> PlanExpertsForward(const Experts& experts, const ExpertsForward& pass,
                                                Program& program);

// Each gradient is optional, and is written in any wide type.
struct ExpertsBackward {
  struct Layer {
    ExpertScaling grad_output_scaling;
    Output grad_weight;
  };

  // As y.
  Input grad_output;
  Output grad_input;
  Output grad_weights;
  Layer gate_up;
  Layer down;
};

absl::Status PlanExpertsBackward(const SavedExperts& saved, const ExpertsBackward& pass,
                                 Program& program);

}  // namespace fp8d

#endif  // FP8D_CORE_EXPERTS_H_
