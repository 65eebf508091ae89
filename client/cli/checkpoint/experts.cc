#include "client/cli/checkpoint/experts.h"

#include <algorithm>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// Limits the memory of a plan, which a header of a few bytes could otherwise make huge.
constexpr int64_t kMostMatrices = 1 << 18;

using Parts = std::vector<std::string>;

const Parts* PartsOf(const Weight& weight, const ModelType& type) {
  if (weight.shape.size() != 3 || weight.size() == 0 || !weight.type->is_castable()) return nullptr;
  const auto found = type.stacks.find(type.Parse(weight.name).pattern);
  return found == type.stacks.end() || found->second.empty() ? nullptr : &found->second;
}

std::string ExpertName(ParsedName stack, int64_t expert, const std::string& part) {
  stack.numbers.push_back(absl::StrCat(expert));
  return absl::StrCat(stack.prefix, stack.Fill(part), ".weight");
}

// One stack can be square, but the first projection and the second tell the orientation together.
absl::StatusOr<bool> IsTransposed(const std::vector<const Weight*>& layer, const ModelType& type) {
  if (layer.size() == 2) {
    const bool in_order = PartsOf(*layer[0], type)->size() >= PartsOf(*layer[1], type)->size();
    const Weight& up = *layer[in_order ? 0 : 1];
    const client::Shape& down = layer[in_order ? 1 : 0]->shape;
    const int64_t parts = std::ssize(*PartsOf(up, type));
    if (up.shape == client::Shape{down[0], parts * down[2], down[1]}) return false;
    if (up.shape == client::Shape{down[0], down[2], parts * down[1]}) return true;
  }
  return Invalid("tensor ", Quote(layer[0]->name), " is ", Describe(*layer[0]),
                 ": stacked experts, but ",
                 layer.size() == 2 ? absl::StrCat(Quote(layer[1]->name), " is ",
                                                  Describe(*layer[1]), ", which does not fit them")
                                   : "their other projection is not in one stack");
}

std::optional<ModelType::Lists::const_iterator> StackOf(const ParsedName& module,
                                                        const ModelType& type) {
  const auto found = std::ranges::find_if(type.stacks, [&](const auto& stack) {
    return std::ranges::count(stack.second, module.pattern) > 0;
  });
  return found == type.stacks.end() || module.numbers.empty() ? std::nullopt : std::optional(found);
}

// `matrices` has all of them, by name.
absl::StatusOr<Weight> Stack(const std::string& name,
                             const std::map<std::string_view, const Weight*>& matrices,
                             const ModelType& type) {
  const Weight& first = *matrices.begin()->second;
  if (first.windows[0].stored->shape.size() == 3) {
    Weight stack = Weight::Of(*first.windows[0].stored, first.shard);
    stack.type = first.type;
    stack.windows[0].scales = first.windows[0].scales;
    return stack;
  }
  const ParsedName parsed = type.Parse(name);
  const Parts& parts = type.stacks.find(parsed.pattern)->second;
  const int64_t experts = (std::ssize(matrices) + std::ssize(parts) - 1) / std::ssize(parts);
  Weight stack{{{name, first.type, {experts, std::ssize(parts) * first.rows(), first.cols()}}},
               {},
               first.shard};
  const int64_t hidden = parts.size() > 1 ? first.rows() : first.cols();
  const int64_t width = parts.size() > 1 ? first.cols() : first.rows();
  const bool either_is_square = width == hidden || width == 2 * hidden;
  const bool transposed = type.transposed && !(type.turns_by_shape && either_is_square);
  if (transposed) std::swap(stack.shape[1], stack.shape[2]);
  for (int64_t expert = 0; expert < experts; ++expert) {
    for (int64_t part = 0; part < std::ssize(parts); ++part) {
      const std::string wanted = ExpertName(parsed, expert, parts[part]);
      const auto found = matrices.find(wanted);
      if (found == matrices.end() || found->second->shape != first.shape ||
          found->second->type != first.type) {
        return Invalid("tensor ", Quote(wanted), " is missing or is not ", Describe(first),
                       " as its neighbours are, so its experts cannot be stacked");
      }
      Window& window = stack.windows.emplace_back(found->second->windows[0]);
      window.transposed = transposed;
      window.row = expert * stack.shape[1];
      (transposed ? window.col : window.row) += part * first.rows();
    }
  }
  return stack;
}

}  // namespace

absl::StatusOr<std::vector<Weight>> SplitExperts(const std::vector<Weight>& weights,
                                                 const ModelType& type) {
  const auto layer_of = [&](const Weight& stack, const Parts& parts) {
    return std::string(ExpertsOf(ExpertName(type.Parse(stack.name), 0, parts[0])));
  };
  std::map<std::string, std::vector<const Weight*>> layers;
  int64_t matrices = 0;
  for (const Weight& weight : weights) {
    const Parts* parts = PartsOf(weight, type);
    if (parts == nullptr) continue;
    layers[layer_of(weight, *parts)].push_back(&weight);
    matrices += weight.shape[0] * std::ssize(*parts);
    if (matrices > kMostMatrices) {
      return absl::ResourceExhaustedError(
          absl::StrCat("tensor ", Quote(weight.name), " is ", Describe(weight),
                       ": the stacks are over the limit of ", kMostMatrices, " matrices in all"));
    }
  }
  std::vector<Weight> split;
  for (const Weight& weight : weights) {
    const Parts* parts = PartsOf(weight, type);
    if (parts == nullptr) {
      split.push_back(weight);
      continue;
    }
    ABSL_ASSIGN_OR_RETURN(const bool transposed,
                          IsTransposed(layers[layer_of(weight, *parts)], type));
    const ParsedName parsed = type.Parse(weight.name);
    const int64_t outputs = weight.shape[transposed ? 2 : 1] / std::ssize(*parts);
    for (int64_t expert = 0; expert < weight.shape[0]; ++expert) {
      for (int64_t part = 0; part < std::ssize(*parts); ++part) {
        Window window = weight.windows[0];
        window.transposed = transposed;
        window.rows = {expert * weight.shape[1], (expert + 1) * weight.shape[1]};
        Range& cut = transposed ? window.cols : window.rows;
        cut = {cut.begin + part * outputs, cut.begin + (part + 1) * outputs};
        const Entry entry = {ExpertName(parsed, expert, (*parts)[part]),
                             weight.type,
                             {outputs, weight.shape[transposed ? 1 : 2]}};
        split.push_back({{entry}, {window}, weight.shard});
      }
    }
  }
  return split;
}

bool IsExpert(const Weight& weight, const ModelType& type) {
  return weight.shape.size() == 2 && weight.size() > 0 && weight.type->is_castable() &&
         weight.name.ends_with(".weight") && StackOf(type.Parse(ModuleOf(weight.name)), type);
}

absl::StatusOr<std::vector<Weight>> StackExperts(const std::vector<Weight>& experts,
                                                 const ModelType& type) {
  std::map<std::string, std::map<std::string_view, const Weight*>> stacks;
  for (const Weight& expert : experts) {
    const ParsedName module = type.Parse(ModuleOf(expert.name));
    const Stored& stored = *expert.windows[0].stored;
    const std::string name = stored.shape.size() == 3
                                 ? stored.name
                                 : module.prefix + module.Fill((*StackOf(module, type))->first);
    stacks[name].emplace(expert.name, &expert);
  }
  std::vector<Weight> stacked;
  for (const auto& [name, matrices] : stacks) {
    ABSL_ASSIGN_OR_RETURN(stacked.emplace_back(), Stack(name, matrices, type));
  }
  return stacked;
}

}  // namespace fp8d::cli
