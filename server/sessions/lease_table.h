#ifndef FP8D_SERVER_SESSIONS_LEASE_TABLE_H_
#define FP8D_SERVER_SESSIONS_LEASE_TABLE_H_

#include <algorithm>
#include <deque>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/clock.h"
#include "server/base/errors.h"
#include "server/base/limits.h"
#include "server/sessions/eviction.h"

namespace fp8d {

inline absl::Status NoSuchSession(std::string_view id) {
  return absl::NotFoundError(absl::StrCat(
      "session ", Quote(id), " is not on this server: it was deleted, belongs to another ",
      "server or identity, or was made before a restart without --state_dir"));
}

// Sessions by id. One that goes unused for the length of its lease expires: it leaves the count of
// live sessions, but can be renewed until it is erased. One that somebody still holds, such as a
// call in flight, does not expire. Thread-safe.
template <typename Session>
class LeaseTable {
 public:
  struct Lease {
    std::shared_ptr<Session> session;
    absl::Duration length;
    // Until it expires or, if it has, until it is erased.
    absl::Duration remaining;
    bool expired = false;
  };

  explicit LeaseTable(uint64_t max_sessions, std::function<absl::Duration()> now = MonotonicNow)
      : max_sessions_(max_sessions), now_(std::move(now)) {}

  // With `kept_for`, the session has expired already, and is erased after that time. A live
  // session of the same id is replaced.
  absl::StatusOr<Lease> Add(const std::string& id, std::shared_ptr<Session> session,
                            absl::Duration length, std::optional<absl::Duration> kept_for = {}) {
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(kept_for || entries_.contains(id) ? absl::OkStatus() : CountLive());
    return Describe(entries_[id] = {std::move(session), length, now_() + kept_for.value_or(length),
                                    ++serial_, kept_for.has_value()});
  }

  absl::StatusOr<Lease> Find(std::string_view id) {
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(const Entry* entry, Lookup(id));
    return Describe(*entry);
  }

  absl::StatusOr<Lease> Renew(std::string_view id) {
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(Entry * entry, Lookup(id));
    ABSL_RETURN_IF_ERROR(entry->expired ? CountLive() : absl::OkStatus());
    entry->expired = false;
    entry->deadline = now_() + entry->length;
    return Describe(*entry);
  }

  absl::Status Remove(std::string_view id) {
    std::shared_ptr<Session> removed;  // Destroyed after the lock is released.
    const absl::MutexLock lock(mutex_);
    ABSL_ASSIGN_OR_RETURN(Entry * entry, Lookup(id));
    removed = std::move(entry->session);
    live_ -= entry->expired ? 0 : 1;
    entries_.erase(id);
    forgotten_.erase(id);
    return absl::OkStatus();
  }

  // Oldest first.
  std::vector<Lease> List(bool include_expired = false) {
    const absl::MutexLock lock(mutex_);
    std::vector<const Entry*> chosen;
    for (const auto& [id, entry] : entries_) {
      if (include_expired || !entry.expired) chosen.push_back(&entry);
    }
    std::ranges::sort(chosen, {}, &Entry::serial);
    std::vector<Lease> leases;
    leases.reserve(chosen.size());
    for (const Entry* entry : chosen) leases.push_back(Describe(*entry));
    return leases;
  }

  // Expires the sessions whose time has come, to be erased after `keep`. `release` is called for
  // each while nobody else can reach it.
  void Expire(absl::Duration keep, absl::FunctionRef<void(Session&)> release) {
    const absl::MutexLock lock(mutex_);
    const absl::Duration now = now_();
    for (auto& [id, entry] : entries_) {
      if (entry.expired || entry.deadline > now || entry.session.use_count() > 1) continue;
      entry.expired = true;
      entry.deadline = now + keep;
      --live_;
      release(*entry.session);
    }
  }

  // Erases and hands over the expired sessions whose time is up, and as many of the others as
  // leaves no more than `max_sessions`, of `max_bytes` in all.
  std::vector<std::shared_ptr<Session>> Erase(
      uint64_t max_bytes, absl::FunctionRef<Footprint(const Session&)> footprint_of) {
    const absl::MutexLock lock(mutex_);
    std::vector<std::pair<absl::Duration, const std::string*>> oldest_first;
    for (const auto& [id, entry] : entries_) {
      if (entry.expired) oldest_first.emplace_back(entry.deadline, &id);
    }
    std::ranges::sort(oldest_first);
    std::vector<std::shared_ptr<Session>> taken;
    const auto take = [&](const std::string& id, bool evicted) {
      const auto found = entries_.find(id);
      taken.push_back(std::move(found->second.session));
      forgotten_[id] = {found->second.length, evicted};
      forgotten_order_.push_back(id);
      entries_.erase(found);
    };
    const absl::Duration now = now_();
    std::vector<const std::string*> kept;
    std::vector<Footprint> footprints;
    for (const auto& [deadline, id] : oldest_first) {
      if (deadline <= now) {
        take(*id, /*evicted=*/false);
      } else {
        kept.push_back(id);
        footprints.push_back(footprint_of(*entries_.at(*id).session));
      }
    }
    for (const size_t index : ChooseEvictions(footprints, max_sessions_, max_bytes)) {
      take(*kept[index], /*evicted=*/true);
    }
    for (; forgotten_order_.size() > kRemembered; forgotten_order_.pop_front()) {
      forgotten_.erase(forgotten_order_.front());
    }
    return taken;
  }

  size_t size(bool include_expired = false) const {
    const absl::MutexLock lock(mutex_);
    return include_expired ? entries_.size() : live_;
  }

 private:
  // How many erased ids are kept, so that their errors can say "expired".
  static constexpr size_t kRemembered = 65536;

  struct Entry {
    std::shared_ptr<Session> session;
    absl::Duration length;
    absl::Duration deadline;
    uint64_t serial;
    bool expired;
  };

  struct Erased {
    absl::Duration length;
    // Before its time, to make room.
    bool evicted;
  };

  absl::Status CountLive() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    ABSL_RETURN_IF_ERROR(CheckLimit("sessions", live_ + 1, max_sessions_, "max_sessions"));
    ++live_;
    return absl::OkStatus();
  }

  Lease Describe(const Entry& entry) const {
    return {entry.session, entry.length, std::max(entry.deadline - now_(), absl::ZeroDuration()),
            entry.expired};
  }

  absl::StatusOr<Entry*> Lookup(std::string_view id) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    if (id.empty()) return Invalid("session_id is missing");
    if (const auto found = entries_.find(id); found != entries_.end()) return &found->second;
    if (const auto found = forgotten_.find(id); found != forgotten_.end()) {
      return Expired(id, found->second);
    }
    return NoSuchSession(id);
  }

  static absl::Status Expired(std::string_view id, const Erased& erased) {
    const std::string message =
        absl::StrCat("session ", Quote(id), " expired after ", absl::FormatDuration(erased.length),
                     " without a call, and its scaling state ",
                     erased.evicted ? "was erased to make room for other expired sessions "
                                      "(--max_sessions, --max_scaling_bytes)"
                                    : "is no longer kept (--keep_expired)",
                     "; open a new one from exported state");
    return WithReason("SESSION_EXPIRED", absl::NotFoundError(message));
  }

  const uint64_t max_sessions_;
  const std::function<absl::Duration()> now_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  absl::flat_hash_map<std::string, Erased> forgotten_ ABSL_GUARDED_BY(mutex_);
  std::deque<std::string> forgotten_order_ ABSL_GUARDED_BY(mutex_);
  uint64_t live_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t serial_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_LEASE_TABLE_H_
