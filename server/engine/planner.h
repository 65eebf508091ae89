#ifndef FP8D_SERVER_ENGINE_PLANNER_H_
#define FP8D_SERVER_ENGINE_PLANNER_H_

#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/engine/operations.h"
#include "server/engine/session.h"
#include "server/engine/workspace.h"
#include "server/session/scaling_transaction.h"

namespace fp8d {

// A valid operation. Neither half can fail: a device's errors surface when its stream finishes.
struct PlannedOperation {
  // Optional. Runs once the places have addresses.
  absl::AnyInvocable<void(Stream&)> launch;
  // Optional. Runs once the results are on the host.
  absl::AnyInvocable<Result()> collect;
};

// A contiguous tensor that kernels will write.
struct Output {
  DType dtype = DType::kFp32;
  Shape shape;
  Destination destination;
  size_t bytes = 0;
  Place place;
};

// What a call may change in its session.
struct SessionEdits {
  SessionEdits(Session& session, const Limits& limits, uint64_t step,
               std::optional<uint32_t> commit_request)
      : account(session.account),
        scaling(session.scaling, limits, step, commit_request),
        layers(session.layers),
        handles(session.handles),
        buffers(session.buffers) {}

  Account account;
  ScalingTransaction scaling;
  Edits<const Layer> layers;
  Edits<const Handle> handles;
  Edits<KeptRegion> buffers;
};

// What operations share while a call is validated and laid out: the checks on tensors, buffers and
// limits, and the call's memory and pending changes. It outlives the planned operations.
class Planner {
 public:
  // `session` is null for a call without one.
  Planner(const Backend& backend, const Limits& limits, Workspace& workspace, SessionEdits* session)
      : backend_(backend), limits_(limits), workspace_(workspace), session_(session) {}

  const Backend& backend() const { return backend_; }
  const Limits& limits() const { return limits_; }
  Workspace& workspace() const { return workspace_; }

  // `user` completes "... needs a session".
  absl::StatusOr<SessionEdits*> RequireSession(std::string_view user) const;
  // Only after RequireSession() has succeeded.
  SessionEdits& session() const { return *session_; }

  absl::StatusOr<Input> Read(const Tensor& tensor);
  // The same for a tensor that must be fp32, bf16 or fp16.
  absl::StatusOr<Input> ReadWide(const Tensor& tensor);
  // The same for a wide tensor of shape [size] with no gaps.
  absl::StatusOr<Input> ReadVector(const Tensor& tensor, int64_t size);
  absl::StatusOr<Output> Write(DType dtype, Shape shape, const Destination& destination = {});
  // The finished tensor, once the results are on the host.
  Tensor Take(const Output& output) const;
  std::optional<Tensor> Take(const std::optional<Output>& output) const {
    return output ? std::optional(Take(*output)) : std::nullopt;
  }

  enum class Access { kRead, kWrite };
  absl::StatusOr<Place> Locate(const BufferRange& range, uint64_t bytes, int alignment,
                               Access access);

  // Memory that outlives the call, within the session's limits.
  absl::StatusOr<Kept> Keep(uint64_t bytes);
  // Checks that the session has room for one more layer, handle or buffer.
  absl::Status CheckRoomForObject() const;

  // Refuses an operation whose results would overwrite memory that it also uses.
  absl::Status EndOperation();

  // Adds to the call's totals, for the metrics.
  void Count(const Counts& counts) {
    counts_.nonfinite += counts.nonfinite;
    counts_.clipped += counts.clipped;
  }
  const Counts& counts() const { return counts_; }

 private:
  absl::StatusOr<Kept> FindMemory(const BufferRange& range) const;
  absl::Status MakeTemporary(const BufferRange& range, uint64_t bytes);

  struct Use {
    const Region* buffer;
    uint64_t begin;
    uint64_t end;
    Access access;
  };

  const Backend& backend_;
  const Limits& limits_;
  Workspace& workspace_;
  SessionEdits* const session_;
  Named<KeptRegion> temporaries_;
  std::vector<Use> uses_;  // Of buffers, by the operation being planned.
  bool writes_buffer_ = false;
  Counts counts_;
};

// Each checks one operation and reserves its memory. The operation must outlive the result.
absl::StatusOr<PlannedOperation> Plan(const op::Quantize& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Dequantize& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::ComputeScales& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Observe& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Step& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::CreateLayer& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::SetWeights& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::DeleteLayer& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::GetWeights& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Forward& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Backward& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::FetchGradients& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::DropHandles& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::CreateBuffer& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::WriteBuffer& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::ReadBuffer& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::DeleteBuffer& op, Planner& planner);

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_PLANNER_H_
