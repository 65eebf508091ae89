// Conversions between the public types and their messages, for everything but tensors' bytes.

#ifndef FP8D_CLIENT_CPP_TENSORS_WIRE_H_
#define FP8D_CLIENT_CPP_TENSORS_WIRE_H_

#include <cstddef>

#include "absl/status/status.h"
#include "fp8d/experts.h"
#include "fp8d/info.h"
#include "fp8d/pass.h"
#include "fp8d/quantize.h"
#include "fp8d/v1/service.pb.h"

namespace fp8d::client::internal {

// The public enumerators have the numbers of the wire's.
inline v1::Activation ToProto(Activation value) { return static_cast<v1::Activation>(value); }
inline v1::DataType ToProto(DType value) { return static_cast<v1::DataType>(value); }
inline v1::Format ToProto(Format value) { return static_cast<v1::Format>(value); }
inline v1::Granularity ToProto(Granularity value) { return static_cast<v1::Granularity>(value); }
inline v1::Layout ToProto(Layout value) { return static_cast<v1::Layout>(value); }
inline v1::NormKind ToProto(NormKind value) { return static_cast<v1::NormKind>(value); }
inline v1::Recipe ToProto(Recipe value) { return static_cast<v1::Recipe>(value); }
inline v1::Scaling ToProto(Scaling value) { return static_cast<v1::Scaling>(value); }
inline v1::WeightGradient ToProto(WeightGradient value) {
  return static_cast<v1::WeightGradient>(value);
}

v1::ScalingOptions ToProto(const ScalingOptions& options);
v1::LayerOptions ToProto(const LayerOptions& options);

ServerInfo FromProto(const v1::GetServerInfoResponse& proto);
OperandHealth FromProto(const v1::OperandHealth& proto);
SessionInfo FromProto(const v1::Session& proto);
LayerInfo FromProto(const v1::Layer& proto);
SessionDetails FromProto(const v1::GetSessionResponse& proto);
Timing FromProto(const v1::Timing& proto);

absl::Status CheckResultCount(int got, size_t expected);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TENSORS_WIRE_H_
