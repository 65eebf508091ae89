#include "client/cli/convert/exemptions.h"

#include <re2/re2.h>

#include <algorithm>
#include <iterator>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"

namespace fp8d::cli {
namespace {

using Names = std::set<std::string, std::less<>>;

// Loaders match a pattern from the start of a name, and to its end only with a "$".
constexpr char kOutsideLayers[] = R"(([^.]*[A-Za-z]\d*\.)*[^.]+$)";
constexpr std::string_view kAnyParents = R"((.*\.)?)";
constexpr std::string_view kAnyChildren = R"((\..*)?)";

bool AnyStartsWith(const Names& names, std::string_view start) {
  const auto next = names.lower_bound(start);
  return next != names.end() && next->starts_with(start);
}

template <typename Choices>
std::string AnyOf(const Choices& choices) {
  const std::string joined = absl::StrJoin(
      choices, "|",
      [](std::string* out, const std::string& choice) { *out += RE2::QuoteMeta(choice); });
  return choices.size() > 1 ? absl::StrCat("(", joined, ")") : joined;
}

// The plain names that exempt the module: in transformers any start or end of its name, and in
// SGLang any run of whole parts.
std::vector<std::string_view> NamesThatMatch(std::string_view module, const Names& names) {
  std::vector<std::string_view> found;
  for (size_t begin = 0; begin < module.size(); ++begin) {
    const bool starts_part = begin == 0 || module[begin - 1] == '.';
    for (size_t end = starts_part ? begin + 1 : module.size(); end <= module.size(); ++end) {
      const std::string_view run = module.substr(begin, end - begin);
      if ((begin == 0 || end == module.size() || module[end] == '.') && names.contains(run))
        found.push_back(run);
    }
  }
  return found;
}

// The outermost module around `module` that holds nothing cast, or else `module`. Its name survives
// any renaming inside it. Each of `cast` ends with a dot.
std::string_view KeptAncestor(std::string_view module, const Names& cast) {
  for (size_t dot = module.find('.'); dot != std::string_view::npos;
       dot = module.find('.', dot + 1)) {
    if (!AnyStartsWith(cast, module.substr(0, dot + 1))) return module.substr(0, dot);
  }
  return module;
}

}  // namespace

Exemptions::Exemptions(const ModelType& type, Scheme scheme)
    : type_(type), scheme_(scheme), possible_(type.heads.begin(), type.heads.end()) {
  for (const std::string& module : type.tied) AddKept(module);
}

std::vector<std::string> Exemptions::BareNames(std::string_view module) const {
  std::vector<std::string> names = type_.Renamed(module);
  names.emplace_back(module.substr(type_.Parse(module).prefix.size()));
  return names;
}

void Exemptions::AddKept(std::string_view module) {
  kept_.emplace(module);
  for (const std::string& name : BareNames(module)) bare_.insert(name);
  if (IsCompressedTensors(scheme_)) return;
  // With no patterns, the list needs every name that a loader may have.
  std::vector<std::string> names = BareNames(module);
  names.emplace_back(module);
  for (const auto& [piece, others] : type_.aliases) {
    for (const std::string& other : others) {
      const std::string alias =
          absl::StrReplaceAll(absl::StrCat(".", module, "."), {{piece, other}});
      if (alias.size() > 2) names.push_back(alias.substr(1, alias.size() - 2));
    }
  }
  for (const std::string& name : names) possible_.insert({name, type_.Joined(name)});
  possible_.erase("");
}

bool Exemptions::Shadows(std::string_view module) const {
  const std::string prefix = type_.Parse(module).prefix;
  return std::ranges::any_of(BareNames(module), [&](const std::string& name) {
    return bare_.contains(name) ||
           (!IsCompressedTensors(scheme_) && !NamesThatMatch(prefix + name, kept_).empty());
  });
}

std::vector<std::string> Exemptions::List(const std::vector<std::string_view>& cast_modules) const {
  Names cast;
  for (const std::string_view module : cast_modules) {
    for (const std::string& name : BareNames(module)) cast.insert(name + ".");
  }
  // vLLM renames plain names as it does the weights, which reaches further than the patterns.
  Names names = kept_;
  names.insert(possible_.begin(), possible_.end());
  if (!IsCompressedTensors(scheme_)) {
    for (const std::string& module : kept_) {
      for (const std::string& name : BareNames(module)) {
        const std::string ancestor(KeptAncestor(name, cast));
        names.insert({ancestor, type_.Parse(module).prefix + ancestor});
      }
    }
  }
  for (const std::string_view module : cast_modules) {
    const std::string prefix = type_.Parse(module).prefix;
    for (const std::string& name : BareNames(module)) {
      for (const std::string& form : {name, prefix + name}) {
        for (const std::string_view match : NamesThatMatch(form, names)) {
          // Without its wrappers, a name can start with one that loaders only match from the root.
          if (form.size() == prefix.size() + name.size() || !kept_.contains(match))
            names.erase(std::string(match));
        }
      }
    }
  }
  if (!IsCompressedTensors(scheme_)) return {names.begin(), names.end()};
  std::vector<std::string> list;
  Names heads;
  for (const std::string& name : names) {
    if (!kept_.contains(name)) {
      heads.insert(name);
    } else if (!name.starts_with("re:")) {
      list.push_back(name);
    }
  }
  std::ranges::move(Patterns(cast, heads), std::back_inserter(list));
  return list;
}

std::vector<std::string> Exemptions::Patterns(const Names& cast, const Names& heads) const {
  Names cast_tails;
  for (const std::string& name : cast) {
    for (size_t at = 0; at < name.size(); at = name.find('.', at) + 1)
      cast_tails.insert(name.substr(at));
  }
  // Layers share a pattern, since Python keeps only 512 compiled ones. The key is the text before
  // and after the layer's number.
  std::map<std::pair<std::string, std::string>, Names> layers;
  for (const std::string& module : bare_) {
    const std::string_view ancestor = KeptAncestor(module, cast);
    const std::string dotted = absl::StrCat(ancestor, ".");
    const bool holds_cast = AnyStartsWith(cast, dotted);
    const bool ambiguous =
        holds_cast ? cast_tails.contains(dotted) : AnyStartsWith(cast_tails, dotted);
    static const LazyRE2 numbered = {R"(((?s:.*?)\.)(\d+)((?:\.(?s:.*))?))"};
    std::string before(ancestor);
    std::string number;
    std::string after;
    RE2::FullMatch(ancestor, *numbered, &before, &number, &after);
    const std::string parents =
        ambiguous ? absl::StrCat("(", AnyOf(type_.wrappers), R"(\.)*)") : std::string(kAnyParents);
    layers[{parents + RE2::QuoteMeta(before),
            absl::StrCat(RE2::QuoteMeta(after), holds_cast ? "" : kAnyChildren)}]
        .insert(number);
  }
  std::vector<std::string> patterns;
  patterns.reserve(layers.size() + 1);
  for (const auto& [text, numbers] : layers) {
    patterns.push_back(absl::StrCat("re:", text.first, AnyOf(numbers), text.second, "$"));
  }
  if (!heads.empty()) patterns.push_back(absl::StrCat("re:", kAnyParents, AnyOf(heads), "$"));
  return patterns;
}

bool IsOutsideLayers(std::string_view module) {
  static const LazyRE2 pattern = {kOutsideLayers};
  return RE2::FullMatch(module, *pattern);
}

void ExemptOutsideLayers(Scheme scheme, Json& settings) {
  if (IsCompressedTensors(scheme)) {
    settings["ignore"].push_back(absl::StrCat("re:", kOutsideLayers));
  } else {
    // transformers takes these for patterns, and the engines read `ignored_layers`.
    settings["modules_to_not_convert"].push_back(kOutsideLayers);
  }
}

}  // namespace fp8d::cli
