#ifndef FP8D_BLOCK_H_
#define FP8D_BLOCK_H_

#include <memory>
#include <optional>
#include <variant>

#include "absl/status/statusor.h"
#include "fp8d/linear.h"
#include "fp8d/pass.h"
#include "fp8d/quantize.h"
#include "fp8d/server_tensor.h"

namespace fp8d::client {

namespace internal {
struct Chain;
}

// norm(x) * weight + bias, along rows.
struct NormStage {
  NormKind kind = NormKind::kLayer;
  float eps = 1e-5F;
  // Both [columns]. Each forward pass reads them, so a view must last as long as the block.
  std::optional<Operand> weight;
  std::optional<Operand> bias;
  // First adds to x what the block's previous norm normalized: the residual stream.
  bool add_residual = false;
};

// silu(gate) * up, where each row is the gate and then `up`. The result is half as wide.
struct SwiGluStage {};

using Stage = std::variant<Linear, NormStage, SwiGluStage>;

// A chain of stages that takes one round trip each way; made by Session. What passes between them
// stays on the device, in the input's type. A norm or SwiGLU is fused into the cast of the layer
// after it, and its backward pass into the cast of the layer before it. Copyable and thread-safe.
class Block {
 public:
  absl::StatusOr<ForwardResult> Forward(const Operand& input,
                                        const ForwardOptions& options = {}) const;

  // As Linear::Backward. Unless the last stage is a layer, `grad_output` has the input's type.
  absl::StatusOr<BackwardResult> Backward(Handle& handle, const Operand& grad_output,
                                          const BackwardOptions& options = {}) const;

 private:
  friend class Session;
  explicit Block(std::shared_ptr<const internal::Chain> chain);

  std::shared_ptr<const internal::Chain> chain_;
};

}  // namespace fp8d::client

#endif  // FP8D_BLOCK_H_
