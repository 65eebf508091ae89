// fp8ctl's subcommands. Each prints to stdout only once it has succeeded.

#ifndef FP8D_CLIENT_CLI_COMMANDS_COMMANDS_H_
#define FP8D_CLIENT_CLI_COMMANDS_COMMANDS_H_

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/commands/endpoint.h"
#include "client/cli/files/contents.h"
#include "client/cli/profile/workload.h"
#include "fp8d/info.h"
#include "fp8d/quantize.h"

namespace fp8d::cli {

absl::Status RunInfo(const GlobalOptions& global);
absl::Status RunHealth(const GlobalOptions& global);

struct SessionsArgs {
  // Absent to list all sessions.
  std::optional<std::string> id;
  // Empty for all of the session's slots.
  std::vector<std::string> slots;
};

absl::Status RunSessions(const GlobalOptions& global, const SessionsArgs& args);

struct QuantizeArgs {
  std::string input;
  // RunCompare() writes nothing.
  std::string output;
  // If absent, RunQuantize() takes the default and RunCompare() tries them all.
  std::optional<client::Format> format;
  std::optional<client::Granularity> granularity;
  bool pow2 = false;
};

absl::Status RunQuantize(const GlobalOptions& global, const QuantizeArgs& args);
absl::Status RunCompare(const GlobalOptions& global, const QuantizeArgs& args);

struct DequantizeArgs {
  std::string input;
  std::string output;
  // Null restores each tensor's original type.
  const ElementType* type = nullptr;
};

absl::Status RunDequantize(const GlobalOptions& global, const DequantizeArgs& args);

absl::Status RunConvert(const GlobalOptions& global, const ConvertArgs& given);
// Prints its report also when it fails for the problems that it lists there.
absl::Status RunVerify(const GlobalOptions& global, const VerifyArgs& args);

struct ProfileArgs {
  Model model = Model::kLinear;
  client::Recipe recipe = client::Recipe::kDelayed;
  client::LayerOptions options;
  // Their defaults depend on the device.
  std::optional<int64_t> tokens;
  std::optional<int64_t> width;
  std::optional<int64_t> hidden;
  int steps = 20;
  std::optional<std::string> trace;
};

absl::Status RunProfile(const GlobalOptions& global, const ProfileArgs& args);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_COMMANDS_COMMANDS_H_
