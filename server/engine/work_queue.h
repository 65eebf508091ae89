#ifndef FP8D_SERVER_ENGINE_WORK_QUEUE_H_
#define FP8D_SERVER_ENGINE_WORK_QUEUE_H_

#include <cstdint>
#include <deque>
#include <thread>
#include <vector>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/any_invocable.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"

namespace fp8d {

// Runs tasks on a few threads, first come first served, and admits them by their bytes.
// Thread-safe.
class WorkQueue {
 public:
  struct Task {
    // Tasks with the same key run one at a time, in order. Null is no key.
    const void* key = nullptr;
    uint64_t bytes = 0;
    // Gets the number of the thread that runs it.
    absl::AnyInvocable<void(size_t) &&> run;
  };

  WorkQueue(size_t threads, uint64_t max_bytes);
  // Runs what is queued.
  ~WorkQueue();

  // Takes `task` unless the queue is full. An empty queue takes a task of any size.
  absl::Status Push(Task& task);

  uint64_t queued_bytes() const;

 private:
  void Work(size_t thread);
  std::deque<Task>::iterator FirstRunnable() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const uint64_t max_bytes_;
  mutable absl::Mutex mutex_;
  std::deque<Task> waiting_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_set<const void*> running_keys_ ABSL_GUARDED_BY(mutex_);
  uint64_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::jthread> threads_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_WORK_QUEUE_H_
