#ifndef FP8D_CLIENT_CPP_TRANSPORT_RETRY_BUDGET_H_
#define FP8D_CLIENT_CPP_TRANSPORT_RETRY_BUDGET_H_

#include <atomic>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

// Sleeps for half of `pause` to all of it, so that clients that were refused together do not come
// back together. Fails as soon as the thread's bounds end.
absl::Status SleepAbout(absl::Duration pause);

// How long one operation waits for a server. Thread-safe.
class RetryBudget {
 public:
  // `has_left` tells whether the operation belongs on another server by now. It must outlive this.
  RetryBudget(absl::Duration limit, absl::FunctionRef<bool()> has_left)
      : limit_(limit), has_left_(has_left) {}

  // Waits before the next try, for longer as the outage goes on. An error quotes `cause`.
  absl::Status Pause(const absl::Status& cause);
  // The outage is over, and another may last as long.
  void Reset();
  // One of the operation's threads asks at a time, and the others take the last answer.
  bool HasLeft();
  // Forgets that answer, on the next server.
  void Stay() { left_ = false; }

 private:
  const absl::Duration limit_;
  const absl::FunctionRef<bool()> has_left_;
  std::atomic<bool> asking_ = false;
  std::atomic<bool> left_ = false;
  absl::Mutex mutex_;
  absl::Time since_ ABSL_GUARDED_BY(mutex_) = absl::InfiniteFuture();
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_RETRY_BUDGET_H_
