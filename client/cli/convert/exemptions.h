// The list in a quantization_config that tells loaders which modules are not FP8.

#ifndef FP8D_CLIENT_CLI_CONVERT_EXEMPTIONS_H_
#define FP8D_CLIENT_CLI_CONVERT_EXEMPTIONS_H_

#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/checkpoint/model_type.h"
#include "client/cli/checkpoint/options.h"

namespace fp8d::cli {

// Loaders match the list against their own names for the modules, which often differ from those on
// disk. The methods take names on disk.
class Exemptions {
 public:
  // `type` must outlive it.
  Exemptions(const ModelType& type, Scheme scheme);

  void AddKept(std::string_view module);
  // Whether some loader would take the module for one of those that are kept.
  bool Shadows(std::string_view module) const;

  // Sorted names and then, for the schemes whose loaders read them, "re:" patterns.
  std::vector<std::string> List(const std::vector<std::string_view>& cast_modules) const;

 private:
  using Names = std::set<std::string, std::less<>>;

  // Its name without wrappers, and those that transformers has for it.
  std::vector<std::string> BareNames(std::string_view module) const;
  std::vector<std::string> Patterns(const Names& cast, const Names& heads) const;

  const ModelType& type_;
  const Scheme scheme_;
  // As on disk, and as BareNames() gives them.
  Names kept_;
  Names bare_;
  // Names that loaders may need, and that are left out if they would match an FP8 module.
  Names possible_;
};

// Whether none of the module's parents has a number, as a layer has.
bool IsOutsideLayers(std::string_view module);
// Adds a pattern for all such modules to a quantization_config.
void ExemptOutsideLayers(Scheme scheme, Json& settings);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_EXEMPTIONS_H_
