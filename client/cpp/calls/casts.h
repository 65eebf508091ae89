// The calls that take a batch, for Client and Session alike.

#ifndef FP8D_CLIENT_CPP_CALLS_CASTS_H_
#define FP8D_CLIENT_CPP_CALLS_CASTS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/transport/server_binding.h"
#include "fp8d/quantize.h"
#include "fp8d/session.h"

namespace fp8d::client::internal {

absl::StatusOr<std::vector<QuantizedTensor>> Quantize(ServerBinding& binding, uint64_t step,
                                                      absl::Span<const QuantizeItem> items);

absl::StatusOr<std::vector<Tensor>> Dequantize(ServerBinding& binding,
                                               absl::Span<const DequantizeItem> items);

absl::StatusOr<std::vector<TensorScale>> ComputeScales(ServerBinding& binding,
                                                       absl::Span<const TensorView> tensors,
                                                       const ScaleOptions& options);

// The result of a batch of one.
template <typename T>
absl::StatusOr<T> Only(absl::StatusOr<std::vector<T>> results) {
  if (!results.ok()) return std::move(results).status();
  return std::move(results->front());
}

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CALLS_CASTS_H_
