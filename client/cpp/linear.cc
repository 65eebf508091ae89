#include "fp8d/linear.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/call.h"
#include "client/cpp/chain.h"
#include "client/cpp/connection.h"
#include "client/cpp/wire.h"

namespace fp8d::client {

using internal::Call;
using internal::Chain;
using internal::ReceiveIfAny;
using internal::Strides;
using internal::Stub;
using internal::Transfer;

Linear::Linear(std::shared_ptr<internal::SessionState> session, const LayerInfo& info)
    : session_(std::move(session)),
      name_(info.name),
      in_features_(info.in_features),
      out_features_(info.out_features),
      has_bias_(info.has_bias) {}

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
  v1::FetchGradientsRequest request;
  request.set_layer(name_);
  request.set_dtype(internal::ToProto(options.dtype));
  request.set_keep(options.keep);
  Call call(*session_);
  call.Expect(
      {options.dtype, {out_features_, in_features_}},
      [&] { return request.mutable_grad_weight_to(); }, options.gpu);
  if (has_bias_) call.ExpectInline({options.dtype, {out_features_}});
  AccumulatedGradients result;
  ABSL_RETURN_IF_ERROR(call.Make(&Stub::FetchGradients, request,
                                 [&](const auto& response, Transfer& transfer) -> absl::Status {
                                   result.count = response.count();
                                   ABSL_RETURN_IF_ERROR(ReceiveIfAny(response.grad_weight(),
                                                                     transfer, result.weight,
                                                                     options.gpu));
                                   return ReceiveIfAny(response.grad_bias(), transfer, result.bias);
                                 }));
  return result;
}

absl::StatusOr<StoredWeights> Linear::GetWeights() const {
  v1::GetWeightsRequest request;
  request.set_layer(name_);
  Call call(*session_);
  // Only the server knows their types, so this allows for the widest.
  call.Expect({DType::kFp32, {out_features_, in_features_}},
              [&] { return request.mutable_weight_to(); });
  if (has_bias_) call.ExpectInline({DType::kFp32, {out_features_}});
  StoredWeights result;
  ABSL_RETURN_IF_ERROR(call.Make(
      &Stub::GetWeights, request, [&](const auto& response, Transfer& transfer) -> absl::Status {
        result.version = response.layer().weight_version();
        ABSL_RETURN_IF_ERROR(ReceiveIfAny(response.weight(), transfer, result.weight));
        return ReceiveIfAny(response.bias(), transfer, result.bias);
      }));
  return result;
}

absl::StatusOr<uint64_t> Linear::SetWeights(const Weights& weights) const {
  v1::SetWeightsRequest request;
  request.set_layer(name_);
  Call call(*session_);
  if (weights.bias) call.Send("bias", *weights.bias, Strides::kContiguous, *request.mutable_bias());
  if (weights.weight) {
    call.Send("weight", *weights.weight, Strides::kRowsOrColumns, *request.mutable_weight());
  }
  ABSL_ASSIGN_OR_RETURN(const auto response, call.Make(&Stub::SetWeights, request));
  return response.layer().weight_version();
}

absl::Status Linear::Delete() const {
  v1::DeleteLayerRequest request;
  request.set_session_id(session_->id);
  request.set_layer(name_);
  return session_->connection->Call(&Stub::DeleteLayer, request).status();
}

}  // namespace fp8d::client
