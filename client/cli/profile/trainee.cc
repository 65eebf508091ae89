#include "client/cli/profile/trainee.h"

#include <string>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"

namespace fp8d::cli {

absl::StatusOr<Trainee> Trainee::Create(const client::Session& session, const Workload& workload,
                                        const client::LinearOptions& options) {
  std::vector<Layer> layers;
  std::vector<client::Stage> stages;
  for (const auto& stage : workload.stages) {
    if (const auto* layer = std::get_if<Workload::Layer>(&stage)) {
      const std::string name = absl::StrCat(client::Name(options.recipe), ".", layer->name);
      ABSL_ASSIGN_OR_RETURN(const auto linear, session.CreateLinear(name, layer->weight, options));
      layers.push_back({linear, layer});
      stages.emplace_back(linear);
    } else if (const auto* norm = std::get_if<client::NormStage>(&stage)) {
      stages.emplace_back(*norm);
    } else {
      stages.emplace_back(client::SwiGluStage{});
    }
  }
  ABSL_ASSIGN_OR_RETURN(client::Block block, session.CreateBlock(stages));
  return Trainee(workload, std::move(layers), std::move(block));
}

absl::StatusOr<StepTimes> Trainee::Step() const {
  client::BackwardOptions backward_options{.grad_input_to = workload_->grad_input, .timing = true};
  for (const auto& [linear, data] : layers_) {
    ABSL_RETURN_IF_ERROR(linear.SetWeights({.weight = data->weight}).status());
    backward_options.grad_weights_to.push_back(data->grad_weight);
  }
  const absl::Time start = absl::Now();
  ABSL_ASSIGN_OR_RETURN(
      client::ForwardResult forward,
      block_.Forward(workload_->input,
                     {.keep = true, .output_to = workload_->output, .timing = true}));
  const absl::Time turn = absl::Now();
  ABSL_ASSIGN_OR_RETURN(client::BackwardResult backward,
                        block_.Backward(forward.handle, workload_->grad_output, backward_options));
  return StepTimes{{start, turn - start, *std::move(forward.timing), forward.recasts},
                   {turn, absl::Now() - turn, *std::move(backward.timing), backward.recasts}};
}

}  // namespace fp8d::cli
