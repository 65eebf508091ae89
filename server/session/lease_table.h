#ifndef FP8D_SERVER_SESSION_LEASE_TABLE_H_
#define FP8D_SERVER_SESSION_LEASE_TABLE_H_

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/clock.h"
#include "server/errors.h"
#include "server/limits.h"

namespace fp8d {

inline absl::Status NoSuchSession(std::string_view id) {
  return absl::NotFoundError(absl::StrCat(
      "session ", Quote(id), " is not on this server: it was deleted, belongs to another ",
      "server or identity, or was made before a restart without --state_dir"));
}

// Sessions by id, each of which expires when it goes unused for the length of its lease. One that
// somebody still holds, such as a call in flight, does not expire. Thread-safe.
template <typename Session>
class LeaseTable {
 public:
  struct Lease {
    std::shared_ptr<Session> session;
    absl::Duration length;
    absl::Duration remaining;
  };

  explicit LeaseTable(uint64_t max_sessions, std::function<absl::Duration()> now = MonotonicNow)
      : max_sessions_(max_sessions), now_(std::move(now)) {}

  absl::StatusOr<Lease> Add(const std::string& id, std::shared_ptr<Session> session,
                            absl::Duration length) {
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(
        CheckLimit("sessions", entries_.size() + 1, max_sessions_, "max_sessions"));
    return Describe(entries_[id] = {std::move(session), length, now_() + length, ++serial_});
  }

  absl::StatusOr<Lease> Find(std::string_view id) {
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(const Entry* entry, Lookup(id));
    return Describe(*entry);
  }

  absl::StatusOr<Lease> Renew(std::string_view id) {
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(Entry * entry, Lookup(id));
    entry->deadline = now_() + entry->length;
    return Describe(*entry);
  }

  absl::Status Remove(std::string_view id) {
    std::shared_ptr<Session> removed;  // Destroyed after the lock is released.
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(Entry * entry, Lookup(id));
    removed = std::move(entry->session);
    entries_.erase(id);
    return absl::OkStatus();
  }

  // Oldest first.
  std::vector<Lease> List() {
    const absl::MutexLock lock(mutex_);
    std::vector<const Entry*> live;
    for (const auto& [id, entry] : entries_) {
      if (!IsExpired(entry)) live.push_back(&entry);
    }
    std::ranges::sort(live, {}, &Entry::serial);
    std::vector<Lease> leases;
    leases.reserve(live.size());
    for (const Entry* entry : live) leases.push_back(Describe(*entry));
    return leases;
  }

  // Hands over the sessions that have expired. Until it runs they are unusable, but not freed.
  std::vector<std::shared_ptr<Session>> TakeExpired() {
    std::vector<std::shared_ptr<Session>> taken;
    const absl::MutexLock lock(mutex_);
    absl::erase_if(entries_, [&](auto& item) {
      auto& [id, entry] = item;
      if (!IsExpired(entry)) return false;
      taken.push_back(std::move(entry.session));
      expired_.emplace(id, entry.length);
      expired_order_.push_back(id);
      return true;
    });
    for (; expired_order_.size() > kRemembered; expired_order_.pop_front()) {
      expired_.erase(expired_order_.front());
    }
    return taken;
  }

  // Also if it has expired, until it is taken.
  bool Contains(std::string_view id) const {
    const absl::MutexLock lock(mutex_);
    return entries_.contains(id);
  }

  size_t size() const {
    const absl::MutexLock lock(mutex_);
    return entries_.size();
  }

 private:
  // How many expired ids are kept, so that their errors can say "expired".
  static constexpr size_t kRemembered = 65536;

  struct Entry {
    std::shared_ptr<Session> session;
    absl::Duration length;
    absl::Duration deadline;
    uint64_t serial;
  };

  bool IsExpired(const Entry& entry) const {
    return entry.deadline <= now_() && entry.session.use_count() == 1;
  }

  Lease Describe(const Entry& entry) const {
    return {entry.session, entry.length, std::max(entry.deadline - now_(), absl::ZeroDuration())};
  }

  absl::StatusOr<Entry*> Lookup(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (id.empty()) return Invalid("session_id is missing");
    if (const auto found = entries_.find(id); found != entries_.end()) {
      if (IsExpired(found->second)) return Expired(id, found->second.length);
      return &found->second;
    }
    if (const auto found = expired_.find(id); found != expired_.end()) {
      return Expired(id, found->second);
    }
    return NoSuchSession(id);
  }

  static absl::Status Expired(std::string_view id, absl::Duration length) {
    absl::Status status = absl::NotFoundError(
        absl::StrCat("session ", Quote(id), " expired after ", absl::FormatDuration(length),
                     " without a call; open a new one from exported state"));
    status.SetPayload(kReasonKey, absl::Cord("SESSION_EXPIRED"));
    return status;
  }

  const uint64_t max_sessions_;
  const std::function<absl::Duration()> now_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, absl::Duration> expired_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> expired_order_ ABSL_GUARDED_BY(mutex_);
  uint64_t serial_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSION_LEASE_TABLE_H_
