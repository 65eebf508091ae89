#include "client/cpp/threads/ticker.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client::internal {

Ticker::~Ticker() {
  {
    absl::MutexLock lock(mutex_);
    stopping_ = true;
    changed_.SignalAll();
    while (!running_.empty()) changed_.Wait(&mutex_);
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
  while (running_.contains(ticket)) changed_.Wait(&mutex_);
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
    Start(next->first, next->second);
  }
}

void Ticker::Start(Ticket ticket, Entry& entry) {
  entry.due = absl::InfiniteFuture();
  running_.insert(ticket);
  Spawn([this, ticket, chore = entry.chore, due = absl::Now() + entry.period] {
    const bool again = chore();
    absl::MutexLock lock(mutex_);
    if (!again) entries_.erase(ticket);
    if (const auto found = entries_.find(ticket); found != entries_.end()) found->second.due = due;
    running_.erase(ticket);
    changed_.SignalAll();
  });
}

}  // namespace fp8d::client::internal
