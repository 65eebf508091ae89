#include "server/engine/execute.h"

#include <optional>
#include <utility>
#include <vector>

#include "server/clock.h"
#include "server/engine/planner.h"
#include "server/engine/retry.h"
#include "server/errors.h"

namespace fp8d {
namespace {

absl::StatusOr<PlannedOperation> PlanOne(const Operation& operation, bool last, Planner& planner) {
  if (std::holds_alternative<op::Step>(operation) && !last) {
    // Later scales would depend on amaxes that are still on the device.
    return Invalid("Step must be the last operation of a call");
  }
  ABSL_ASSIGN_OR_RETURN(PlannedOperation planned,
                        std::visit([&](const auto& op) { return Plan(op, planner); }, operation));
  ABSL_RETURN_IF_ERROR(planner.EndOperation());
  return planned;
}

absl::StatusOr<std::vector<PlannedOperation>> PlanAll(const Call& call, Planner& planner) {
  const size_t count = call.operations.size();
  std::vector<PlannedOperation> all;
  all.reserve(count);
  for (size_t i = 0; i < count; ++i) {
    ABSL_ASSIGN_OR_RETURN(all.emplace_back(), PlanOne(call.operations[i], i + 1 == count, planner),
                          count == 1 ? absl::Status(_) : In(_, absl::StrCat("operation ", i)));
  }
  ABSL_RETURN_IF_ERROR(CheckLimit("bytes of results that are not left in buffers",
                                  planner.workspace().output_bytes(),
                                  planner.limits().max_message_bytes, "max_message_bytes"));
  return all;
}

absl::Status Commit(Session& session, SessionEdits& edits) {
  const absl::MutexLock lock(session.mutex);
  ABSL_RETURN_IF_ERROR(edits.scaling.Commit());
  if (edits.scaling.is_retry()) return absl::OkStatus();
  edits.layers.Commit();
  edits.handles.Commit();
  edits.buffers.Commit();
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Outcome> Execute(const Call& call, Session* session, const Lane& lane,
                                const Limits& limits) {
  const absl::Duration start = MonotonicNow();
  std::optional<SessionEdits> edits;
  if (session != nullptr) {
    const bool ends_step =
        !call.operations.empty() && std::holds_alternative<op::Step>(call.operations.back());
    edits.emplace(*session, limits, call.step,
                  ends_step ? std::optional(call.digest) : std::nullopt);
    // Before the operations, which could otherwise fail for what the step's commit has changed.
    ABSL_RETURN_IF_ERROR(ends_step ? edits->scaling.CheckStep() : absl::OkStatus());
    ABSL_RETURN_IF_ERROR(edits->scaling.is_retry() ? CheckRepeatable(call) : absl::OkStatus());
  }
  Workspace workspace(lane.memory, lane.staging);
  Planner planner(lane.backend, limits, workspace, edits ? &*edits : nullptr);
  ABSL_ASSIGN_OR_RETURN(std::vector<PlannedOperation> planned, PlanAll(call, planner));
  ABSL_RETURN_IF_ERROR(workspace.Allocate());

  const absl::Duration gather_start = MonotonicNow();
  workspace.Gather();
  const double gather_seconds = SecondsSince(gather_start);

  Stream& stream = lane.stream;
  stream.Mark();
  workspace.Upload(stream);
  stream.Mark();
  for (PlannedOperation& operation : planned) {
    if (operation.launch) operation.launch(stream);
  }
  stream.Mark();
  workspace.Download(stream);
  stream.Mark();
  const absl::Duration wait_start = MonotonicNow();
  ABSL_ASSIGN_OR_RETURN(Timeline timeline, stream.Finish());
  const double wait_seconds = SecondsSince(wait_start);

  Outcome outcome{.bytes_in = workspace.input_bytes(), .bytes_out = workspace.output_bytes()};
  outcome.results.reserve(planned.size());
  for (PlannedOperation& operation : planned) {
    outcome.results.push_back(operation.collect ? operation.collect() : Result());
  }
  if (session != nullptr) {
    ABSL_RETURN_IF_ERROR(Commit(*session, *edits));
  }

  const std::vector<double>& marks = timeline.marks;
  outcome.stages = {.copy_in = gather_seconds + marks[1] - marks[0],
                    .compute = marks[2] - marks[1],
                    .copy_out = marks[3] - marks[2]};
  outcome.kernels = std::move(timeline.kernels);
  for (KernelTime& kernel : outcome.kernels) kernel.start -= marks[1];
  outcome.counts = planner.counts();
  // The CPU back end works while it is being launched, so there is nothing left to wait for.
  const double device_seconds = lane.backend.is_host() ? marks[3] - marks[0] : wait_seconds;
  outcome.host_seconds = SecondsSince(start) - gather_seconds - device_seconds;
  return outcome;
}

}  // namespace fp8d
