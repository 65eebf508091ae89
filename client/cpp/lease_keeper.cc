#include "client/cpp/lease_keeper.h"

#include <algorithm>
#include <utility>

#include "absl/time/clock.h"

namespace fp8d::client::internal {
namespace {

// Two renewals in a row can fail without losing the session.
constexpr int kRenewalsPerLease = 4;

}  // namespace

LeaseKeeper::LeaseKeeper(Renew renew) : renew_(std::move(renew)) {}

LeaseKeeper::~LeaseKeeper() {
  {
    absl::MutexLock lock(mutex_);
    stopping_ = true;
    changed_.Signal();
  }
  if (thread_.joinable()) thread_.join();
}

void LeaseKeeper::Add(const std::string& session_id, absl::Duration lease) {
  absl::MutexLock lock(mutex_);
  Entry& entry = entries_[session_id];
  entry.period = std::max(lease / kRenewalsPerLease, absl::Milliseconds(1));
  entry.due = absl::Now() + entry.period;
  ++entry.holders;
  if (!thread_.joinable()) thread_ = std::thread(&LeaseKeeper::Run, this);
  changed_.Signal();
}

void LeaseKeeper::Remove(const std::string& session_id) {
  absl::MutexLock lock(mutex_);
  const auto it = entries_.find(session_id);
  if (it != entries_.end() && --it->second.holders == 0) entries_.erase(it);
}

void LeaseKeeper::Run() {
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
    const std::string session_id = next->first;
    mutex_.unlock();
    const absl::Status status = renew_(session_id);
    mutex_.lock();
    if (absl::IsNotFound(status)) entries_.erase(session_id);
  }
}

}  // namespace fp8d::client::internal
