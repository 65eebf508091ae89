#ifndef FP8D_CLIENT_CLI_OUTPUT_PROFILE_REPORT_H_
#define FP8D_CLIENT_CLI_OUTPUT_PROFILE_REPORT_H_

#include <vector>

#include "client/cli/profile/step_times.h"
#include "client/cli/profile/workload.h"
#include "fp8d/info.h"

namespace fp8d::cli {

struct Profile {
  Model model = Model::kLinear;
  ModelSizes sizes;
  client::DeviceInfo device;
  // As the server applies them to the recipe's layers.
  client::LayerOptions options;
  // The recipe's first and bf16's last. They are one if the recipe is bf16.
  std::vector<Series> series;
};

void PrintProfile(const Profile& profile, bool json);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_OUTPUT_PROFILE_REPORT_H_
