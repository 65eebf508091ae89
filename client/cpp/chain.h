// A block as the server's operations see it. A Linear is a chain of one.

#ifndef FP8D_CLIENT_CPP_CHAIN_H_
#define FP8D_CLIENT_CPP_CHAIN_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "client/cpp/call.h"
#include "client/cpp/session_state.h"
#include "fp8d/block.h"
#include "fp8d/pass.h"

namespace fp8d::client::internal {

// What one Forward operation does: a producer (a norm or SwiGLU), a layer, or one after the other.
struct Link {
  bool has_producer() const { return norm || swiglu; }
  bool adds_residual() const { return norm && norm->add_residual; }
  size_t layer_stage() const { return first_stage + (has_producer() ? 1 : 0); }

  // The shapes after the producer, and after the layer too.
  Shape Produced(Shape input) const;
  Shape Output(const Shape& input) const;

  size_t first_stage = 0;
  std::optional<NormStage> norm;
  bool swiglu = false;
  std::optional<Linear> layer;
};

struct Chain {
  static absl::StatusOr<Chain> Of(std::shared_ptr<SessionState> session,
                                  absl::Span<const Stage> stages);

  // Makes again the layers that this server lacks.
  absl::Status Restore(Origin& origin) const;

  std::shared_ptr<SessionState> session;
  // Never empty.
  std::vector<Link> links;
  size_t stage_count = 0;
  // As in `norm, "fc1", swiglu`. Chains of a session that share it can share their handles.
  std::string outline;
};

// What a Handle holds: one of the server's handles for each link.
struct Kept {
  // Chooses names that no other pass has, in this process or in another.
  static Handle NewHandle(const Chain& chain, const TensorType& input, const Origin& origin);
  // Null for an empty handle.
  static const Kept* In(const Handle& handle) { return handle.kept_.get(); }
  // Empties a handle whose contents the server has used up.
  static void Forget(Handle& handle);

  std::shared_ptr<SessionState> session;
  // Where the pass ran.
  std::shared_ptr<Connection> connection;
  std::string outline;
  TensorType input;
  std::vector<std::string> names;
};

absl::StatusOr<ForwardResult> Forward(const Chain& chain, const Operand& input,
                                      const ForwardOptions& options);
absl::StatusOr<BackwardResult> Backward(const Chain& chain, Handle& handle,
                                        const Operand& grad_output, const BackwardOptions& options);

// The Run of one pass, while it is written.
class PassRun {
 public:
  PassRun(SessionState& session, Origin& origin);

  Call& call() { return call_; }
  // The reference stays valid when more are added.
  v1::Operation& Add() { return *request_.add_operations(); }

  // Sets `place` to a new temporary, and returns the tensor that later operations read there.
  v1::Tensor Temporary(const TensorType& type, v1::BufferRange& place);

  // Calls `receive` with each operation's index and result. Returns the timing, if `timed`.
  absl::StatusOr<std::optional<Timing>> Make(
      bool timed,
      absl::FunctionRef<absl::Status(int, const v1::OperationResult&, Transfer&)> receive);

 private:
  Ledger& ledger_;
  v1::RunRequest request_;
  Call call_;
  int temporaries_ = 0;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CHAIN_H_
