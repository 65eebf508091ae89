#ifndef FP8D_LINEAR_H_
#define FP8D_LINEAR_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "fp8d/info.h"
#include "fp8d/pass.h"
#include "fp8d/server_tensor.h"
#include "fp8d/tensor.h"

namespace fp8d::client {

struct LinearOptions {
  // [out_features].
  std::optional<Operand> bias;
  Recipe recipe = Recipe::kDelayed;
  LayerOptions options;
};

// What is absent stays as it is.
struct Weights {
  std::optional<Operand> weight;
  std::optional<Operand> bias;
};

// In the types that they were given in.
struct StoredWeights : Parameters {
  uint64_t version = 0;
};

struct FetchOptions {
  DType dtype = DType::kFp32;
  // Leaves the sums as they are.
  bool keep = false;
  // Where dW is wanted; absent for the host.
  std::optional<Gpu> gpu;
};

struct AccumulatedGradients : Parameters {
  // The backward passes that were added up.
  uint64_t count = 0;
};

// Refers to a layer Y = X * W^T + b whose weights stay on the server. The session owns the layer:
// destroying this object frees nothing, and once the session has ended, calls give NOT_FOUND.
// Copyable and thread-safe.
class Linear {
 public:
  const std::string& name() const { return name_; }
  int64_t in_features() const { return in_features_; }
  int64_t out_features() const { return out_features_; }
  bool has_bias() const { return has_bias_; }
  // Above 0 for a stack, which runs only in Experts.
  int64_t experts() const { return experts_; }

  // `input` is [..., in_features] and may have no rows.
  absl::StatusOr<ForwardResult> Forward(const Operand& input,
                                        const ForwardOptions& options = {}) const;

  // `handle` is from this layer's Forward(), and success leaves it empty. FAILED_PRECONDITION if
  // the weight has been set since.
  absl::StatusOr<BackwardResult> Backward(Handle& handle, const Operand& grad_output,
                                          const BackwardOptions& options = {}) const;

  // Reads the sums of WeightGradient::kAccumulate, and starts them again from zero.
  absl::StatusOr<AccumulatedGradients> FetchGradients(const FetchOptions& options = {}) const;

  absl::StatusOr<StoredWeights> GetWeights() const;
  // Returns the new weight version.
  absl::StatusOr<uint64_t> SetWeights(const Weights& weights) const;

  // Frees the layer on the server. Its scaling slots stay.
  absl::Status Delete() const;

 private:
  friend class Session;
  Linear(std::shared_ptr<internal::SessionFailover> session, const LayerInfo& info);

  std::shared_ptr<internal::SessionFailover> session_;
  std::string name_;
  int64_t in_features_;
  int64_t out_features_;
  bool has_bias_;
  int64_t experts_;
};

}  // namespace fp8d::client

#endif  // FP8D_LINEAR_H_
