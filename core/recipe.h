#ifndef FP8D_CORE_RECIPE_H_
#define FP8D_CORE_RECIPE_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "absl/status/statusor.h"
#include "core/matrix.h"

namespace fp8d {

enum class Recipe : uint8_t {
  kDelayed,
  kTensorwise,
  kRowwise,
  kRowwiseWithGwHp,
  kBlockwise,
  kBf16
};

inline constexpr auto kRecipeNames = std::to_array<std::string_view>(
    {"delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "bf16"});

constexpr std::string_view Name(Recipe recipe) { return kRecipeNames[static_cast<int>(recipe)]; }

// Where one is empty, the recipe decides.
struct LayerOptions {
  std::optional<bool> delayed_input;
  std::optional<bool> delayed_weight;
  std::optional<bool> delayed_grad_output;
  std::optional<bool> fast_output;
  std::optional<bool> fast_grad_input;
  std::optional<bool> fast_grad_weight;
  std::optional<bool> guard;
};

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

  // If so, the two operands hold the same bytes.
  bool share_scale() const {
    return direct == transposed && IsFp8(direct.dtype) && direct.group.is_tensor();
  }
};

// Y multiplies input.direct and weight.direct; dX, grad_output.direct and weight.transposed; and
// dW, grad_output.transposed and input.transposed.
struct RecipeRules {
  TensorRules input;
  TensorRules weight;
  TensorRules grad_output;
};

RecipeRules RulesOf(Recipe recipe);

// Refuses a recipe whose products the device lacks.
inline absl::Status CheckRuns(Recipe recipe, const Backend& backend) {
  return backend.CheckProducts(RulesOf(recipe).input.direct.group);
}

// Fills in the recipe's defaults, and refuses what it cannot do.
absl::StatusOr<LayerOptions> Complete(LayerOptions options, Recipe recipe);

// The memory of a layer's sums of gradients, in fp32: dW, padded as its product's operands are, and
// then db.
class SumsLayout {
 public:
  SumsLayout(Recipe recipe, int64_t out_features, int64_t in_features)
      : rows_(out_features), cols_(in_features), alignment_(RulesOf(recipe).input.alignment) {}

  size_t bytes() const { return weight_bytes() + rows_ * sizeof(float); }
  Input Weight(Place sums) const {
    return {{rows_, cols_, RoundUp(cols_, alignment_)}, DType::kFp32, sums};
  }
  Input Bias(Place sums) const {
    return Input::Contiguous(1, rows_, DType::kFp32, sums + weight_bytes());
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

#endif  // FP8D_CORE_RECIPE_H_
