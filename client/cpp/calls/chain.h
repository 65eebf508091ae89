// What the passes of a Block, a Linear and Experts share. A Linear is a chain of one stage, and
// Experts are a chain of two stacks.

#ifndef FP8D_CLIENT_CPP_CALLS_CHAIN_H_
#define FP8D_CLIENT_CPP_CALLS_CHAIN_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/calls/call.h"
#include "client/cpp/recovery/session_failover.h"
#include "fp8d/block.h"
#include "fp8d/experts.h"
#include "fp8d/pass.h"

namespace fp8d::client::internal {

struct Chain {
  static absl::StatusOr<Chain> Of(std::shared_ptr<SessionFailover> session,
                                  absl::Span<const Stage> stages);

  // Such a chain is sent as a layer, and any other as a block.
  bool is_one_layer() const { return stages.size() == 1 && layers.size() == 1; }

  std::shared_ptr<SessionFailover> session;
  // Never empty.
  std::vector<Stage> stages;
  // Those among the stages, in order.
  std::vector<Linear> layers;
  // As in `norm, "fc1", swiglu`. Chains of a session that share it can share their handles.
  std::string outline;
};

// What a forward pass of Experts has beside its input.
struct Routing {
  Activation activation;
  std::span<const int64_t> choices;
  const Operand& router_weights;
};

// What a stage takes as its input, and as its output's gradient.
Strides StridesFor(const Stage& stage);

// What a Handle holds.
struct KeptPass {
  // Chooses a name that no other pass has, in this process or in another.
  static Handle NewHandle(const Chain& chain, const TensorType& input, const Routing* routing,
                          const ServerBinding& binding);
  // Null for an empty handle.
  static const KeptPass* In(const Handle& handle) { return handle.kept_.get(); }
  // Empties a handle whose contents the server has used up.
  static void Forget(Handle& handle);

  std::shared_ptr<SessionFailover> session;
  // Where the pass ran.
  std::shared_ptr<RetryingChannel> channel;
  std::string outline;
  TensorType input;
  // Of the server's handle.
  std::string name;
  // Only for Experts.
  std::optional<TensorType> router_weights;
};

// `routing` is null unless the chain is that of Experts.
absl::StatusOr<ForwardResult> Forward(const Chain& chain, const Operand& input,
                                      const ForwardOptions& options,
                                      const Routing* routing = nullptr);
absl::StatusOr<BackwardResult> Backward(const Chain& chain, Handle& handle,
                                        const Operand& grad_output, const BackwardOptions& options);

// The Run that carries one pass as its only operation. Only a Run reports kernel times.
class PassRun {
 public:
  PassRun(SessionFailover& session, ServerBinding& binding);

  Call& call() { return call_; }
  v1::Operation& operation() { return *request_.mutable_operations(0); }

  // Calls `receive` with the operation's result. Returns the timing, if `timed`.
  absl::StatusOr<std::optional<Timing>> Make(
      const Chain& chain, bool timed,
      absl::FunctionRef<absl::Status(const v1::OperationResult&, TensorCodec&)> receive);

 private:
  RecoveryState& recovery_state_;
  v1::RunRequest request_;
  Call call_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CALLS_CHAIN_H_
