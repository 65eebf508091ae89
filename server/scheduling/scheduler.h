#ifndef FP8D_SERVER_SCHEDULING_SCHEDULER_H_
#define FP8D_SERVER_SCHEDULING_SCHEDULER_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/base/clock.h"
#include "server/messages/operations.h"
#include "server/scheduling/device.h"
#include "server/sessions/drain.h"
#include "server/sessions/session.h"

namespace fp8d {

// `session` may be null.
CallClass Classify(const Call& call, const Session* session);

// A call between its submission and its end.
struct Task {
  using Done = absl::AnyInvocable<void(const absl::StatusOr<Outcome>&) &&>;

  Call call;
  Done done;
  std::shared_ptr<Session> session;
  Drain::Ticket ticket;
  CallClass call_class = Classify(call, session.get());
  absl::Duration since = MonotonicNow();
  // Set by the scheduler's runner.
  absl::StatusOr<Outcome> outcome = absl::InternalError("the call was not run");
};

// Decides when one device's calls run. Clients take turns, a session's calls run one at a time in
// their order (chunks aside), and small calls that wait together run together. Thread-safe.
class Scheduler {
 public:
  // Sets the outcome of tasks of one class. Large calls and chunks come one at a time.
  using Runner = std::function<void(std::span<Task> tasks, size_t lane)>;

  // `max_bytes` bounds the requests that wait or run.
  Scheduler(const Device& device, uint64_t max_bytes, Runner runner);
  // Runs what is queued.
  ~Scheduler();

  // Calls the task's `done`, with its outcome or a refusal. A call that need not wait runs on this
  // thread, since waking another can take longer than the call.
  void Submit(Task task);

  uint64_t queued_bytes() const;

 private:
  // A queue for each client, served in turn.
  class Turns {
   public:
    bool empty() const { return order_.empty(); }
    void Push(Task task);
    Task Pop();

   private:
    absl::flat_hash_map<std::string, std::deque<Task>> queues_;
    std::deque<std::string> order_;
  };

  struct Class {
    Turns ready;
    std::vector<size_t> idle_lanes;
  };

  absl::Status Admit(const Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Release(const Task& task) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  Class& ClassOf(CallClass call_class) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return classes_[static_cast<size_t>(call_class)];
  }
  // Takes an idle lane and the next tasks, and unlocks the mutex to run them.
  void RunNext(CallClass call_class) ABSL_UNLOCK_FUNCTION(mutex_);
  void Work(CallClass call_class);

  const uint64_t max_bytes_;
  const Runner runner_;
  mutable absl::Mutex mutex_;
  std::array<Class, kCallClasses.size()> classes_ ABSL_GUARDED_BY(mutex_);
  // For each session with a call that is ready or running, the calls behind that one.
  absl::flat_hash_map<const Session*, std::deque<Task>> behind_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, uint64_t> client_bytes_ ABSL_GUARDED_BY(mutex_);
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SCHEDULING_SCHEDULER_H_
