// What the loaders do with a model's weights, from the table that tools/model_table makes.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_MODEL_TYPE_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_MODEL_TYPE_H_

#include <map>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/names.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/files/contents.h"
#include "client/cli/files/json.h"

namespace fp8d::cli {

// docs/checkpoints.md describes the table. Patterns are those of ParsedName.
struct ModelType {
  using Patterns = std::set<std::string, std::less<>>;
  using Lists = std::map<std::string, std::vector<std::string>, std::less<>>;

  // When transformers reads one weight for each expert, rather than a stack.
  enum class Split { kAlways, kUnderCompressedTensors, kNever };

  // `table` is a file's path, or empty for the built-in table.
  static absl::StatusOr<ModelType> Of(const Json& config, const std::string& table = "");

  ParsedName Parse(std::string_view name) const { return {name, wrappers}; }
  // Whether it is the weight of a linear layer that loads as FP8 under some scheme.
  bool IsLinear(const Entry& tensor) const;
  // The names that transformers has for the module, where they differ. None has wrappers.
  std::vector<std::string> Renamed(std::string_view module) const;
  // The matrix that engines make of this module and its neighbours; empty if there is none.
  std::string Joined(std::string_view module) const;

  std::string name;
  // Otherwise the table lacks the type, and `fp8` has the usual projections.
  bool checked = false;
  // The cause, if transformers loads no conversion. Any `fp8` weights are then for the engines.
  std::string refused;
  Scheme default_scheme = Scheme::kChannel;
  std::vector<std::string> wrappers;
  Patterns fp8;
  // By scheme: those of `fp8` that a loader would misread under it.
  std::map<Scheme, Patterns> except;
  Lists renamed;
  // Linear layers that are in no shard: those of this type, and those that any type may have.
  std::vector<std::string> tied;
  std::vector<std::string> heads;
  // Pieces of names, with what the engines have in their place.
  Lists aliases;
  // By the last part of the module that the engines make.
  Lists joined;
  // For each stack of experts, the modules that one expert's matrix is cut into.
  Lists stacks;
  Split split = Split::kAlways;
  // Whether transformers holds a stack as [experts, inputs, outputs] on disk.
  bool transposed = false;
  // It turns such a stack only if the shape shows the need, and so would misread a square one.
  bool turns_by_shape = false;
  // Its `generate` goes round the hook in which compressed-tensors widens the weights.
  bool widen_on_load = false;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_MODEL_TYPE_H_
