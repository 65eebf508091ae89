// The calls that take a batch, for Client and Session alike.

#ifndef FP8D_CLIENT_CPP_CASTS_H_
#define FP8D_CLIENT_CPP_CASTS_H_

#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/origin.h"
#include "fp8d/quantize.h"
#include "fp8d/session.h"

namespace fp8d::client::internal {

absl::StatusOr<std::vector<QuantizedTensor>> Quantize(Origin& origin, uint64_t step,
                                                      absl::Span<const QuantizeItem> items);

absl::StatusOr<std::vector<Tensor>> Dequantize(Origin& origin,
                                               absl::Span<const DequantizeItem> items);

absl::StatusOr<std::vector<TensorScale>> ComputeScales(Origin& origin,
                                                       absl::Span<const TensorView> tensors,
                                                       const ScaleOptions& options);

// Returns how many were dropped.
absl::StatusOr<uint64_t> Observe(Origin& origin, uint64_t step,
                                 absl::Span<const Observation> observations);

// The result of a batch of one.
template <typename T>
absl::StatusOr<T> Only(absl::StatusOr<std::vector<T>> results) {
  if (!results.ok()) return std::move(results).status();
  return std::move(results->front());
}

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CASTS_H_
