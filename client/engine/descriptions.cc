#include "client/engine/descriptions.h"

#include <nanobind/stl/vector.h>

#include <algorithm>

namespace fp8d::engine {

Recipe ParseRecipe(std::string_view name) {
  const auto* const found = std::ranges::find(kRecipeNames, name);
  if (found == kRecipeNames.end()) Raise(Invalid("unknown recipe ", Quote(name)));
  return static_cast<Recipe>(found - kRecipeNames.begin());
}

Activation ParseActivation(std::string_view name) {
  using enum Activation;
  return Parse<Activation>("activation", name,
                           {{"silu", kSilu}, {"gelu", kGelu}, {"gelu_tanh", kGeluTanh}});
}

Recipe RecipeOf(nb::handle options) { return ParseRecipe(Field<std::string>(options, "recipe")); }

LayerOptions ReadOptions(nb::handle options) {
  const auto flag = [&](const char* name) { return Field<std::optional<bool>>(options, name); };
  return ValueOrRaise(Complete(
      {flag("delayed_input"), flag("delayed_weight"), flag("delayed_grad_output"),
       flag("fast_output"), flag("fast_grad_input"), flag("fast_grad_weight"), flag("guard")},
      RecipeOf(options)));
}

Tensors::Tensors(nb::handle description, Plan& plan) {
  for (const nb::handle tensor : description.attr("tensors")) {
    Input input = Input::Contiguous(Field<int64_t>(tensor, "rows"), Field<int64_t>(tensor, "cols"),
                                    ParseDType(Field<std::string>(tensor, "dtype")), {});
    if (Field<bool>(tensor, "column_major") && input.rows > 1 && input.cols > 1) {
      input.row_stride = 1;
      input.col_stride = input.rows;
    }
    input.owner = plan.AddTensor(input.bytes);
    input.place = {input.owner.get()};
    all_.push_back(std::move(input));
  }
}

Input Tensors::InputAt(nb::handle object, const char* field) const {
  const auto index = Field<Index>(object, field);
  return index ? all_.at(*index) : Input{};
}

std::vector<Input> Tensors::InputsAt(nb::handle object, const char* field) const {
  std::vector<Input> inputs;
  for (const size_t i : Field<std::vector<size_t>>(object, field)) inputs.push_back(all_.at(i));
  return inputs;
}

}  // namespace fp8d::engine
