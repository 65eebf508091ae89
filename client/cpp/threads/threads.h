// The library's threads, and the bounds on a call that they hand to one another.

#ifndef FP8D_CLIENT_CPP_THREADS_THREADS_H_
#define FP8D_CLIENT_CPP_THREADS_THREADS_H_

#include <cstddef>
#include <deque>
#include <memory>
#include <stop_token>

#include "absl/base/thread_annotations.h"
#include "absl/functional/any_invocable.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

class RetryBudget;

// What may end a thread's calls early.
struct Bounds {
  // This thread's.
  static Bounds& Current();

  bool any() const { return deadline != absl::InfiniteFuture() || stop.stop_possible(); }
  // The same bounds under another budget; null for none.
  Bounds With(RetryBudget* budget) const { return {deadline, stop, budget}; }
  // An error once either has ended them.
  absl::Status Check() const;

  absl::Time deadline = absl::InfiniteFuture();
  std::stop_token stop;
  // Without it, round trips do not wait for a server to come back.
  RetryBudget* retry_budget = nullptr;
};

// Replaces this thread's bounds while it lives.
class ScopedBounds {
 public:
  explicit ScopedBounds(Bounds bounds);
  ScopedBounds(const ScopedBounds&) = delete;
  ScopedBounds& operator=(const ScopedBounds&) = delete;
  ~ScopedBounds();

 private:
  Bounds outer_;
};

// Runs `work` on an idle thread, or else on a new one, so that it never waits for other work.
void Spawn(absl::AnyInvocable<void()> work);

// Calls `work` for each index below `count`, on up to `lanes` threads, under the caller's bounds.
// The caller's thread is lane 0. After the first failure, which is the result, no more are begun.
absl::Status ParallelFor(size_t count, size_t lanes,
                         absl::FunctionRef<absl::Status(size_t index, size_t lane)> work);

// Runs work one at a time, in order. Work may outlive this object. Thread-safe.
class Strand {
 public:
  void Add(absl::AnyInvocable<void()> work);

 private:
  struct Queue {
    void Drain();

    absl::Mutex mutex;
    std::deque<absl::AnyInvocable<void()>> waiting ABSL_GUARDED_BY(mutex);
    bool draining ABSL_GUARDED_BY(mutex) = false;
  };

  const std::shared_ptr<Queue> queue_ = std::make_shared<Queue>();
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_THREADS_THREADS_H_
