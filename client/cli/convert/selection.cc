#include "client/cli/convert/selection.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/checkpoint/experts.h"
#include "client/cli/convert/exemptions.h"
#include "client/cli/convert/warnings.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// Why a tensor stays wide.
constexpr std::string_view kWidened = "not FP8";
constexpr std::string_view kNoMatrix = "not a matrix";
constexpr std::string_view kUnknown = "not known to load as FP8";
constexpr std::string_view kMisread = "a loader would misread it under this scheme";
constexpr std::string_view kEnginesOnly = "transformers reads these experts only wide";
constexpr std::string_view kPartialBlocks = "its sides are not multiples of 128";
constexpr std::string_view kPartialGroups = "its rows are not multiples of 32 long";
constexpr std::string_view kJoined = "loaders join it to a wide weight";
constexpr std::string_view kShadowed = "a loader would take it for a wide layer";
constexpr std::string_view kSkipped = "--skip";
constexpr std::string_view kNotOnly = "--only";

bool ByPattern(std::string_view reason) { return reason == kSkipped || reason == kNotOnly; }

// An expert also goes by the name of its stack.
bool MatchesWeight(const std::string& pattern, const Weight& weight) {
  return Matches(pattern, weight.name) || Matches(pattern, weight.windows[0].stored->name);
}

// The module that the config must exempt if the tensor stays wide; empty if there is none.
std::string LayerOf(const Entry& tensor) {
  if (tensor.shape.size() < 2 || tensor.name.ends_with("bias")) return "";
  if (const std::string_view experts = ExpertsOf(tensor.name); !experts.empty())
    return std::string(experts);
  const bool is_weight = tensor.name.ends_with(".weight");
  const std::string_view module = ModuleOf(tensor.name);
  if (is_weight && tensor.shape.size() == 2) return std::string(module);
  // Loaders gather stacks in a module of this name.
  const std::string_view parent = is_weight ? ModuleOf(module) : module;
  return tensor.shape.size() == 3 && parent.ends_with("moe") ? absl::StrCat(parent, ".experts")
                                                             : "";
}

class Selector {
 public:
  Selector(const Checkpoint& source, const ModelType& type, const ConvertArgs& args)
      : source_(source), type_(type), args_(args), exemptions_(type, args.scheme) {}

  absl::StatusOr<Selection> Run() && {
    const bool widen = args_.scheme == Scheme::kBf16;
    if (widen && !source_.HasFp8())
      return Refusal("has no FP8 weight for --scheme bf16 to convert back");
    ABSL_ASSIGN_OR_RETURN(
        const std::vector<Weight> stored,
        WideWeights(source_, widen ? client::DType::kBf16 : ModelDType(source_.config)));
    ABSL_ASSIGN_OR_RETURN(std::vector<Weight> weights, SplitExperts(stored, type_));
    for (Weight& weight : weights) {
      const std::string_view reason = widen ? kWidened : ReasonToKeep(weight);
      tensors().push_back({std::move(weight), reason});
    }
    if (!widen) {
      ABSL_RETURN_IF_ERROR(CheckPatterns("--skip", args_.skip));
      ABSL_RETURN_IF_ERROR(CheckPatterns("--only", args_.only));
      KeepWhatDependsOnWideLayers();
      ABSL_RETURN_IF_ERROR(CheckChoice());
      WriteSettings();
      Warn();
    }
    ABSL_RETURN_IF_ERROR(StackWideExperts());
    if (args_.scheme == Scheme::kMxfp8) NarrowToBf16();
    return std::move(selection_);
  }

 private:
  std::vector<Choice>& tensors() { return selection_.tensors; }

  template <typename... Words>
  absl::Status Refusal(const Words&... words) const {
    return Invalid(source_.directory, ": ", words...);
  }

  bool IsForEngines(const Weight& weight) const {
    if (!type_.refused.empty()) return type_.IsLinear(weight);
    return type_.split == ModelType::Split::kNever && IsExpert(weight, type_);
  }

  std::string_view ReasonToKeep(const Weight& weight) const {
    const auto matches = [&](const std::string& pattern) { return MatchesWeight(pattern, weight); };
    if (weight.shape.size() < 2) return kNoMatrix;
    if (!type_.IsLinear(weight) && !IsForEngines(weight)) return kUnknown;
    if (std::ranges::any_of(args_.skip, matches)) return kSkipped;
    if (!args_.only.empty() && std::ranges::none_of(args_.only, matches)) return kNotOnly;
    if (weight.type->is_float64()) return "fp64";
    if (IsForEngines(weight) && !args_.engines_only) return kEnginesOnly;
    const auto except = type_.except.find(args_.scheme);
    if (except != type_.except.end() &&
        except->second.contains(type_.Parse(ModuleOf(weight.name)).pattern)) {
      return kMisread;
    }
    // transformers infers the blocks' size from their number, and the engines join whole blocks.
    if (args_.scheme == Scheme::kBlock &&
        (weight.rows() % kBlockSide != 0 || weight.cols() % kBlockSide != 0)) {
      return kPartialBlocks;
    }
    return args_.scheme == Scheme::kMxfp8 && weight.cols() % kMxGroup != 0 ? kPartialGroups : "";
  }

  // A mistyped pattern would otherwise quantize what it was meant to protect.
  absl::Status CheckPatterns(std::string_view flag, const std::vector<std::string>& patterns) {
    for (const std::string& pattern : patterns) {
      const auto is_head = [&](const std::string& head) { return Matches(pattern, head); };
      if (std::ranges::any_of(
              tensors(),
              [&](const Choice& choice) { return MatchesWeight(pattern, choice.weight); }) ||
          std::ranges::any_of(type_.tied, is_head) || std::ranges::any_of(type_.heads, is_head)) {
        continue;
      }
      return Invalid(flag, " ", Quote(pattern),
                     " matches no tensor; it is a glob over whole parts of a name, ",
                     "such as down_proj or 'layers.0.*', and --dry-run lists the names");
    }
    return absl::OkStatus();
  }

  // Each weight that this keeps wide can bring others with it.
  void KeepWhatDependsOnWideLayers() {
    // A mix of q, k and v that patterns ask for is left, since only the engines mind, and aloud.
    std::set<std::string, std::less<>> wide;
    const auto note = [&](const Choice& choice) {
      const std::string_view module = ModuleOf(choice.weight.name);
      const std::string layer = LayerOf(choice.weight);
      // What loaders gather into their experts may have any name.
      if (choice.reason != kNoMatrix && layer != module) {
        for (const std::string& name : type_.Renamed(module)) {
          exemptions_.AddKept(type_.Parse(module).prefix + name);
        }
      }
      if (layer.empty()) return;
      if (wide.insert(layer).second) exemptions_.AddKept(layer);
      if (!ByPattern(choice.reason)) wide.insert(type_.Joined(layer));
    };
    for (const Choice& choice : tensors()) {
      if (!choice.is_cast()) note(choice);
    }
    for (bool changed = true; changed;) {
      changed = false;
      wide.erase("");
      for (Choice& choice : tensors()) {
        if (!choice.is_cast()) continue;
        const std::string_view module = ModuleOf(choice.weight.name);
        if (wide.contains(ExpertsOf(choice.weight.name)) || wide.contains(type_.Joined(module))) {
          choice.reason = kJoined;
        } else if (exemptions_.Shadows(module)) {
          choice.reason = kShadowed;
        } else {
          continue;
        }
        note(choice);
        wide.erase("");
        changed = true;
      }
    }
  }

  absl::Status CheckChoice() {
    const std::string model = "a model of the type " + Quote(type_.name);
    if (!type_.refused.empty() && (type_.fp8.empty() || !args_.engines_only)) {
      return Refusal(model, " cannot be converted: ", type_.refused,
                     type_.fp8.empty() ? "" : "; for vLLM and SGLang, pass --engines-only");
    }
    // --only narrows the choice, so it cannot add a weight that stays for another reason.
    for (const std::string& pattern : args_.only) {
      std::set<std::string_view> reasons;
      for (const Choice& choice : tensors()) {
        if (choice.reason != kNoMatrix && MatchesWeight(pattern, choice.weight))
          reasons.insert(choice.reason);
      }
      if (reasons.contains("") || reasons.contains(kSkipped)) continue;
      return Invalid("--only ", Quote(pattern), " matches nothing that can be converted (",
                     reasons.empty() ? "no matrix in the shards" : absl::StrJoin(reasons, "; "),
                     "); leave that pattern out");
    }
    if (std::ranges::any_of(tensors(), &Choice::is_cast)) return absl::OkStatus();
    std::set<std::string_view> reasons;
    for (const Choice& choice : tensors()) {
      if (choice.reason != kNoMatrix && choice.reason != kUnknown) reasons.insert(choice.reason);
    }
    if (!reasons.empty()) {
      return Refusal("no linear weight is left to convert (", absl::StrJoin(reasons, "; "), ")",
                     args_.scheme == type_.default_scheme
                         ? ""
                         : absl::StrCat("; try --scheme ", Name(type_.default_scheme)));
    }
    return Refusal("no linear weight is known to load as FP8: ",
                   type_.checked
                       ? "its names are not those of " + model
                       : model + " is not in the table, and its names are not the usual ones");
  }

  void WriteSettings() {
    std::vector<std::string_view> cast;
    bool for_engines = false;
    for (const Choice& choice : tensors()) {
      if (!choice.is_cast()) continue;
      cast.push_back(ModuleOf(choice.weight.name));
      for_engines |= IsForEngines(choice.weight);
    }
    Json& settings = selection_.settings = QuantizationConfig(args_.scheme, exemptions_.List(cast));
    // Another class of the same type may have heads and poolers that are in no shard.
    if (std::ranges::none_of(cast, IsOutsideLayers)) ExemptOutsideLayers(args_.scheme, settings);
    if (type_.widen_on_load && IsCompressedTensors(args_.scheme)) settings["dequantize"] = true;
    // transformers would make up random experts. It refuses this status, and the engines ignore it.
    if (for_engines) settings["quantization_status"] = "only for vLLM and SGLang";
  }

  // A model may have a known type and layers of its own.
  void WarnOfUnknownLayers() {
    uint64_t cast = 0;
    uint64_t unknown = 0;
    for (const auto& [weight, reason] : tensors()) {
      if (reason.empty() || ByPattern(reason)) {
        cast += weight.size();
      } else if (reason == kUnknown && weight.shape.size() == 2 &&
                 !type_.Parse(weight.name).numbers.empty()) {
        unknown += weight.size();
      }
    }
    if (unknown <= cast) return;
    selection_.warnings.push_back(absl::StrCat("most of the layers' matrices (",
                                               FormatBytes(unknown), ") stay wide, as ", kUnknown,
                                               "; --dry-run lists them"));
  }

  void Warn() {
    Warnings warnings;
    std::set<std::string> cast_joined;
    for (const auto& [weight, reason] : tensors()) {
      if (!reason.empty()) continue;
      cast_joined.insert(type_.Joined(ModuleOf(weight.name)));
      if (args_.scheme == Scheme::kBlock && args_.tensor_parallel > 1) {
        warnings.CheckSplit(weight, source_.config, args_.tensor_parallel);
      }
    }
    cast_joined.erase("");
    for (const auto& [weight, reason] : tensors()) {
      if (reason == kEnginesOnly) {
        warnings.Add(weight, absl::StrCat("stays wide: ", reason,
                                          "; for vLLM and SGLang, pass --engines-only"));
      } else if (reason == kUnknown && LayerOf(weight).ends_with(".experts")) {
        warnings.Add(weight, "stays wide: these experts are not known to load as FP8");
      } else if (ByPattern(reason) && cast_joined.contains(type_.Joined(ModuleOf(weight.name)))) {
        warnings.Add(weight,
                     "stays wide, but engines join it to weights that become FP8 and refuse the "
                     "mix; skip all of q, k and v, or of gate and up");
      } else if (!reason.empty() && reason != kNoMatrix && reason != kUnknown &&
                 !ByPattern(reason)) {
        warnings.Add(weight, absl::StrCat("stays wide: ", reason));
      }
    }
    selection_.warnings = warnings.Lines();
    WarnOfUnknownLayers();
    if (type_.checked) return;
    selection_.warnings.push_back(absl::StrCat(
        "the model type ", Quote(type_.name), " is unchecked: only its usual attention and MLP ",
        "projections are converted, and no loader is known to read them"));
  }

  // compressed-tensors widens MXFP8 weights to bf16, and cannot then run a model of another type.
  void NarrowToBf16() {
    const client::DType own = ModelDType(source_.config);
    if (own == client::DType::kBf16) return;
    selection_.warnings.emplace_back(
        "mxfp8 loads only in bf16, so the whole model becomes bf16. Some models need more "
        "precision: run the check below, or use another scheme");
    for (auto& [weight, reason] : tensors()) {
      if (!reason.empty() && weight.type == ElementType::Of(own) && weight.size() > 0) {
        weight.type = ElementType::Of(client::DType::kBf16);
      }
    }
  }

  // Wide experts go back to their stack, or into one, if that is what transformers reads.
  absl::Status StackWideExperts() {
    if (type_.split == ModelType::Split::kUnderCompressedTensors &&
        IsCompressedTensors(args_.scheme)) {
      return absl::OkStatus();
    }
    std::vector<Weight> experts;
    std::map<const Stored*, std::string_view> reasons;
    std::erase_if(tensors(), [&](const Choice& choice) {
      const bool was_stacked =
          choice.weight.windows[0].stored->shape.size() != choice.weight.shape.size();
      if (choice.is_cast() || !IsExpert(choice.weight, type_) ||
          (type_.split == ModelType::Split::kAlways && !was_stacked)) {
        return false;
      }
      experts.push_back(choice.weight);
      reasons.emplace(choice.weight.windows[0].stored, choice.reason);
      return true;
    });
    ABSL_ASSIGN_OR_RETURN(std::vector<Weight> stacks, StackExperts(experts, type_));
    for (Weight& stack : stacks) {
      const std::string_view reason = reasons.at(stack.windows[0].stored);
      tensors().push_back({std::move(stack), reason});
    }
    return absl::OkStatus();
  }

  const Checkpoint& source_;
  const ModelType& type_;
  const ConvertArgs& args_;
  Exemptions exemptions_;
  Selection selection_;
};

}  // namespace

absl::StatusOr<Selection> Selection::Of(const Checkpoint& source, const ModelType& type,
                                        const ConvertArgs& args) {
  return Selector(source, type, args).Run();
}

}  // namespace fp8d::cli
