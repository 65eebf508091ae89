#include "client/cpp/ticker.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace fp8d::client::internal {

Ticker::~Ticker() {
  {
    absl::MutexLock lock(mutex_);
    stopping_ = true;
    changed_.SignalAll();
  }
  if (thread_.joinable()) thread_.join();
}

Ticker::Ticket Ticker::Add(absl::Duration period, std::function<bool()> chore) {
  absl::MutexLock lock(mutex_);
  entries_[++last_] = {period, absl::Now() + period, std::move(chore)};
  if (!thread_.joinable()) thread_ = std::thread(&Ticker::Run, this);
  changed_.SignalAll();
  return last_;
}

void Ticker::Remove(Ticket ticket) {
  if (ticket == 0) return;
  absl::MutexLock lock(mutex_);
  entries_.erase(ticket);
  while (running_ == ticket) changed_.Wait(&mutex_);
}

void Ticker::Run() {
  absl::MutexLock lock(mutex_);
  while (!stopping_) {
    const auto next =
        std::ranges::min_element(entries_, {}, [](const auto& entry) { return entry.second.due; });
    const absl::Time due = next == entries_.end() ? absl::InfiniteFuture() : next->second.due;
    if (due > absl::Now()) {
      changed_.WaitWithDeadline(&mutex_, due);
      continue;
    }
    next->second.due = absl::Now() + next->second.period;
    running_ = next->first;
    const std::function<bool()> chore = next->second.chore;
    mutex_.unlock();
    const bool again = chore();
    mutex_.lock();
    if (!again) entries_.erase(running_);
    running_ = 0;
    changed_.SignalAll();
  }
}

}  // namespace fp8d::client::internal
