#include "server/engine/engine.h"

#include <algorithm>
#include <utility>

#include "server/clock.h"
#include "server/engine/execute.h"
#include "server/errors.h"

namespace fp8d {
namespace {

constexpr absl::Duration kHousekeepingPeriod = absl::Milliseconds(250);
// Longer than the pauses of a training run, such as for a checkpoint.
constexpr absl::Duration kIdleMemoryLife = absl::Minutes(2);

std::vector<std::string> Names(const std::vector<std::unique_ptr<Device>>& devices) {
  std::vector<std::string> names;
  names.reserve(devices.size());
  for (const auto& device : devices) names.push_back(device->name());
  return names;
}

}  // namespace

Engine::Engine(std::vector<std::unique_ptr<Device>> devices, const Limits& limits, Metrics& metrics,
               FailureHandler on_failure)
    : limits_(limits),
      metrics_(metrics),
      on_failure_(std::move(on_failure)),
      sessions_(limits_, Names(devices)),
      devices_(std::move(devices)),
      housekeeper_([this] { Housekeep(); }) {}

Engine::~Engine() {
  stopping_.Notify();
  housekeeper_.join();
  for (const auto& device : devices_) device->Drain();
}

size_t Engine::LeastBusyDevice() const {
  return std::ranges::min_element(
             devices_, {}, [](const auto& device) { return device->queue().queued_bytes(); }) -
         devices_.begin();
}

void Engine::Submit(Call call, Done done) {
  struct Pending {
    Call call;
    Done done;
    std::shared_ptr<Session> session;
    absl::Duration since = MonotonicNow();
  };
  const auto pending = std::make_shared<Pending>(std::move(call), std::move(done));
  if (const std::string& id = pending->call.session_id; !id.empty()) {
    absl::StatusOr<std::shared_ptr<Session>> session = sessions_.Acquire(id);
    if (!session.ok()) return std::move(pending->done)(session.status());
    pending->session = *std::move(session);
  }
  const size_t device = pending->session ? pending->session->device : LeastBusyDevice();
  WorkQueue::Task task{
      pending->session.get(), pending->call.bytes, [this, pending, device](size_t thread) {
        absl::StatusOr<Outcome> outcome = Run(pending->call, pending->session.get(), device, thread,
                                              SecondsSince(pending->since));
        pending->session = nullptr;
        std::move(pending->done)(outcome);
      }};
  if (absl::Status status = devices_[device]->queue().Push(task); !status.ok()) {
    std::move(pending->done)(status);
  }
}

absl::StatusOr<Outcome> Engine::Run(const Call& call, Session* session, size_t device,
                                    size_t thread, double queue_seconds) {
  if (failed_) return absl::UnavailableError("a device has failed, and the server is stopping");
  if (call.abandoned && call.abandoned()) {
    return absl::CancelledError("the call was cancelled, or its deadline passed, before its turn");
  }
  absl::StatusOr<Outcome> outcome = Execute(call, session, devices_[device]->lane(thread), limits_);
  // The lease runs from the end of the call. The session may have been deleted meanwhile.
  if (session != nullptr) sessions_.Acquire(session->id).IgnoreError();
  if (!outcome.ok()) {
    if (absl::IsUnavailable(outcome.status()) && !failed_.exchange(true)) {
      on_failure_(outcome.status());
    }
    return outcome;
  }
  outcome->stages.queue = queue_seconds;
  metrics_.CountWork(device, outcome->stages, outcome->kernels);
  metrics_.CountBytes(outcome->bytes_in, outcome->bytes_out);
  metrics_.CountElements(outcome->counts.nonfinite, outcome->counts.clipped);
  return outcome;
}

Gauges Engine::gauges() const {
  Gauges gauges{.sessions = sessions_.size()};
  for (const auto& device : devices_) gauges.devices.push_back(device->status());
  return gauges;
}

void Engine::Housekeep() {
  while (!stopping_.WaitForNotificationWithTimeout(kHousekeepingPeriod)) {
    metrics_.CountExpiredSessions(sessions_.Sweep());
    for (const auto& device : devices_) device->Trim(kIdleMemoryLife);
  }
}

}  // namespace fp8d
