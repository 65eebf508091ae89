#include "fp8d/block.h"

#include <utility>

#include "client/cpp/calls/chain.h"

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

}  // namespace fp8d::client
