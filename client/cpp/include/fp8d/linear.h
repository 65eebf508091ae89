#ifndef FP8D_LINEAR_H_
#define FP8D_LINEAR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "fp8d/info.h"
#include "fp8d/tensor.h"

namespace fp8d::client {

namespace internal {
struct SessionState;
}

struct LinearOptions {
  // [out_features].
  std::optional<TensorView> bias;
  Recipe recipe = Recipe::kDelayed;
};

// What is absent stays as it is.
struct Weights {
  std::optional<TensorView> weight;
  std::optional<TensorView> bias;
};

struct ForwardOptions {
  // The input's type if absent.
  std::optional<DType> output_dtype;
  // False for evaluation: uses the slots' scales and leaves no trace.
  bool record = true;
};

struct ForwardResult {
  // [..., out_features].
  Tensor output;
  // Both count over the operands that this call cast.
  uint64_t nonfinite = 0;
  uint64_t clipped = 0;
};

// A handle to a layer Y = X * W^T + b whose weights stay on the server. The session owns the layer:
// destroying a handle frees nothing, and once the session has ended, calls give NOT_FOUND.
// Copyable and thread-safe.
class Linear {
 public:
  const std::string& name() const { return name_; }
  int64_t in_features() const { return in_features_; }
  int64_t out_features() const { return out_features_; }

  // `input` is [..., in_features] and may have no rows.
  absl::StatusOr<ForwardResult> Forward(const TensorView& input,
                                        const ForwardOptions& options = {}) const;

  // Returns the new weight version.
  absl::StatusOr<uint64_t> SetWeights(const Weights& weights) const;

  // Frees the layer on the server. Its scaling slots stay.
  absl::Status Delete() const;

 private:
  friend class Session;
  Linear(std::shared_ptr<internal::SessionState> session, const LayerInfo& info);

  std::shared_ptr<internal::SessionState> session_;
  std::string name_;
  int64_t in_features_;
  int64_t out_features_;
};

}  // namespace fp8d::client

#endif  // FP8D_LINEAR_H_
