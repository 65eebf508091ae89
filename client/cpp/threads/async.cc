#include "fp8d/async.h"

#include <algorithm>
#include <atomic>
#include <stop_token>

#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client {

ScopedDeadline::ScopedDeadline(absl::Duration timeout)
    : outer_(internal::Bounds::Current().deadline) {
  if (timeout == absl::InfiniteDuration()) return;
  internal::Bounds::Current().deadline = std::min(outer_, absl::Now() + timeout);
}

ScopedDeadline::~ScopedDeadline() { internal::Bounds::Current().deadline = outer_; }

namespace internal {

struct Task::State {
  void Run() {
    Expire();
    if (claimed.exchange(true)) return;
    {
      const ScopedBounds scope({deadline, stop.get_token()});
      body();
    }
    End();
  }

  // Does nothing once the body has begun.
  void Skip(absl::Status why) {
    if (claimed.exchange(true)) return;
    skipped = std::move(why);
    End();
  }

  void Expire() {
    if (absl::Now() < deadline) return;
    Skip(absl::DeadlineExceededError("the timeout passed before the work began"));
  }

  // What the body holds may refer to things that go with the Future.
  void End() {
    body = nullptr;
    ended.Notify();
  }

  // Only the thread that sets `claimed` touches `body` and writes `skipped`.
  absl::AnyInvocable<void()> body;
  const absl::Time deadline;
  std::atomic<bool> claimed = false;
  absl::Status skipped;
  std::stop_source stop;
  absl::Notification ended;
};

Task::Task(absl::AnyInvocable<void()> body, absl::Duration timeout, Strand* strand)
    : state_(
          new State{std::move(body), std::min(Bounds::Current().deadline, absl::Now() + timeout)}) {
  const auto run = [state = state_] { state->Run(); };
  if (strand == nullptr) {
    Spawn(run);
  } else {
    strand->Add(run);
  }
}

Task::~Task() {
  Cancel();
  state_->ended.WaitForNotification();
}

void Task::Cancel() {
  state_->stop.request_stop();
  if (!state_->claimed) state_->Skip(absl::CancelledError("cancelled before the work began"));
}

bool Task::Wait(absl::Duration timeout) {
  const absl::Time until = absl::Now() + timeout;
  // Work that waits behind other work must not outlast its own deadline.
  if (state_->ended.WaitForNotificationWithDeadline(std::min(until, state_->deadline))) return true;
  state_->Expire();
  return state_->ended.WaitForNotificationWithDeadline(until);
}

absl::Status Task::skipped() const { return state_->skipped; }

}  // namespace internal
}  // namespace fp8d::client
