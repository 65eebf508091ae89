#include "fp8d/block.h"

#include <span>
#include <utility>

#include "client/cpp/calls/chain.h"
#include "fp8d/experts.h"

namespace fp8d::client {

Block::Block(std::shared_ptr<const internal::Chain> chain) : chain_(std::move(chain)) {}

absl::StatusOr<ForwardResult> Block::Forward(const Operand& input,
                                             const ForwardOptions& options) const {
  return internal::Forward(*chain_, input, options);
}

absl::StatusOr<BackwardResult> Block::Backward(Handle& handle, const Operand& grad_output,
                                               const BackwardOptions& options) const {
  return internal::Backward(*chain_, handle, grad_output, options);
}

Experts::Experts(std::shared_ptr<const internal::Chain> chain, Activation activation)
    : chain_(std::move(chain)), activation_(activation) {}

absl::StatusOr<ForwardResult> Experts::Forward(const Operand& input,
                                               std::span<const int64_t> choices,
                                               const Operand& router_weights,
                                               const ForwardOptions& options) const {
  const internal::Routing routing{activation_, choices, router_weights};
  return internal::Forward(*chain_, input, options, &routing);
}

absl::StatusOr<BackwardResult> Experts::Backward(Handle& handle, const Operand& grad_output,
                                                 const BackwardOptions& options) const {
  return internal::Backward(*chain_, handle, grad_output, options);
}

}  // namespace fp8d::client
