#ifndef FP8D_CLIENT_CPP_THREADS_TICKER_H_
#define FP8D_CLIENT_CPP_THREADS_TICKER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

// Repeats chores. One that is stuck holds up no other, and never runs beside itself. Thread-safe.
class Ticker {
 public:
  // Never 0.
  using Ticket = uint64_t;

  // Waits for the chores that are running.
  ~Ticker();

  // Runs `chore` after each `period`, until it returns false or is removed.
  Ticket Add(absl::Duration period, std::function<bool()> chore);
  // Waits for that chore if it is running. Ignores 0.
  void Remove(Ticket ticket);

 private:
  struct Entry {
    absl::Duration period;
    // Never, while the chore runs.
    absl::Time due;
    std::function<bool()> chore;
  };

  void Run();
  void Start(Ticket ticket, Entry& entry) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<Ticket, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  Ticket last_ ABSL_GUARDED_BY(mutex_) = 0;
  std::set<Ticket> running_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_THREADS_TICKER_H_
