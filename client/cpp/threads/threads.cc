#include "client/cpp/threads/threads.h"

#include <algorithm>
#include <thread>
#include <utility>

#include "absl/base/no_destructor.h"
#include "absl/time/clock.h"

namespace fp8d::client::internal {
namespace {

// Starting 16 threads for each large call would cost as much as moving several of its chunks.
class ThreadCache {
 public:
  void Run(absl::AnyInvocable<void()> work) {
    absl::MutexLock lock(mutex_);
    waiting_.push_back(std::move(work));
    if (idle_ >= waiting_.size()) {
      added_.Signal();
    } else {
      ++idle_;
      std::thread(&ThreadCache::Serve, this).detach();
    }
  }

 private:
  static constexpr absl::Duration kIdleLife = absl::Seconds(10);

  void Serve() {
    while (absl::AnyInvocable<void()> work = Next()) {
      work();
      work = nullptr;
      absl::MutexLock lock(mutex_);
      ++idle_;
    }
  }

  // Null once the thread has been idle for long enough to end.
  absl::AnyInvocable<void()> Next() {
    absl::MutexLock lock(mutex_);
    while (waiting_.empty() && !added_.WaitWithTimeout(&mutex_, kIdleLife)) {
    }
    --idle_;
    if (waiting_.empty()) return nullptr;
    absl::AnyInvocable<void()> work = std::move(waiting_.front());
    waiting_.pop_front();
    return work;
  }

  absl::Mutex mutex_;
  absl::CondVar added_;
  std::deque<absl::AnyInvocable<void()>> waiting_ ABSL_GUARDED_BY(mutex_);
  size_t idle_ ABSL_GUARDED_BY(mutex_) = 0;
};

// A lane that starts after the last index has been taken touches only this, and not the caller's
// frame, so the caller need not wait for it.
struct ParallelLoop {
  void Run(size_t lane) {
    absl::MutexLock lock(mutex);
    while (next < count && status.ok()) {
      const size_t index = next++;
      ++running;
      mutex.unlock();
      const absl::Status result = work(index, lane);
      mutex.lock();
      status.Update(result);
      --running;
    }
  }

  const size_t count;
  const absl::FunctionRef<absl::Status(size_t, size_t)> work;
  absl::Mutex mutex;
  size_t next ABSL_GUARDED_BY(mutex) = 0;
  size_t running ABSL_GUARDED_BY(mutex) = 0;
  absl::Status status ABSL_GUARDED_BY(mutex);
};

}  // namespace

Bounds& Bounds::Current() {
  thread_local Bounds bounds;
  return bounds;
}

absl::Status Bounds::Check() const {
  if (stop.stop_requested()) return absl::CancelledError("the call was cancelled");
  if (deadline <= absl::Now()) return absl::DeadlineExceededError("the deadline passed");
  return absl::OkStatus();
}

ScopedBounds::ScopedBounds(Bounds bounds)
    : outer_(std::exchange(Bounds::Current(), std::move(bounds))) {}

ScopedBounds::~ScopedBounds() { Bounds::Current() = std::move(outer_); }

void Spawn(absl::AnyInvocable<void()> work) {
  static absl::NoDestructor<ThreadCache> threads;
  threads->Run(std::move(work));
}

absl::Status ParallelFor(size_t count, size_t lanes,
                         absl::FunctionRef<absl::Status(size_t index, size_t lane)> work) {
  if (count <= 1) return count == 0 ? absl::OkStatus() : work(0, 0);
  const auto loop = std::make_shared<ParallelLoop>(count, work);
  for (size_t lane = 1; lane < std::min(lanes, count); ++lane) {
    Spawn([loop, lane, bounds = Bounds::Current()] {
      const ScopedBounds scope(bounds);
      loop->Run(lane);
    });
  }
  loop->Run(0);
  const auto ended = [&] { return loop->running == 0; };
  absl::MutexLock lock(loop->mutex, absl::Condition(&ended));
  return loop->status;
}

void Strand::Add(absl::AnyInvocable<void()> work) {
  absl::MutexLock lock(queue_->mutex);
  queue_->waiting.push_back(std::move(work));
  if (!std::exchange(queue_->draining, true)) Spawn([queue = queue_] { queue->Drain(); });
}

void Strand::Queue::Drain() {
  while (true) {
    absl::AnyInvocable<void()> work;
    {
      absl::MutexLock lock(mutex);
      draining = !waiting.empty();
      if (!draining) return;
      work = std::move(waiting.front());
      waiting.pop_front();
    }
    work();
  }
}

}  // namespace fp8d::client::internal
