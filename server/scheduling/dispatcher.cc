#include "server/scheduling/dispatcher.h"

#include <algorithm>
#include <utility>

#include "server/base/clock.h"
#include "server/base/errors.h"
#include "server/operations/chunks.h"
#include "server/operations/execute.h"

namespace fp8d {
namespace {

constexpr absl::Duration kHousekeepingPeriod = absl::Milliseconds(250);
// Longer than the pauses of a training run, such as for a checkpoint.
constexpr absl::Duration kIdleMemoryLife = absl::Minutes(2);
// Longer than clients go on retrying.
constexpr absl::Duration kReplyLife = absl::Minutes(10);

// A caller that does not follow the session's epoch learns of an expiry by what is missing.
absl::Status ExplainMissing(const absl::Status& error, const Task& task) {
  if (!absl::IsNotFound(error) || error.GetPayload(kReasonKey) || task.call.epoch ||
      task.session == nullptr || !task.session->has_expired) {
    return error;
  }
  return WithReason("SESSION_EXPIRED",
                    absl::NotFoundError(absl::StrCat(
                        error.message(),
                        "; the session's lease has expired, which freed its layers, handles and "
                        "buffers but kept its scaling state, so attach to it again")));
}

std::vector<std::string> Names(const std::vector<std::unique_ptr<Device>>& devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const auto& device : devices) names.push_back(device->name());
  return names;
}

}  // namespace

Dispatcher::Dispatcher(std::vector<std::unique_ptr<Device>> devices, const Limits& limits,
                       Metrics& metrics, FailureHandler on_failure)
    : limits_(limits),
      metrics_(metrics),
      on_failure_(std::move(on_failure)),
      sessions_(limits_, Names(devices)),
      devices_(std::move(devices)),
      housekeeper_([this] { Housekeep(); }) {
  metrics_.SetLimits(limits_.max_sessions, limits_.max_queued_bytes);
  for (size_t i = 0; i < devices_.size(); ++i) {
    schedulers_.push_back(std::make_unique<Scheduler>(
        *devices_[i], limits_.max_queued_bytes,
        [this, i](std::span<Task> tasks, size_t lane) { Run(tasks, i, lane); }));
  }
}

Dispatcher::~Dispatcher() { stopping_.Notify(); }

size_t Dispatcher::LeastBusyDevice() const {
  return std::ranges::min_element(schedulers_, {}, &Scheduler::queued_bytes) - schedulers_.begin();
}

void Dispatcher::Submit(Call call, Done done) {
  std::shared_ptr<Session> session;
  if (!call.session_id.empty()) {
    absl::StatusOr<std::shared_ptr<Session>> found = sessions_.Acquire(call.session_id);
    if (!found.ok()) return std::move(done)(found.status());
    session = *std::move(found);
    if (call.epoch && *call.epoch != session->epoch) {
      return std::move(done)(WithReason(
          "OTHER_EPOCH", absl::FailedPreconditionError("the call was not run: the session has lost "
                                                       "its layers, handles and buffers, since its "
                                                       "lease ran out or it was imported again")));
    }
  }
  absl::StatusOr<Drain::Ticket> ticket = sessions_.drain().Admit(call, session);
  if (!ticket.ok()) return std::move(done)(ticket.status());
  Scheduler& scheduler = *schedulers_[session != nullptr ? session->device : LeastBusyDevice()];
  scheduler.Submit({std::move(call), std::move(done), std::move(session), *std::move(ticket)});
}

absl::Status Dispatcher::CheckTurn(const Call& call) const {
  if (failed_)
    return absl::UnavailableError("a device or the disk has failed, and the server is stopping");
  return call.check_turn ? call.check_turn() : absl::OkStatus();
}

void Dispatcher::Run(std::span<Task> tasks, size_t device, size_t lane) {
  const absl::Duration start = MonotonicNow();
  std::vector<Task*> wanted;
  std::vector<SessionCall> calls;
  for (Task& task : tasks) {
    if (absl::Status refusal = CheckTurn(task.call); !refusal.ok()) {
      task.outcome = std::move(refusal);
      continue;
    }
    if (task.call.id) {
      if (auto answer = task.session->replies.Begin(task.call)) {
        task.outcome = *std::move(answer);
        continue;
      }
    }
    wanted.push_back(&task);
    calls.push_back({task.call, task.session.get(), task.call_class == CallClass::kLarge});
  }
  if (wanted.empty()) return;
  const Device& own = *devices_[device];
  if (Task& first = *wanted.front(); first.call.chunk) {
    first.outcome = CopyChunk(*first.call.chunk, first.session.get(), own.resources(), limits_);
  } else {
    auto outcomes = Execute(calls, own.lane(first.call_class, lane), limits_);
    for (size_t i = 0; i < wanted.size(); ++i) wanted[i]->outcome = std::move(outcomes[i]);
  }
  Account(wanted, device, start);
  for (const Task* task : wanted) {
    if (!task->call.id || !task->outcome.ok()) continue;
    task->session->replies.End(task->call, *task->outcome, reply_budget_);
  }
}

void Dispatcher::Account(std::span<Task* const> tasks, size_t device, absl::Duration start) {
  bool kernels_counted = false;
  for (Task* task : tasks) {
    // The lease runs from the end of the call. The session may have been deleted meanwhile.
    if (task->session != nullptr) sessions_.Acquire(task->session->id).IgnoreError();
    absl::StatusOr<Outcome>& outcome = task->outcome;
    if (!outcome.ok()) {
      if (absl::IsUnavailable(outcome.status()) && !failed_.exchange(true)) {
        on_failure_(outcome.status());
      }
      outcome = ExplainMissing(outcome.status(), *task);
      continue;
    }
    outcome->stages.queue = absl::ToDoubleSeconds(start - task->since);
    if (!std::exchange(kernels_counted, true)) metrics_.CountKernels(device, outcome->kernels);
    if (!task->call.chunk) metrics_.CountStages(outcome->stages);
    metrics_.CountBytes({outcome->bytes_in, outcome->bytes_out}, outcome->shared_bytes);
    metrics_.CountCasts(outcome->counts);
    if (outcome->is_retry) continue;
    for (const Operation& operation : task->call.operations) {
      if (const auto* op = std::get_if<op::Report>(&operation)) metrics_.CountTrainer(op->report);
    }
  }
}

Gauges Dispatcher::gauges() const {
  Gauges gauges{.sessions = sessions_.size()};
  gauges.draining = sessions_.drain().started();
  gauges.failed_writes = sessions_.failed_writes();
  for (size_t i = 0; i < devices_.size(); ++i) {
    gauges.devices.emplace_back(devices_[i]->status()).queued_bytes =
        schedulers_[i]->queued_bytes();
  }
  return gauges;
}

void Dispatcher::Housekeep() {
  while (!stopping_.WaitForNotificationWithTimeout(kHousekeepingPeriod)) {
    metrics_.CountExpiredSessions(sessions_.Sweep());
    sessions_.Compact();
    sessions_.TrimReplies(kReplyLife);
    for (const auto& device : devices_) device->Trim(kIdleMemoryLife);
  }
}

}  // namespace fp8d
