// The operations that make and free a session's buffers.

#include "server/base/errors.h"
#include "server/base/random_id.h"
#include "server/operations/planner.h"

namespace fp8d {

absl::StatusOr<PlannedOperation> Plan(const op::CreateBuffer& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a buffer"));
  if (op.size == 0) return Invalid("a buffer's size must be at least 1 byte");
  const bool on_gpu = op.kind == BufferKind::kSharedCuda;
  if (on_gpu && planner.backend().is_host()) {
    return absl::FailedPreconditionError("the session runs on the CPU, so it has no GPU memory");
  }
  ABSL_RETURN_IF_ERROR(planner.CheckRoomForObject());
  ABSL_RETURN_IF_ERROR(planner.CheckRoomForBytes(op.size));  // Rounding cannot overflow now.
  const size_t granule = op.kind == BufferKind::kPrivate ? 1
                         : on_gpu                        ? kSharedDeviceGranule
                                                         : kSharedHostGranule;
  const size_t size = (op.size + granule - 1) / granule * granule;
  ABSL_RETURN_IF_ERROR(planner.CheckRoomForBytes(size));

  const auto buffer = std::make_shared<Buffer>(size, session->account, op.kind);
  // It grants nothing without the session's id. At this length, a batch's thousands of copies of it
  // need no malloc.
  const std::string id = RandomId().substr(0, 15);
  session->buffers.Set(id, buffer);
  const op::CreateBuffer::Result result{id, size, op.kind == BufferKind::kSharedHost};
  PlannedOperation planned{.collect = [result] { return op::CreateBuffer::Result(result); }};
  if (op.kind == BufferKind::kPrivate) {
    planner.workspace().Adopt(buffer);
    // Pooled memory still holds the data of whoever had it before.
    planned.launch = [buffer](Stream& stream) { stream.Zero(buffer->base, buffer->size); };
  } else {
    // This operation is always alone in its call, so the call is valid and may take memory.
    ABSL_ASSIGN_OR_RETURN(
        buffer->shared,
        planner.shared_pool().Take(on_gpu ? MemorySpace::kDevice : MemorySpace::kStaging, size));
    buffer->base = buffer->shared->data;
  }
  return planned;
}

absl::StatusOr<PlannedOperation> Plan(const op::DeleteBuffer& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a buffer"));
  if (session->buffers.Find(op.id) == nullptr) return NoSuchBuffer(op.id);
  session->buffers.Set(op.id, nullptr);
  return PlannedOperation{};
}

}  // namespace fp8d
