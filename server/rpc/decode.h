// Turns requests into the dispatcher's plain types. This checks what only the wire form can get
// wrong: unknown enum values and missing messages. Screen() has bounded the counts.

#ifndef FP8D_SERVER_RPC_DECODE_H_
#define FP8D_SERVER_RPC_DECODE_H_

#include "absl/status/statusor.h"
#include "core/snapshot.h"
#include "fp8d/v1/buffer.pb.h"
#include "fp8d/v1/run.pb.h"
#include "server/base/limits.h"
#include "server/messages/layer_record.h"
#include "server/messages/operations.h"

namespace fp8d::rpc {

absl::StatusOr<op::Quantize> Decode(const v1::QuantizeRequest& request);
absl::StatusOr<op::Dequantize> Decode(const v1::DequantizeRequest& request);
absl::StatusOr<op::ComputeScales> Decode(const v1::ComputeScalesRequest& request);
absl::StatusOr<op::Observe> Decode(const v1::ObserveRequest& request);
absl::StatusOr<op::Report> Decode(const v1::ReportRequest& request);
absl::StatusOr<op::Step> Decode(const v1::StepRequest& request);
absl::StatusOr<op::CreateLayer> Decode(const v1::CreateLayerRequest& request);
absl::StatusOr<op::SetWeights> Decode(const v1::SetWeightsRequest& request);
absl::StatusOr<op::DeleteLayer> Decode(const v1::DeleteLayerRequest& request);
absl::StatusOr<op::Forward> Decode(const v1::ForwardRequest& request);
absl::StatusOr<op::GetWeights> Decode(const v1::GetWeightsRequest& request);
absl::StatusOr<op::Backward> Decode(const v1::BackwardRequest& request);
absl::StatusOr<op::FetchGradients> Decode(const v1::FetchGradientsRequest& request);
absl::StatusOr<op::DropHandles> Decode(const v1::DropHandlesRequest& request);
absl::StatusOr<op::CreateBuffer> Decode(const v1::CreateBufferRequest& request);
absl::StatusOr<op::WriteBuffer> Decode(const v1::WriteBufferRequest& request);
absl::StatusOr<op::ReadBuffer> Decode(const v1::ReadBufferRequest& request);
absl::StatusOr<op::DeleteBuffer> Decode(const v1::DeleteBufferRequest& request);
absl::StatusOr<std::vector<Operation>> Decode(const v1::RunRequest& request);

// Call::digest for a Run: of its operations before the final Step, or 0 if there are none. The
// session's id is left out, so that a retry is still known after an export and an import.
uint32_t DigestOf(const v1::RunRequest& request);

absl::StatusOr<ScalingOptions> Decode(const v1::ScalingOptions& options);
absl::StatusOr<Snapshot> Decode(const v1::SessionState& state);
absl::StatusOr<LayerRecords> DecodeLayerRecords(const v1::SessionState& state,
                                                const Limits& limits);

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_DECODE_H_
