#ifndef FP8D_SERVER_ENGINE_LAYERS_RECIPE_H_
#define FP8D_SERVER_ENGINE_LAYERS_RECIPE_H_

#include "absl/status/statusor.h"
#include "server/engine/operations.h"
#include "server/engine/region.h"

namespace fp8d {

// How a product reads an Operand. The group is in the operand's own rows and depth.
struct OperandRule {
  DType dtype;
  Group group;
  bool pow2 = false;

  bool operator==(const OperandRule&) const = default;
};

struct TensorRules {
  OperandRule direct;
  OperandRule transposed;
  int64_t alignment;
};

// Y multiplies input.direct and weight.direct; dX, grad_output.direct and weight.transposed; and
// dW, grad_output.transposed and input.transposed.
struct RecipeRules {
  TensorRules input;
  TensorRules weight;
  TensorRules grad_output;
};

RecipeRules RulesOf(Recipe recipe);

// Fills in the recipe's defaults, and refuses what it cannot do.
absl::StatusOr<LayerOptions> Complete(LayerOptions options, Recipe recipe);

// The memory of a layer's GradientSums: dW, padded as its product's operands are, and then db.
class SumsLayout {
 public:
  explicit SumsLayout(const LayerInfo& layer)
      : rows_(layer.out_features),
        cols_(layer.in_features),
        alignment_(RulesOf(layer.recipe).input.alignment) {}

  size_t bytes() const { return weight_bytes() + rows_ * sizeof(float); }
  Input Weight(const Kept& memory) const {
    return {{rows_, cols_, RoundUp(cols_, alignment_)}, DType::kFp32, memory->place()};
  }
  Input Bias(const Kept& memory) const {
    return Input::Contiguous(1, rows_, DType::kFp32, memory->place() + weight_bytes());
  }

 private:
  size_t weight_bytes() const {
    return RoundUp(rows_, alignment_) * RoundUp(cols_, alignment_) * sizeof(float);
  }

  int64_t rows_;
  int64_t cols_;
  int64_t alignment_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_LAYERS_RECIPE_H_
