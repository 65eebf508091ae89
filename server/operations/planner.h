#ifndef FP8D_SERVER_OPERATIONS_PLANNER_H_
#define FP8D_SERVER_OPERATIONS_PLANNER_H_

#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "core/cast_plan.h"
#include "kernels/backend.h"
#include "server/memory/lane.h"
#include "server/memory/workspace.h"
#include "server/messages/operations.h"
#include "server/operations/streamed_input.h"
#include "server/sessions/scaling_transaction.h"
#include "server/sessions/session.h"

namespace fp8d {

// How kernels go over a tensor. A GPU streams a host buffer in place if they go once along its
// rows, so that reading, computing and writing overlap. Otherwise they work on a copy in its own
// memory.
enum class Traffic { kAny, kOnePass };

// A valid operation. No part can fail: a device's errors surface when its stream finishes.
struct PlannedOperation {
  // Optional. Runs once the places have addresses.
  absl::AnyInvocable<void(Stream&)> launch;
  // Optional. Runs once the results are on the host.
  absl::AnyInvocable<Result()> collect;
  // Optional, in place of `launch`: adds casts that may share their launches with other calls'.
  absl::AnyInvocable<void(std::vector<CastJob>&)> casts;
  Staging staging;
};

// An Output that the client gets.
struct OutputTensor : Output {
  Shape shape;
  Destination destination;
  size_t bytes = 0;
};

// What a call may change in its session.
struct SessionEdits {
  SessionEdits(Session& session, const Limits& limits, uint64_t step,
               std::optional<uint32_t> commit_request)
      : account(session.account),
        scaling(session.scaling, limits, step, commit_request),
        records(session.records),
        layers(session.layers),
        handles(session.handles),
        buffers(session.buffers) {}

  Account account;
  ScalingTransaction scaling;
  Edits<const LayerRecord> records;
  Edits<const Layer> layers;
  Edits<const Handle> handles;
  Edits<Buffer> buffers;
  // The layers whose gradient sums the call writes to. That is done in place.
  std::vector<std::string> summed;
  // What the records of new layers count against --max_scaling_bytes.
  uint64_t new_record_bytes = 0;
  // Each takes host memory, as a slot does, but only a few bytes of the request.
  uint64_t expert_operands = 0;
  // What its casts have found, and any report of a trainer's.
  std::vector<OperandHealth> health;
  std::vector<OperandHealth> trainers_worst;
};

// What operations share while a call is validated and laid out: the checks on tensors, buffers and
// limits, and the call's memory and pending changes. It outlives the planned operations.
class Planner final : public Memory {
 public:
  // `session` is null for a call without one.
  Planner(const Resources& device, const Limits& limits, Workspace& workspace,
          SessionEdits* session)
      : device_(device), limits_(limits), workspace_(workspace), session_(session) {}

  const Backend& backend() const override { return device_.backend; }
  Place Scratch(size_t bytes) override { return workspace_.Scratch(bytes); }
  Place Zeroed(size_t bytes) override { return workspace_.Zeroed(bytes); }
  Place Accumulator(size_t bytes) override { return workspace_.Accumulator(bytes); }
  // Within the session's limits.
  absl::StatusOr<Kept> Keep(size_t bytes) override;
  void EndPhase() override { workspace_.EndPhase(); }

  SharedPool& shared_pool() const { return device_.shared; }
  const Limits& limits() const { return limits_; }
  Workspace& workspace() const { return workspace_; }

  // `user` completes "... needs a session".
  absl::StatusOr<SessionEdits*> RequireSession(std::string_view user) const;
  // Only after RequireSession() has succeeded.
  SessionEdits& session() const { return *session_; }

  absl::StatusOr<Input> Read(const Tensor& tensor, Traffic traffic = Traffic::kAny);
  // For a tensor that has been read.
  bool IsInSharedHostBuffer(const Tensor& tensor) const;
  // As Read(), for a tensor that must be fp32, bf16 or fp16.
  absl::StatusOr<Input> ReadWide(const Tensor& tensor, Traffic traffic = Traffic::kAny);
  // The same for one that must also have this shape.
  absl::StatusOr<Input> ReadWide(const Tensor& tensor, const Shape& shape);
  // The same for a wide tensor of shape [size] with no gaps.
  absl::StatusOr<Input> ReadVector(const Tensor& tensor, int64_t size);
  absl::StatusOr<OutputTensor> Write(DType dtype, Shape shape, const Destination& destination = {},
                                     Traffic traffic = Traffic::kAny);
  // The finished tensor, once the results are on the host.
  Tensor Take(const OutputTensor& output) const;
  std::optional<Tensor> Take(const std::optional<OutputTensor>& output) const {
    return output ? std::optional(Take(*output)) : std::nullopt;
  }

  absl::Status CheckRoomForBytes(uint64_t bytes) const;
  // Checks that the session has room for one more layer, handle or buffer.
  absl::Status CheckRoomForObject() const;

  // Refuses an operation whose results would overwrite memory that it also uses.
  absl::StatusOr<Staging> EndOperation();

  // A cast's scaling from a slot's history; it is dynamic while there is none.
  absl::StatusOr<Scaling> UseSlot(const Delayed& delayed, ScaleRule rule);
  // Once the results are on the host: records the cast's amax in its slot, and counts it.
  Counts Finish(const CastPlan& cast);

  // Merges an amax into a slot that the call has claimed, once the results are on the host.
  void Record(const std::string& slot, float amax) {
    recorded_.emplace_back(slot, session_->scaling.Record(slot, amax), amax);
  }
  // What has been recorded since the last time.
  std::vector<Observation> TakeRecorded() { return std::exchange(recorded_, {}); }

  // Adds to the call's totals, for the metrics.
  void Count(const Counts& counts) { counts_ += counts; }
  const Counts& counts() const { return counts_; }
  const SharedBytes& shared_bytes() const { return shared_bytes_; }
  // Null if the call has none.
  StreamedInput* streamed() { return streamed_ ? &*streamed_ : nullptr; }

 private:
  enum class Access { kRead, kWrite };

  absl::StatusOr<Place> Locate(const BufferRange& range, uint64_t bytes, int alignment,
                               Access access, Traffic traffic);
  // Makes it, if it is written.
  absl::StatusOr<const Region*> UseTemporary(const BufferRange& range, uint64_t bytes, bool writes);
  absl::Status UseStreamed(const Buffer& buffer, uint64_t offset, uint64_t bytes,
                           uint64_t progress_offset);

  struct Use {
    const Region* buffer;
    uint64_t begin;
    uint64_t end;
    Access access;
  };

  const Resources& device_;
  const Limits& limits_;
  Workspace& workspace_;
  SessionEdits* const session_;
  Named<Region> temporaries_;
  std::vector<Use> uses_;  // Of buffers, by the operation being planned.
  bool writes_buffer_ = false;
  Staging staging_;
  std::optional<StreamedInput> streamed_;
  std::vector<Observation> recorded_;
  Counts counts_;
  SharedBytes shared_bytes_;
};

// Each checks one operation and reserves its memory. The operation must outlive the result.
absl::StatusOr<PlannedOperation> Plan(const op::Quantize& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Dequantize& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::ComputeScales& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Observe& op, Planner& planner);
absl::StatusOr<PlannedOperation> Plan(const op::Report& op, Planner& planner);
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
absl::StatusOr<PlannedOperation> Plan(const op::DeleteBuffer& op, Planner& planner);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_PLANNER_H_
