// Deadlines, cancellation and asynchronous forms, for every call of the library.

#ifndef FP8D_ASYNC_H_
#define FP8D_ASYNC_H_

#include <memory>
#include <optional>
#include <type_traits>
#include <utility>

#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/time/time.h"

namespace fp8d::client {

// While it lives, the calls of the thread that made it end with DEADLINE_EXCEEDED once `timeout`
// has passed, chunks and retries included. Of nested ones, the earliest applies.
class ScopedDeadline {
 public:
  explicit ScopedDeadline(absl::Duration timeout);
  ScopedDeadline(const ScopedDeadline&) = delete;
  ScopedDeadline& operator=(const ScopedDeadline&) = delete;
  ~ScopedDeadline();

 private:
  absl::Time outer_;
};

namespace internal {

class Strand;

// The part of a Future that does not depend on its type. Thread-safe.
class Task {
 public:
  // Runs `body` after the earlier tasks of `strand`, or at once if that is null.
  Task(absl::AnyInvocable<void()> body, absl::Duration timeout, Strand* strand);
  ~Task();

  void Cancel();
  bool Wait(absl::Duration timeout);
  // Once the task has ended: why its body never ran.
  absl::Status skipped() const;

 private:
  struct State;
  const std::shared_ptr<State> state_;
};

}  // namespace internal

// The result of Client::Async() or Session::Async(): an absl::Status or an absl::StatusOr.
// Destroying it cancels the work and waits for it, so the work may use whatever outlives this
// object. Move-only. Cancel() and Wait() are thread-safe, also while another thread is in Get().
template <typename Result>
class [[nodiscard]] Future {
 public:
  // Work that has not begun never does. In running work, the call in flight and all later ones end
  // with CANCELLED. The server may or may not have carried out the call in flight.
  void Cancel() const { state_->task.Cancel(); }

  // Whether the work ended within `timeout`.
  bool Wait(absl::Duration timeout = absl::InfiniteDuration()) const {
    return state_->task.Wait(timeout);
  }

  // Waits, and moves the result out. Call it once.
  Result Get() {
    Wait();
    return state_->result ? *std::move(state_->result) : Result(state_->task.skipped());
  }

 private:
  friend class Client;
  friend class Session;

  struct State {
    template <typename Work>
    State(Work work, absl::Duration timeout, internal::Strand* strand)
        : task([this, work = std::move(work)]() mutable { result.emplace(work()); }, timeout,
               strand) {}

    std::optional<Result> result;
    // Last, so that it has ended before `result` goes.
    internal::Task task;
  };

  template <typename Work>
  Future(Work work, absl::Duration timeout, internal::Strand* strand)
      : state_(std::make_unique<State>(std::move(work), timeout, strand)) {}

  std::unique_ptr<State> state_;
};

template <typename Work>
using FutureOf = Future<std::invoke_result_t<Work&>>;

}  // namespace fp8d::client

#endif  // FP8D_ASYNC_H_
