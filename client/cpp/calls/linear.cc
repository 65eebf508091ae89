#include "fp8d/linear.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/calls/call.h"
#include "client/cpp/calls/chain.h"
#include "client/cpp/calls/layers.h"
#include "client/cpp/recovery/session_failover.h"

namespace fp8d::client {

using internal::Call;
using internal::Chain;
using internal::Layers;
using internal::ReceiveIfAny;
using internal::ServerBinding;
using internal::Stub;
using internal::TensorCodec;

Linear::Linear(std::shared_ptr<internal::SessionFailover> session, const LayerInfo& info)
    : session_(std::move(session)),
      name_(info.name),
      in_features_(info.in_features),
      out_features_(info.out_features),
      has_bias_(info.has_bias),
      experts_(info.experts) {}

absl::StatusOr<ForwardResult> Linear::Forward(const Operand& input,
                                              const ForwardOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const Chain chain, Chain::Of(session_, {*this}));
  return internal::Forward(chain, input, options);
}

absl::StatusOr<BackwardResult> Linear::Backward(Handle& handle, const Operand& grad_output,
                                                const BackwardOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const Chain chain, Chain::Of(session_, {*this}));
  return internal::Backward(chain, handle, grad_output, options);
}

absl::StatusOr<AccumulatedGradients> Linear::FetchGradients(const FetchOptions& options) const {
  return session_->Run([&](ServerBinding& binding) -> absl::StatusOr<AccumulatedGradients> {
    internal::RecoveryState& recovery_state = session_->recovery_state();
    ABSL_RETURN_IF_ERROR(recovery_state.CheckSums(name_, binding.channel()->epoch()));
    Layers layers(recovery_state, binding);
    ABSL_RETURN_IF_ERROR(layers.Restore(name_));
    const uint64_t resends = binding.channel()->resends();
    absl::StatusOr<AccumulatedGradients> sums = layers.Fetch(*this, options);
    if (sums.ok() && !options.keep) recovery_state.SetSums(name_, "");
    // A try whose answer was lost with the server may have taken the sums, whoever added to them.
    const bool taken = !options.keep && internal::IsDisplaced(sums.status()) &&
                       binding.channel()->resends() != resends;
    if (taken || NeedsRestartStep(sums.status())) recovery_state.LoseSums(name_);
    return sums;
  });
}

absl::StatusOr<StoredWeights> Linear::GetWeights() const {
  return session_->Run([&](ServerBinding& binding) -> absl::StatusOr<StoredWeights> {
    ABSL_RETURN_IF_ERROR(Layers(session_->recovery_state(), binding).Restore(name_));
    v1::GetWeightsRequest request;
    request.set_layer(name_);
    Call call(binding);
    // Only the server knows their types, so this allows for the widest.
    call.Expect({DType::kFp32, internal::WeightShape(experts_, out_features_, in_features_)},
                [&] { return request.mutable_weight_to(); });
    if (has_bias_) call.ExpectInline({DType::kFp32, {out_features_}});
    StoredWeights result;
    ABSL_RETURN_IF_ERROR(call.Make(
        &Stub::GetWeights, request, [&](const auto& response, TensorCodec& codec) -> absl::Status {
          result.version = response.layer().weight_version();
          ABSL_RETURN_IF_ERROR(ReceiveIfAny(response.weight(), codec, result.weight));
          return ReceiveIfAny(response.bias(), codec, result.bias);
        }));
    return result;
  });
}

absl::StatusOr<uint64_t> Linear::SetWeights(const Weights& weights) const {
  return session_->Run([&](ServerBinding& binding) {
    return Layers(session_->recovery_state(), binding).SetWeights(name_, weights);
  });
}

absl::Status Linear::Delete() const {
  return session_->Run([&](ServerBinding& binding) {
    return Layers(session_->recovery_state(), binding).Delete(name_);
  });
}

}  // namespace fp8d::client
