#include "client/cli/checkpoint/config.h"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "absl/strings/str_replace.h"

namespace fp8d::cli {
namespace {

// Each is parsed as a string that starts with U+0000, and so is no name or path.
constexpr std::pair<std::string_view, std::string_view> kPythonNumbers[] = {
    {"-Infinity", R"("\u0000-Infinity")"},
    {"Infinity", R"("\u0000Infinity")"},
    {"NaN", R"("\u0000NaN")"}};

constexpr const char* kSettingsKeys[] = {kQuantizationKey, "compression_config"};
constexpr const char* kDTypeKeys[] = {"dtype", "torch_dtype"};

const Json& SettingsOf(const Json& config) {
  for (const Json* part : {&config, &Field(config, "text_config")}) {
    for (const char* key : kSettingsKeys) {
      if (const Json& settings = Field(*part, key); !settings.is_null()) return settings;
    }
  }
  return Field(config, kQuantizationKey);
}

int64_t Positive(const Json& value) {
  const double number = value.is_number() ? value.get<double>() : 0;
  return number > 0 && number < 0x1p40 ? static_cast<int64_t>(number) : 0;
}

bool Is(const Json& value, std::string_view text) {
  return value.is_string() && value.get_ref<const std::string&>() == text;
}

Grouping BlockOf(const Json& sides) {
  if (!sides.is_array() || sides.size() != 2) return {kBlockSide, kBlockSide};
  return {Positive(sides[0]), Positive(sides[1])};
}

void ReadConfigGroups(const Json& groups, Declared& declared) {
  for (const Json& group : groups) {
    const Json& weights = Field(group, "weights");
    const Json& strategy = Field(weights, "strategy");
    if (Is(strategy, "tensor")) declared.groupings.push_back({0, 0});
    if (Is(strategy, "channel")) declared.groupings.push_back({1, 0});
    if (Is(strategy, "group")) {
      declared.groupings.push_back({1, Positive(Field(weights, "group_size"))});
    }
    if (Is(strategy, "block")) {
      declared.groupings.push_back(BlockOf(Field(weights, "block_structure")));
    }
    for (const Json& target : Field(group, "targets")) declared.covers_all |= Is(target, "Linear");
    const Json& dynamic = Field(Field(group, "input_activations"), "dynamic");
    declared.static_inputs = groups.size() == 1 && dynamic.is_boolean() && !dynamic.get<bool>();
  }
}

}  // namespace

absl::StatusOr<Json> ParseConfig(std::string_view text) {
  std::string json;
  for (bool in_string = false; !text.empty();) {
    const auto* number = std::ranges::find_if(kPythonNumbers, [&](const auto& entry) {
      return !in_string && text.starts_with(entry.first);
    });
    std::string_view taken = text.substr(0, in_string && text[0] == '\\' ? 2 : 1);
    if (number != std::end(kPythonNumbers)) taken = number->first;
    json += number != std::end(kPythonNumbers) ? number->second : taken;
    in_string ^= taken == "\"";
    text.remove_prefix(taken.size());
  }
  return ParseJsonObject(json);
}

std::string DumpConfig(const Json& config) {
  // ASCII, because some loaders open these files in the locale's encoding.
  std::string text = config.dump(2, ' ', /*ensure_ascii=*/true) + "\n";
  for (const auto& [number, string] : kPythonNumbers)
    absl::StrReplaceAll({{string, number}}, &text);
  return text;
}

const Json& Field(const Json& object, const char* key) {
  static const Json null;
  const auto field = object.find(key);
  return field == object.end() ? null : *field;
}

int64_t ModelSize(const Json& config, const char* key) {
  const int64_t size = Positive(Field(Field(config, "text_config"), key));
  return size != 0 ? size : Positive(Field(config, key));
}

client::DType ModelDType(const Json& config) {
  for (const Json* part : {&config, &Field(config, "text_config")}) {
    for (const char* key : kDTypeKeys) {
      if (Is(Field(*part, key), "bfloat16")) return client::DType::kBf16;
      if (Is(Field(*part, key), "float16")) return client::DType::kFp16;
      if (Is(Field(*part, key), "float32")) return client::DType::kFp32;
    }
  }
  return client::DType::kBf16;
}

void EraseQuantization(Json& config) {
  for (const char* key : kSettingsKeys) config.erase(key);
  for (const char* key : kDTypeKeys) {
    if (StringField(config, key).value_or("").starts_with("float8")) config[key] = "bfloat16";
  }
  for (Json& part : config) {
    if (part.is_object()) EraseQuantization(part);
  }
}

void DeclareBf16(Json& config) {
  for (const char* key : kDTypeKeys) {
    if (StringField(config, key).ok()) config[key] = "bfloat16";
  }
  for (Json& part : config) {
    if (part.is_object()) DeclareBf16(part);
  }
}

Grouping GroupingOf(Scheme scheme) {
  switch (scheme) {
    case Scheme::kBlock:
      return {kBlockSide, kBlockSide};
    case Scheme::kChannel:
      return {1, 0};
    case Scheme::kTensor:
      return {0, 0};
    case Scheme::kMxfp8:
      return {1, kMxGroup};
    case Scheme::kBf16:
      break;
  }
  std::abort();
}

std::string_view ScaleSuffix(Scheme scheme) {
  return scheme == Scheme::kBlock ? "_scale_inv" : "_scale";
}

const ElementType* ScaleType(Scheme scheme, client::DType weight) {
  if (scheme == Scheme::kMxfp8) return ElementType::FromName("uint8");
  // compressed-tensors needs the model's own type, and transformers casts no key that it renames.
  return ElementType::Of(scheme == Scheme::kBlock ? client::DType::kFp32 : weight);
}

Json QuantizationConfig(Scheme scheme, const std::vector<std::string>& ignored) {
  if (scheme == Scheme::kBlock) {
    return {{"quant_method", "fp8"},
            {"activation_scheme", "dynamic"},
            {"fmt", "e4m3"},
            {"weight_block_size", {kBlockSide, kBlockSide}},
            {"ignored_layers", ignored},
            {"modules_to_not_convert", ignored}};
  }
  Json weights = {{"num_bits", 8},
                  {"type", "float"},
                  {"symmetric", true},
                  {"strategy", Name(scheme)},
                  {"dynamic", false}};
  if (scheme == Scheme::kMxfp8) {
    weights.update(
        {{"strategy", "group"}, {"group_size", kMxGroup}, {"scale_dtype", "torch.uint8"}});
  }
  // The engines' kernels for experts pair tensor with tensor, and channel with token.
  Json inputs = weights;
  inputs["dynamic"] = true;
  if (scheme == Scheme::kChannel) inputs["strategy"] = "token";
  const Json group = {{"targets", {"Linear"}}, {"weights", weights}, {"input_activations", inputs}};
  return {{"quant_method", "compressed-tensors"},
          {"format", scheme == Scheme::kMxfp8 ? "mxfp8-quantized" : "float-quantized"},
          {"quantization_status", "compressed"},
          {"config_groups", {{"group_0", group}}},
          {"ignore", ignored}};
}

Declared Declared::Of(const Json& config) {
  const Json& settings = SettingsOf(config);
  const Json& method = Field(settings, "quant_method");
  Declared declared{.suffixes = {"_scale", "_scale_inv"}};
  if (!settings.is_null())
    declared.method = StringField(settings, "quant_method").value_or("unknown");
  if (Is(method, "fp8")) {
    const Json& block = Field(settings, "weight_block_size");
    declared.groupings = {block.is_null() ? Grouping{0, 0} : BlockOf(block)};
    if (!block.is_null()) declared.suffixes = {"_scale_inv"};
    declared.covers_all = true;
    declared.static_inputs = Is(Field(settings, "activation_scheme"), "static");
  } else if (Is(method, "compressed-tensors") ||
             (method.is_null() && settings.contains("config_groups"))) {
    declared.suffixes = {"_scale"};
    ReadConfigGroups(Field(settings, "config_groups"), declared);
  }
  if (declared.groupings.empty()) {
    declared.groupings = {{0, 0}, {1, 0}, {kBlockSide, kBlockSide}, {1, kMxGroup}};
  }
  for (const char* key : {"ignore", "ignored_layers", "modules_to_not_convert"}) {
    for (const Json& name : Field(settings, key)) {
      if (name.is_string()) declared.ignored.push_back(name.get<std::string>());
    }
  }
  return declared;
}

}  // namespace fp8d::cli
