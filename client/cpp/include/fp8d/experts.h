#ifndef FP8D_EXPERTS_H_
#define FP8D_EXPERTS_H_

#include <cstdint>
#include <memory>
#include <span>

#include "absl/status/statusor.h"
#include "fp8d/pass.h"
#include "fp8d/server_tensor.h"

namespace fp8d::client {

namespace internal {
struct Chain;
}

enum class Activation { kSilu = 1, kGelu, kGeluTanh };

// A mixture of experts; made by Session. A token x that has chosen the experts e, with the router's
// weights w, gives the sum of down_e(w * f(gate_e(x)) * up_e(x)). Copyable and thread-safe.
class Experts {
 public:
  // `input` is [..., width] and `router_weights` is [..., top_k]. `choices` lies on the host, and
  // has an expert's number for each of those weights, in row-major order.
  absl::StatusOr<ForwardResult> Forward(const Operand& input, std::span<const int64_t> choices,
                                        const Operand& router_weights,
                                        const ForwardOptions& options = {}) const;

  // As Linear::Backward, without WeightGradient::kAccumulate. The result's `gradients` are those of
  // gate_up and then of down.
  absl::StatusOr<BackwardResult> Backward(Handle& handle, const Operand& grad_output,
                                          const BackwardOptions& options = {}) const;

 private:
  friend class Session;
  Experts(std::shared_ptr<const internal::Chain> chain, Activation activation);

  std::shared_ptr<const internal::Chain> chain_;
  Activation activation_;
};

}  // namespace fp8d::client

#endif  // FP8D_EXPERTS_H_
