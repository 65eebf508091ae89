#ifndef FP8D_CLIENT_CLI_PROFILE_TRAINEE_H_
#define FP8D_CLIENT_CLI_PROFILE_TRAINEE_H_

#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/profile/step_times.h"
#include "client/cli/profile/workload.h"
#include "fp8d/client.h"

namespace fp8d::cli {

// A workload's layers under one recipe. Trainees of different recipes can share a workload.
class Trainee {
 public:
  // `workload` must outlive the result.
  static absl::StatusOr<Trainee> Create(const client::Session& session, const Workload& workload,
                                        const client::LinearOptions& options);

  // Sets the weights again, untimed, so that the passes have to cast them as after an optimizer's
  // update. Then times a forward and a backward pass.
  absl::StatusOr<StepTimes> Step() const;

 private:
  struct Layer {
    client::Linear linear;
    const Workload::Layer* data;
  };

  Trainee(const Workload& workload, std::vector<Layer> layers, client::Block block)
      : workload_(&workload), layers_(std::move(layers)), block_(std::move(block)) {}

  const Workload* workload_;
  std::vector<Layer> layers_;
  client::Block block_;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_PROFILE_TRAINEE_H_
