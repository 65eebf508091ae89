// Which weights become FP8, and what the config must say for loaders to read them.

#ifndef FP8D_CLIENT_CLI_CONVERT_SELECTION_H_
#define FP8D_CLIENT_CLI_CONVERT_SELECTION_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/checkpoint.h"
#include "client/cli/checkpoint/model_type.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/checkpoint/weight.h"

namespace fp8d::cli {

struct Choice {
  bool is_cast() const { return reason.empty(); }

  Weight weight;
  // Why it stays wide.
  std::string_view reason;
};

struct Selection {
  // `source` must outlive the result.
  static absl::StatusOr<Selection> Of(const Checkpoint& source, const ModelType& type,
                                      const ConvertArgs& args);

  // The output's tensors, without their scales.
  std::vector<Choice> tensors;
  // The quantization_config; null under Scheme::kBf16.
  Json settings;
  std::vector<std::string> warnings;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_SELECTION_H_
