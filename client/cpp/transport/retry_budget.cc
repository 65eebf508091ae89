#include "client/cpp/transport/retry_budget.h"

#include <algorithm>
#include <random>
#include <stop_token>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client::internal {

absl::Status SleepAbout(absl::Duration pause) {
  thread_local std::minstd_rand random(std::random_device{}());
  const Bounds& bounds = Bounds::Current();
  absl::Notification stopped;
  const std::stop_callback wake(bounds.stop, [&] { stopped.Notify(); });
  stopped.WaitForNotificationWithDeadline(std::min(
      absl::Now() + pause * std::uniform_real_distribution(0.5, 1.0)(random), bounds.deadline));
  return bounds.Check();
}

absl::Status RetryBudget::Pause(const absl::Status& cause) {
  constexpr absl::Duration kShortest = absl::Milliseconds(10);
  constexpr absl::Duration kLongest = absl::Milliseconds(500);
  absl::Duration waited;
  {
    const absl::Time now = absl::Now();
    absl::MutexLock lock(mutex_);
    since_ = std::min(since_, now);
    waited = now - since_;
  }
  absl::Status status = Bounds::Current().Check();
  if (status.ok() && waited >= limit_) {
    return absl::UnavailableError(
        waited == absl::ZeroDuration()
            ? cause.message()
            : absl::StrCat("gave up after ", absl::FormatDuration(limit_), ": ", cause.message()));
  }
  if (status.ok()) status = SleepAbout(std::clamp(waited / 2, kShortest, kLongest));
  if (status.ok()) return status;
  return {status.code(), absl::StrCat(status.message(), " during an outage: ", cause.message())};
}

void RetryBudget::Reset() {
  absl::MutexLock lock(mutex_);
  since_ = absl::InfiniteFuture();
}

bool RetryBudget::HasLeft() {
  if (!left_ && !asking_.exchange(true)) {
    left_ = has_left_();
    asking_ = false;
  }
  return left_;
}

}  // namespace fp8d::client::internal
