// Turns the dispatcher's results into responses. Tensor bytes are shared, not copied.

#ifndef FP8D_SERVER_RPC_ENCODE_H_
#define FP8D_SERVER_RPC_ENCODE_H_

#include "fp8d/v1/service.pb.h"
#include "server/messages/operations.h"
#include "server/sessions/sessions.h"

namespace fp8d::rpc {

// Each takes the result of the operation that the response is for.
void Encode(const Result& result, v1::QuantizeResponse& response);
void Encode(const Result& result, v1::DequantizeResponse& response);
void Encode(const Result& result, v1::ComputeScalesResponse& response);
void Encode(const Result& result, v1::ObserveResponse& response);
void Encode(const Result& result, v1::StepResponse& response);
void Encode(const Result& result, v1::CreateLayerResponse& response);
void Encode(const Result& result, v1::SetWeightsResponse& response);
void Encode(const Result& result, v1::ForwardResponse& response);
void Encode(const Result& result, v1::GetWeightsResponse& response);
void Encode(const Result& result, v1::BackwardResponse& response);
void Encode(const Result& result, v1::FetchGradientsResponse& response);
void Encode(const Result& result, v1::DropHandlesResponse& response);
void Encode(const Result& result, v1::CreateBufferResponse& response);
void Encode(const Result& result, v1::ReadBufferResponse& response);

void Encode(const v1::RunRequest& request, const Outcome& outcome, v1::RunResponse& response);

void Encode(const SessionSummary& summary, v1::Session& session);
void Encode(const SessionDetail& detail, v1::GetSessionResponse& response);
void Encode(const Snapshot& snapshot, v1::SessionState& state);
void Encode(const SessionExport& exported, v1::SessionState& state);
void Encode(const Gauges& gauges, const Limits& limits, v1::GetServerInfoResponse& response);

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_ENCODE_H_
