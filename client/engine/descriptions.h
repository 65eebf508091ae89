// Reads the work that Python describes (fp8d_engine/_parts.py), and plans it.

#ifndef FP8D_CLIENT_ENGINE_DESCRIPTIONS_H_
#define FP8D_CLIENT_ENGINE_DESCRIPTIONS_H_

#include <optional>
#include <string_view>
#include <vector>

#include "client/engine/binding.h"
#include "client/engine/plan.h"
#include "core/recipe.h"

namespace fp8d::engine {

using Index = std::optional<size_t>;

Recipe ParseRecipe(std::string_view name);
Activation ParseActivation(std::string_view name);
Recipe RecipeOf(nb::handle options);
LayerOptions ReadOptions(nb::handle options);

// A description's tensors, which are its plan's first buffers. Its other fields give their indices.
class Tensors {
 public:
  Tensors(nb::handle description, Plan& plan);

  size_t size() const { return all_.size(); }
  const Input& operator[](size_t index) const { return all_[index]; }

  // None where the field is None.
  Input InputAt(nb::handle object, const char* field) const;
  Output OutputAt(nb::handle object, const char* field) const {
    return InputAt(object, field).AsOutput();
  }
  std::vector<Input> InputsAt(nb::handle object, const char* field) const;

 private:
  std::vector<Input> all_;
};

// Each plans the passes of its kind of description, and returns the number of forward phases.
size_t PlanBlock(nb::handle block, const Tensors& tensors, Program& program);
size_t PlanExperts(nb::handle experts, const Tensors& tensors, Program& program);
size_t PlanGroupedProducts(nb::handle products, const Tensors& tensors, Program& program);

}  // namespace fp8d::engine

#endif  // FP8D_CLIENT_ENGINE_DESCRIPTIONS_H_
