// The models that `profile` runs.

#ifndef FP8D_CLIENT_CLI_PROFILE_WORKLOAD_H_
#define FP8D_CLIENT_CLI_PROFILE_WORKLOAD_H_

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "fp8d/client.h"

namespace fp8d::cli {

enum class Model { kLinear, kLnLinear, kNormFfnNorm };

inline constexpr std::array kModels = {Model::kLinear, Model::kLnLinear, Model::kNormFfnNorm};

// As in "ln_linear".
std::string_view Name(Model model);

struct ModelSizes {
  int64_t tokens = 0;
  int64_t width = 0;
  int64_t hidden = 0;
};

// A model's random operands, and room for its results, all on the server.
struct Workload {
  struct Layer {
    std::string name;
    client::ServerTensor weight;
    client::ServerTensor grad_weight;
  };

  // The same sizes always give the same values.
  static absl::StatusOr<Workload> Create(const client::Session& session, Model model,
                                         const ModelSizes& sizes);

  std::vector<std::variant<Layer, client::NormStage, client::SwiGluStage>> stages;
  client::ServerTensor input;
  client::ServerTensor grad_input;
  client::ServerTensor output;
  client::ServerTensor grad_output;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_PROFILE_WORKLOAD_H_
