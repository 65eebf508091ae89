#include "client/cli/checkpoint/model_type.h"

#include <algorithm>
#include <iterator>
#include <optional>
#include <stdexcept>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/checkpoint.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/text/text.h"
#include "model_table.inc"

namespace fp8d::cli {
namespace {

ModelType::Patterns ReadPatterns(const Json& list) {
  ModelType::Patterns patterns;
  for (const Json& entry : list) {
    std::ranges::move(ExpandBraces(entry.get<std::string>()),
                      std::inserter(patterns, patterns.end()));
  }
  return patterns;
}

template <typename T>
T Read(const Json& object, const char* key) {
  return object.value(key, T());
}

// What the type is called, and what it renames and ties.
void AddNames(const Json& entry, ModelType& type) {
  if (entry.contains("prefix")) type.wrappers.push_back(entry["prefix"]);
  type.renamed.merge(Read<ModelType::Lists>(entry, "renamed"));
  std::ranges::copy(ReadPatterns(Field(entry, "tied")), std::back_inserter(type.tied));
  type.widen_on_load |= Read<bool>(entry, "widen_on_load");
}

// Parsing the table throws on every other fault too.
Scheme SchemeNamed(const std::string& name) {
  if (const std::optional<Scheme> scheme = Named(name, kSchemes)) return *scheme;
  throw std::invalid_argument("no scheme is named " + name);
}

void SetWeights(const Json& entry, ModelType& type) {
  type.refused = Read<std::string>(entry, "refused");
  if (entry.contains("default")) type.default_scheme = SchemeNamed(entry["default"]);
  type.fp8 = ReadPatterns(Field(entry, "fp8"));
  for (const auto& item : Field(entry, "except").items()) {
    type.except[SchemeNamed(item.key())] = ReadPatterns(item.value());
  }
  type.stacks = Read<ModelType::Lists>(entry, "stacks");
  const auto split = Read<std::string>(entry, "split");
  if (split == "compressed-tensors") type.split = ModelType::Split::kUnderCompressedTensors;
  if (split == "never") type.split = ModelType::Split::kNever;
  if (!split.empty() && type.split == ModelType::Split::kAlways) {
    throw std::invalid_argument("no split is named " + split);
  }
  type.transposed = Read<bool>(entry, "transposed");
  type.turns_by_shape = Read<bool>(entry, "turns_by_shape");
}

ModelType LookUp(const Json& config, const Json& table) {
  const Json& common = table.at("common");
  ModelType type{.name = StringField(config, "model_type").value_or(""),
                 .wrappers = common.at("wrappers"),
                 .heads = common.at("heads"),
                 .aliases = common.at("aliases"),
                 .joined = common.at("joined")};
  const Json* entry = &Field(table.at("types"), type.name.c_str());
  if (!entry->is_null()) {
    AddNames(*entry, type);
    // A multimodal type takes any language model, which then decides.
    const auto text = StringField(Field(config, "text_config"), "model_type");
    if (text.ok() && entry->value("text", *text) != *text) {
      type.name = *text;
      entry = &Field(table.at("types"), text->c_str());
      if (!entry->is_null()) AddNames(*entry, type);
    }
  }
  type.checked = !entry->is_null();
  SetWeights(type.checked ? *entry : table.at("unchecked"), type);
  return type;
}

}  // namespace

absl::StatusOr<ModelType> ModelType::Of(const Json& config, const std::string& table) {
  static const Json& built_in = *new Json(Json::parse(kModelTable));
  if (table.empty()) return LookUp(config, built_in);
  ABSL_ASSIGN_OR_RETURN(const Json given, ReadJsonFile(table));
  try {
    return LookUp(config, given);
  } catch (const std::exception& error) {
    return Invalid(table, ": not a table of model types: ", error.what());
  }
}

bool ModelType::IsLinear(const Entry& tensor) const {
  return tensor.type->is_wide_float() && tensor.shape.size() == 2 && tensor.size() > 0 &&
         tensor.name.ends_with(".weight") && fp8.contains(Parse(ModuleOf(tensor.name)).pattern);
}

std::vector<std::string> ModelType::Renamed(std::string_view module) const {
  const ParsedName parsed = Parse(module);
  std::vector<std::string> names;
  if (const auto found = renamed.find(parsed.pattern); found != renamed.end()) {
    for (const std::string& pattern : found->second) names.push_back(parsed.Fill(pattern));
  }
  return names;
}

std::string ModelType::Joined(std::string_view module) const {
  const std::string_view last = LastPart(module);
  for (const auto& [whole, parts] : joined) {
    if (std::ranges::count(parts, last) > 0) {
      return absl::StrCat(module.substr(0, module.size() - last.size()), whole);
    }
  }
  return "";
}

}  // namespace fp8d::cli
