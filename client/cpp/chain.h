// What the passes of a Block, a Linear and Experts share. A Linear is a chain of one stage, and
// Experts are a chain of two stacks.

#ifndef FP8D_CLIENT_CPP_CHAIN_H_
#define FP8D_CLIENT_CPP_CHAIN_H_

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/call.h"
#include "client/cpp/session_state.h"
#include "fp8d/block.h"
#include "fp8d/experts.h"
#include "fp8d/pass.h"

namespace fp8d::client::internal {

struct Chain {
  static absl::StatusOr<Chain> Of(std::shared_ptr<SessionState> session,
                                  absl::Span<const Stage> stages);

  // Such a chain is sent as a layer, and any other as a block.
  bool is_one_layer() const { return stages.size() == 1 && layers.size() == 1; }

  // Makes again the layers that this server lacks.
  absl::Status Restore(Origin& origin) const;

  std::shared_ptr<SessionState> session;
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
struct Kept {
  // Chooses a name that no other pass has, in this process or in another.
  static Handle NewHandle(const Chain& chain, const TensorType& input, const Routing* routing,
                          const Origin& origin);
  // Null for an empty handle.
  static const Kept* In(const Handle& handle) { return handle.kept_.get(); }
  // Empties a handle whose contents the server has used up.
  static void Forget(Handle& handle);

  std::shared_ptr<SessionState> session;
  // Where the pass ran.
  std::shared_ptr<Connection> connection;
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
  PassRun(SessionState& session, Origin& origin);

  Call& call() { return call_; }
  v1::Operation& operation() { return *request_.mutable_operations(0); }

  // Calls `receive` with the operation's result. Returns the timing, if `timed`.
  absl::StatusOr<std::optional<Timing>> Make(
      const Chain& chain, bool timed,
      absl::FunctionRef<absl::Status(const v1::OperationResult&, Transfer&)> receive);

 private:
  Ledger& ledger_;
  v1::RunRequest request_;
  Call call_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CHAIN_H_
