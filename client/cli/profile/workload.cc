#include "client/cli/profile/workload.h"

#include <cmath>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/cli/profile/random_tensor.h"

namespace fp8d::cli {
namespace {

class WorkloadBuilder {
 public:
  WorkloadBuilder(const client::Session& session, const ModelSizes& sizes)
      : session_(session), sizes_(sizes), columns_(sizes.width) {}

  // The weights keep the activations' variance, as a trained layer's roughly do.
  absl::Status AddLayer(std::string name, int64_t out_features) {
    const client::Shape shape = {out_features, columns_};
    ABSL_ASSIGN_OR_RETURN(auto weight,
                          Random(shape, 0, 1 / std::sqrt(static_cast<float>(columns_))));
    ABSL_ASSIGN_OR_RETURN(auto grad_weight, session_.Allocate(client::DType::kBf16, shape));
    stages_.emplace_back(
        Workload::Layer{std::move(name), std::move(weight), std::move(grad_weight)});
    columns_ = out_features;
    return absl::OkStatus();
  }

  absl::Status AddNorm(client::NormStage norm) {
    constexpr float kSpread = 0.1F;
    ABSL_ASSIGN_OR_RETURN(norm.weight, Random({columns_}, 1, kSpread));
    if (norm.kind == client::NormKind::kLayer) {
      ABSL_ASSIGN_OR_RETURN(norm.bias, Random({columns_}, 0, kSpread));
    }
    stages_.emplace_back(std::move(norm));
    return absl::OkStatus();
  }

  void AddSwiGlu() {
    stages_.emplace_back(client::SwiGluStage{});
    columns_ /= 2;
  }

  absl::StatusOr<Workload> Finish() {
    const client::Shape in = {sizes_.tokens, sizes_.width};
    const client::Shape out = {sizes_.tokens, columns_};
    ABSL_ASSIGN_OR_RETURN(auto grad_input, session_.Allocate(client::DType::kBf16, in));
    ABSL_ASSIGN_OR_RETURN(auto output, session_.Allocate(client::DType::kBf16, out));
    ABSL_ASSIGN_OR_RETURN(auto input, Random(in, 0, 1));
    ABSL_ASSIGN_OR_RETURN(auto grad_output, Random(out, 0, 1));
    return Workload{std::move(stages_), std::move(input), std::move(grad_input), std::move(output),
                    std::move(grad_output)};
  }

 private:
  absl::StatusOr<client::ServerTensor> Random(const client::Shape& shape, float mean,
                                              float deviation) {
    // The server's limits are met first, before this process fills as much memory.
    ABSL_ASSIGN_OR_RETURN(auto tensor, session_.Allocate(client::DType::kBf16, shape));
    ABSL_ASSIGN_OR_RETURN(const client::Tensor values,
                          RandomNormal(shape, mean, deviation, random_));
    ABSL_RETURN_IF_ERROR(tensor.Write(values.view()));
    return tensor;
  }

  const client::Session& session_;
  const ModelSizes sizes_;
  // Of the last stage's output.
  int64_t columns_;
  // NOLINTNEXTLINE(bugprone-random-generator-seed): every run is to see the same values.
  std::mt19937 random_{1};
  decltype(Workload::stages) stages_;
};

}  // namespace

std::string_view Name(Model model) {
  constexpr std::string_view kNames[] = {"linear", "ln_linear", "norm_ffn_norm"};
  return kNames[static_cast<int>(model)];
}

absl::StatusOr<Workload> Workload::Create(const client::Session& session, Model model,
                                          const ModelSizes& sizes) {
  WorkloadBuilder builder(session, sizes);
  switch (model) {
    case Model::kLnLinear:
      ABSL_RETURN_IF_ERROR(builder.AddNorm({.kind = client::NormKind::kLayer}));
      [[fallthrough]];
    case Model::kLinear:
      ABSL_RETURN_IF_ERROR(builder.AddLayer("fc", sizes.hidden));
      break;
    case Model::kNormFfnNorm:
      ABSL_RETURN_IF_ERROR(builder.AddNorm({.kind = client::NormKind::kRms}));
      ABSL_RETURN_IF_ERROR(builder.AddLayer("w13", 2 * sizes.hidden));
      builder.AddSwiGlu();
      ABSL_RETURN_IF_ERROR(builder.AddLayer("w2", sizes.width));
      ABSL_RETURN_IF_ERROR(builder.AddNorm({.kind = client::NormKind::kRms, .add_residual = true}));
      break;
  }
  return builder.Finish();
}

}  // namespace fp8d::cli
