#include "fp8d/linear.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/connection.h"
#include "client/cpp/transport.h"
#include "client/cpp/wire.h"

namespace fp8d::client {

using internal::Cost;
using internal::Strides;
using internal::Stub;
using internal::Transfer;

Linear::Linear(std::shared_ptr<internal::SessionState> session, const LayerInfo& info)
    : session_(std::move(session)),
      name_(info.name),
      in_features_(info.in_features),
      out_features_(info.out_features) {}

absl::StatusOr<ForwardResult> Linear::Forward(const TensorView& input,
                                              const ForwardOptions& options) const {
  const DType output_dtype = options.output_dtype.value_or(input.dtype);
  Shape output_shape = input.shape;
  if (!output_shape.empty()) output_shape.pop_back();
  output_shape.push_back(out_features_);
  Cost cost{.request = {.fixed = name_.size()}};
  ABSL_RETURN_IF_ERROR(cost.AddInput("input", input));
  ABSL_RETURN_IF_ERROR(cost.response.AddPayload(output_shape, ElementSize(output_dtype)));

  internal::Connection& connection = *session_->connection;
  ForwardResult result;
  ABSL_RETURN_IF_ERROR(
      internal::OneCall(connection, session_->id, cost, [&](Transfer& transfer) -> absl::Status {
        v1::ForwardRequest request;
        request.set_session_id(session_->id);
        request.set_step(session_->step);
        request.set_layer(name_);
        request.set_output_dtype(internal::ToProto(output_dtype));
        request.set_read_only(!options.record);
        ABSL_RETURN_IF_ERROR(
            transfer.Send(input, Strides::kRowsOrColumns, *request.mutable_input()));
        ABSL_RETURN_IF_ERROR(transfer.Expect(output_shape, ElementSize(output_dtype),
                                             [&] { return request.mutable_output_to(); }));
        ABSL_ASSIGN_OR_RETURN(const auto response, connection.Call(&Stub::Forward, request));
        ABSL_ASSIGN_OR_RETURN(result.output, transfer.Receive(response.output()));
        result.nonfinite = response.nonfinite();
        result.clipped = response.clipped();
        return absl::OkStatus();
      }));
  return result;
}

absl::StatusOr<uint64_t> Linear::SetWeights(const Weights& weights) const {
  Cost cost{.request = {.fixed = name_.size()}};
  ABSL_RETURN_IF_ERROR(cost.AddInput("weight", weights.weight));
  ABSL_RETURN_IF_ERROR(cost.AddInput("bias", weights.bias));

  internal::Connection& connection = *session_->connection;
  uint64_t version = 0;
  ABSL_RETURN_IF_ERROR(
      internal::OneCall(connection, session_->id, cost, [&](Transfer& transfer) -> absl::Status {
        v1::SetWeightsRequest request;
        request.set_session_id(session_->id);
        request.set_layer(name_);
        if (weights.bias) {
          ABSL_RETURN_IF_ERROR(
              transfer.Send(*weights.bias, Strides::kContiguous, *request.mutable_bias()));
        }
        if (weights.weight) {
          ABSL_RETURN_IF_ERROR(
              transfer.Send(*weights.weight, Strides::kRowsOrColumns, *request.mutable_weight()));
        }
        ABSL_ASSIGN_OR_RETURN(const auto response, connection.Call(&Stub::SetWeights, request));
        version = response.layer().weight_version();
        return absl::OkStatus();
      }));
  return version;
}

absl::Status Linear::Delete() const {
  v1::DeleteLayerRequest request;
  request.set_session_id(session_->id);
  request.set_layer(name_);
  return session_->connection->Call(&Stub::DeleteLayer, request).status();
}

}  // namespace fp8d::client
