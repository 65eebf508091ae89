// The operations on a session's buffers.

#include "server/engine/planner.h"
#include "server/errors.h"
#include "server/session/random_id.h"

namespace fp8d {
namespace {

auto CopyLater(Place to, Place from, size_t bytes) {
  return [=](Stream& stream) {
    if (bytes > 0) stream.Copy(to.get(), from.get(), bytes);
  };
}

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::CreateBuffer& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a buffer"));
  if (op.size == 0) return Invalid("a buffer's size must be at least 1 byte");
  ABSL_RETURN_IF_ERROR(planner.CheckRoomForObject());
  ABSL_ASSIGN_OR_RETURN(const Kept buffer, planner.Keep(op.size));
  const std::string id = RandomId();
  session->buffers.Set(id, buffer);
  // Pooled memory still holds the data of whoever had it before.
  return PlannedOperation{[buffer](Stream& stream) { stream.Zero(buffer->base, buffer->size); },
                          [id] { return Result(id); }};
}

absl::StatusOr<PlannedOperation> Plan(const op::WriteBuffer& op, Planner& planner) {
  if (!op.to.temporary.empty())
    return Invalid("a temporary would not outlast this call; name a buffer");
  ABSL_ASSIGN_OR_RETURN(const Place to,
                        planner.Locate(op.to, op.data.size(), 1, Planner::Access::kWrite));
  return PlannedOperation{CopyLater(to, planner.workspace().Input(op.data), op.data.size())};
}

absl::StatusOr<PlannedOperation> Plan(const op::ReadBuffer& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const Place from,
                        planner.Locate(op.source, op.size, 1, Planner::Access::kRead));
  Workspace& workspace = planner.workspace();
  const Place to = workspace.Output(op.size);
  return PlannedOperation{CopyLater(to, from, op.size),
                          [&workspace, &op, to] { return workspace.Take(to, op.size); }};
}

absl::StatusOr<PlannedOperation> Plan(const op::DeleteBuffer& op, Planner& planner) {
  ABSL_RETURN_IF_ERROR(planner.Locate({op.id}, 0, 1, Planner::Access::kRead).status());
  planner.session().buffers.Set(op.id, nullptr);
  return PlannedOperation{};
}

}  // namespace fp8d
