// The methods of Sessions that read the store, or bring it up to date.

#include <algorithm>
#include <utility>

#include "absl/log/log.h"
#include "absl/time/clock.h"
#include "server/sessions/sessions.h"

namespace fp8d {
namespace {

constexpr uint64_t kLeastJournalBytes = 64 << 10;

}  // namespace

absl::Status Sessions::Restore(const std::string& directory) {
  std::vector<StoredSession> stored;
  ABSL_ASSIGN_OR_RETURN(owned_store_, Store::Open(directory, limits_, stored));
  store_ = owned_store_.get();
  for (StoredSession& each : stored) {
    const SessionHead& head = each.head;
    absl::StatusOr<size_t> device = ChooseDevice(head.device);
    if (!device.ok()) device = ChooseDevice("");
    ScalingCharge charge(scaling_bytes_);
    charge.GrowUnchecked(ScalingBytes(each.state, each.layers));
    const auto session =
        std::make_shared<Session>(head, *device, std::exchange(each.state, {}),
                                  std::move(each.layers), std::move(charge), store_);
    session->position = each.position;
    session->journal_bytes = each.journal_bytes;
    session->marks = each.marks;
    std::optional<absl::Duration> kept_for;
    if (each.marks.expired_at) {
      // At least a lease, since its holder could not come back while the server was down.
      kept_for =
          std::max(limits_.keep_expired - (absl::Now() - *each.marks.expired_at), head.lease);
    }
    ABSL_RETURN_IF_ERROR(table_.Add(head.id, session, head.lease, kept_for).status());
  }
  LOG(INFO) << "restored " << stored.size() << " sessions from " << Quote(directory);
  return absl::OkStatus();
}

absl::Status Sessions::SetMoving(Session& session, bool moving) {
  if (session.marks.moving == moving) return absl::OkStatus();
  if (session.store != nullptr) {
    ABSL_RETURN_IF_ERROR(session.store->Mark(session.id, {moving, session.marks.expired_at}));
    ABSL_RETURN_IF_ERROR(session.store->Sync());
  }
  session.marks.moving = moving;
  return absl::OkStatus();
}

// A mark that is late or missing loses nothing: the session comes back, for at least a lease.
void Sessions::StoreExpiries() {
  Store* const store = store_;
  if (store == nullptr) return;
  for (const auto& lease : table_.List(/*include_expired=*/true)) {
    Session& session = *lease.session;
    const absl::MutexLock lock(session.mutex);
    if (lease.expired == session.marks.expired_at.has_value()) continue;
    session.marks.expired_at = lease.expired ? std::optional(absl::Now()) : std::nullopt;
    const absl::Status marked = store->Mark(session.id, session.marks);
    LOG_IF_EVERY_N_SEC(WARNING, !marked.ok(), 60) << "storing an expiry: " << marked.message();
  }
}

void Sessions::Compact() {
  Store* const store = store_;
  if (store == nullptr) return;
  for (const auto& lease : table_.List()) {
    Session& session = *lease.session;
    absl::ReleasableMutexLock lock(session.mutex);
    // So that snapshots add a fixed share to the journal's writes, however long histories are.
    const uint64_t snapshot_bytes =
        session.scaling.slot_count() * (64 + sizeof(float) * session.scaling.options().history_len);
    if (session.journal_bytes < std::max(snapshot_bytes, kLeastJournalBytes)) continue;
    const Snapshot state = session.scaling.Export();
    const int64_t position = session.position;
    // Also after a failure, or a full disk would be tried four times a second.
    session.journal_bytes = 0;
    lock.Release();
    const absl::Status compacted = store->Compact(session.id, state, position);
    LOG_IF_EVERY_N_SEC(WARNING, !compacted.ok(), 60) << "compacting: " << compacted.message();
  }
}

}  // namespace fp8d
