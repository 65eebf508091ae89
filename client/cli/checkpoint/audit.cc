#include "client/cli/checkpoint/audit.h"

#include <re2/re2.h>

#include <algorithm>
#include <list>
#include <set>

#include "absl/status/status_macros.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/experts.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// Loaders read a config's list as names, as parts of names or as patterns.
class IgnoreList {
 public:
  explicit IgnoreList(const std::vector<std::string>& entries) {
    for (const std::string& entry : entries) {
      if (entry.starts_with("re:")) {
        patterns_.emplace_back(entry.substr(3), RE2::Quiet);
      } else {
        names_.insert(entry);
      }
    }
  }

  bool SurelyHas(std::string_view module) const {
    return names_.contains(module) || std::ranges::any_of(patterns_, [&](const RE2& pattern) {
             return pattern.Match(module, 0, module.size(), RE2::ANCHOR_START, nullptr, 0);
           });
  }

  // RE2 lacks some of Python's syntax, such as lookahead.
  bool MayHave(std::string_view module) const {
    return SurelyHas(module) || !std::ranges::all_of(patterns_, &RE2::ok) ||
           std::ranges::any_of(names_, [&](const std::string& name) {
             return absl::StrContains(module, name) || Matches(name, module);
           });
  }

 private:
  std::set<std::string, std::less<>> names_;
  std::list<RE2> patterns_;
};

// Loaders make these themselves, so either side may lack them.
bool IsOptional(const Checkpoint& source, std::string_view name) {
  const Json& tied = Field(source.config, "tie_word_embeddings");
  return name.ends_with("rotary_emb.inv_freq") || name.ends_with(".position_ids") ||
         (name.ends_with("lm_head.weight") && (!tied.is_boolean() || tied.get<bool>()));
}

void CheckTokenizer(const Checkpoint& source, const Checkpoint& converted, Audit& audit) {
  const auto need = [&](const char* name) {
    if (source.HasFile(name) && !converted.HasFile(name)) {
      audit.problems.push_back(absl::StrCat(name, " is missing; copy it from the source"));
    }
  };
  need("tokenizer.json");
  need("tokenizer_config.json");
  // transformers saves that in place of the others.
  if (converted.HasFile("tokenizer.json")) return;
  for (const char* name :
       {"tokenizer.model", "spiece.model", "sentencepiece.bpe.model", "tiktoken.model",
        "tekken.json", "vocab.json", "vocab.txt", "merges.txt"}) {
    need(name);
  }
}

// Tools that rewrite config.json add, drop and move keys, so only those in both are compared.
void CheckSizes(const Json& source, const Json& converted, std::string_view path, Audit& audit) {
  for (const char* key : {"vocab_size",
                          "hidden_size",
                          "intermediate_size",
                          "moe_intermediate_size",
                          "head_dim",
                          "num_hidden_layers",
                          "num_attention_heads",
                          "num_key_value_heads",
                          "num_experts",
                          "num_local_experts",
                          "n_routed_experts",
                          "num_experts_per_tok",
                          "d_model",
                          "d_ff",
                          "n_embd",
                          "n_layer",
                          "n_head",
                          "num_layers",
                          "num_heads",
                          "encoder_layers",
                          "decoder_layers",
                          "depth"}) {
    const Json& before = Field(source, key);
    const Json& after = Field(converted, key);
    if (!before.is_number() || !after.is_number() || before == after) continue;
    audit.problems.push_back(absl::StrCat("config.json has ", path, key, " ", after.dump(),
                                          ", but ", before.dump(), " in the source"));
  }
}

// The source's experts are stacked where the other's are.
absl::StatusOr<std::vector<Weight>> SourceWeights(const Checkpoint& source,
                                                  const Checkpoint& converted,
                                                  const ModelType& type) {
  ABSL_ASSIGN_OR_RETURN(const auto stored, WideWeights(source, ModelDType(source.config)));
  ABSL_ASSIGN_OR_RETURN(std::vector<Weight> weights, SplitExperts(stored, type));
  std::set<std::string_view> split;
  for (const Weight& weight : weights) {
    if (converted.Find(weight.name) != nullptr) split.insert(ExpertsOf(weight.name));
  }
  std::vector<Weight> kept;
  std::vector<Weight> experts;
  for (const Weight& weight : weights) {
    const bool may_stack =
        type.split != ModelType::Split::kAlways || source.Find(weight.name) == nullptr;
    (may_stack && IsExpert(weight, type) && !split.contains(ExpertsOf(weight.name)) ? experts
                                                                                    : kept)
        .push_back(weight);
  }
  ABSL_ASSIGN_OR_RETURN(std::vector<Weight> stacks, StackExperts(experts, type));
  std::ranges::move(stacks, std::back_inserter(kept));
  return kept;
}

}  // namespace

absl::StatusOr<Audit> Audit::Of(const Checkpoint& source, const Checkpoint& converted) {
  ABSL_ASSIGN_OR_RETURN(const ModelType type, ModelType::Of(source.config));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Weight> originals,
                        SourceWeights(source, converted, type));
  const Declared declared = Declared::Of(converted.config);
  Audit audit{.problems = converted.misplaced};
  std::ranges::copy(converted.unindexed, std::back_inserter(audit.problems));
  if (!declared.method && !converted.HasFile("hf_quant_config.json")) {
    audit.problems.emplace_back("config.json has no quantization_config, so loaders use no scales");
  }
  CheckTokenizer(source, converted, audit);
  CheckSizes(source.config, converted.config, "", audit);
  for (const char* part : {"text_config", "vision_config", "audio_config"}) {
    CheckSizes(Field(source.config, part), Field(converted.config, part), absl::StrCat(part, "."),
               audit);
  }
  const auto fault = [&](const Entry& tensor, const auto&... words) {
    audit.problems.push_back(absl::StrCat("tensor ", Quote(tensor.name), " ", words...));
  };
  const IgnoreList ignored(declared.ignored);
  // The names that the converted checkpoint may have.
  std::set<std::string> known;

  const auto check = [&](const Weight& original, const Stored& copy) {
    const std::string module(ModuleOf(copy.name));
    const bool is_linear = type.IsLinear(original);
    if (copy.type->is_fp8()) {
      for (const auto suffix : declared.suffixes) known.insert(absl::StrCat(copy.name, suffix));
    }
    if (copy.shape != original.shape ||
        (copy.type != original.type &&
         !(original.type->is_castable() && (copy.type->is_castable() || copy.type->is_fp8())))) {
      return fault(copy, "is ", Describe(copy), ", but ", Describe(original), " in the source");
    }
    if (!copy.type->is_fp8()) {
      if (is_linear && declared.covers_all && !ignored.MayHave(module)) {
        fault(copy, "is ", copy.type->name, ", but config.json does not exempt it from FP8");
      }
      audit.pairs.push_back({original, &copy});
      return;
    }
    if (ignored.SurelyHas(module)) fault(copy, "is FP8, but config.json exempts it");
    if (declared.static_inputs && is_linear && converted.Find(module + ".input_scale") == nullptr &&
        converted.Find(module + ".activation_scale") == nullptr) {
      fault(copy, "has static input scales, but ", Quote(module + ".input_scale"), " is missing");
    }
    const absl::StatusOr<StoredScales> scales = StoredScales::Find(converted, declared, copy);
    if (scales.ok()) {
      known.insert(scales->tensor->name);
      audit.pairs.push_back({original, &copy, *scales});
    } else {
      audit.problems.emplace_back(scales.status().message());
    }
  };
  for (const Weight& original : originals) {
    known.insert(original.name);
    if (const Stored* copy = converted.Find(original.name)) {
      check(original, *copy);
    } else if (!IsOptional(source, original.name)) {
      fault(original, "is missing");
    }
  }
  for (const auto& [name, tensor] : converted.tensors) {
    if (!known.contains(name) && !IsQuantizerState(name) && !IsOptional(source, name)) {
      fault(tensor, "is not in the source, and is no scale that config.json calls for");
    }
  }
  return audit;
}

}  // namespace fp8d::cli
