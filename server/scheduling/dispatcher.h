#ifndef FP8D_SERVER_SCHEDULING_DISPATCHER_H_
#define FP8D_SERVER_SCHEDULING_DISPATCHER_H_

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "server/base/limits.h"
#include "server/messages/operations.h"
#include "server/metrics/metrics.h"
#include "server/scheduling/device.h"
#include "server/scheduling/scheduler.h"
#include "server/sessions/sessions.h"

namespace fp8d {

// Runs calls on devices and keeps the sessions that they use. Thread-safe.
class Dispatcher {
 public:
  using Done = Task::Done;
  using FailureHandler = std::function<void(const absl::Status&)>;

  // `metrics` outlives the dispatcher. `on_failure` is called once, when a device fails for good.
  Dispatcher(std::vector<std::unique_ptr<Device>> devices, const Limits& limits, Metrics& metrics,
             FailureHandler on_failure);
  // Ends the queued calls first.
  ~Dispatcher();

  // Calls `done` exactly once, on any thread, and perhaps before it returns. Scheduler has the
  // order.
  void Submit(Call call, Done done);

  Sessions& sessions() { return sessions_; }
  const Limits& limits() const { return limits_; }
  Gauges gauges() const;

 private:
  size_t LeastBusyDevice() const;
  absl::Status CheckTurn(const Call& call) const;
  void Run(std::span<Task> tasks, size_t device, size_t lane);
  void Account(std::span<Task* const> tasks, size_t device, absl::Duration start);
  void Housekeep();

  const Limits limits_;
  Metrics& metrics_;
  const FailureHandler on_failure_;
  std::atomic<bool> failed_ = false;
  ReplyBudget reply_budget_{limits_.max_kept_bytes};
  Sessions sessions_;
  std::vector<std::unique_ptr<Device>> devices_;
  std::vector<std::unique_ptr<Scheduler>> schedulers_;  // One a device.
  absl::Notification stopping_;
  std::jthread housekeeper_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SCHEDULING_DISPATCHER_H_
