#ifndef FP8D_CLIENT_CPP_TICKER_H_
#define FP8D_CLIENT_CPP_TICKER_H_

#include <cstdint>
#include <functional>
#include <map>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

// Repeats chores on one thread, which starts with the first. Thread-safe.
class Ticker {
 public:
  // Never 0.
  using Ticket = uint64_t;

  // Waits for a chore that is running.
  ~Ticker();

  // Runs `chore` after each `period`, until it returns false or is removed.
  Ticket Add(absl::Duration period, std::function<bool()> chore);
  // Waits for that chore if it is running. Ignores 0.
  void Remove(Ticket ticket);

 private:
  struct Entry {
    absl::Duration period;
    absl::Time due;
    std::function<bool()> chore;
  };

  void Run();

  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<Ticket, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  Ticket last_ ABSL_GUARDED_BY(mutex_) = 0;
  Ticket running_ ABSL_GUARDED_BY(mutex_) = 0;
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TICKER_H_
