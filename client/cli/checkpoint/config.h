// A checkpoint's JSON files, and the quantization_config that loaders go by.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_CONFIG_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_CONFIG_H_

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/files/contents.h"
#include "client/cli/files/json.h"
#include "fp8d/tensor.h"

namespace fp8d::cli {

inline constexpr char kConfigName[] = "config.json";
inline constexpr char kIndexName[] = "model.safetensors.index.json";
inline constexpr char kQuantizationKey[] = "quantization_config";
inline constexpr int64_t kBlockSide = 128;
inline constexpr int64_t kMxGroup = 32;

// Python's Infinity and NaN, which are not JSON, survive the two.
absl::StatusOr<Json> ParseConfig(std::string_view text);
std::string DumpConfig(const Json& config);

// The value at `key`; null if there is none, or if `object` is no object.
const Json& Field(const Json& object, const char* key);
// A positive whole number of the model or of its text_config; 0 if there is none.
int64_t ModelSize(const Json& config, const char* key);

// The type that loaders give the model; bf16 if the config names no wide one.
client::DType ModelDType(const Json& config);
// Takes out all that a quantizer has put in.
void EraseQuantization(Json& config);
// In place of each type that it names.
void DeclareBf16(Json& config);

// The values that share a scale. A side of 0 spans the matrix.
struct Grouping {
  int64_t rows;
  int64_t cols;
};

// The next four are for the FP8 schemes.
Grouping GroupingOf(Scheme scheme);
std::string_view ScaleSuffix(Scheme scheme);
const ElementType* ScaleType(Scheme scheme, client::DType weight);
Json QuantizationConfig(Scheme scheme, const std::vector<std::string>& ignored);

// What a config says of the FP8 weights beside it, whichever tool wrote it.
struct Declared {
  static Declared Of(const Json& config);

  // Absent if it has no such settings.
  std::optional<std::string> method;
  // A weight has one of these, and its scales one of these suffixes.
  std::vector<Grouping> groupings;
  std::vector<std::string_view> suffixes;
  // Whether every linear layer that `ignored` does not name is loaded as FP8.
  bool covers_all = false;
  std::vector<std::string> ignored;
  // Whether each FP8 layer needs a stored scale for its input.
  bool static_inputs = false;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_CONFIG_H_
