#include "server/sessions/sessions.h"

#include <algorithm>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/log/log.h"
#include "absl/strings/str_join.h"
#include "server/base/clock.h"
#include "server/base/errors.h"
#include "server/base/random_id.h"
#include "server/messages/validate.h"

namespace fp8d {
namespace {

// For the import that follows an export, before another client may take the move for abandoned.
constexpr absl::Duration kTimeToMove = absl::Seconds(10);

// Sorted by name.
std::vector<LayerRecord> CopyRecords(const Session& session, bool only_lost) {
  std::vector<LayerRecord> records;
  for (const auto& [name, record] : session.records) {
    if (!only_lost || !session.layers.contains(name)) records.push_back(*record);
  }
  std::ranges::sort(records, {}, &LayerRecord::name);
  return records;
}

// What a session loses when it expires.
struct SessionMemory {
  Named<const Layer> layers;
  Named<const Handle> handles;
  Named<Buffer> buffers;
};

}  // namespace

Sessions::Sessions(const Limits& limits, std::vector<std::string> devices)
    : limits_(limits), devices_(std::move(devices)), table_(limits.max_sessions) {}

absl::StatusOr<size_t> Sessions::ChooseDevice(std::string_view name) {
  if (!name.empty()) {
    const auto found = std::ranges::find(devices_, name);
    if (found != devices_.end()) return found - devices_.begin();
    return Invalid("the device ", Quote(name),
                   " is not among the server's: ", absl::StrJoin(devices_, ", "));
  }
  if (devices_.size() == 1) return 0;
  std::vector<size_t> load(devices_.size());
  for (const auto& lease : table_.List()) ++load[lease.session->device];
  return std::ranges::min_element(load) - load.begin();
}

absl::StatusOr<SessionSummary> Sessions::Open(const Snapshot& state, const Request& request) {
  const auto& [lease_seconds, label, device, owner, id, generation, layers] = request;
  ABSL_RETURN_IF_ERROR(drain_.CheckOpen());
  if (!id.empty() && !IsRandomId(id)) {
    return Invalid("session_id is ", Quote(id), ", but must be one that a server has given out");
  }
  ABSL_RETURN_IF_ERROR(Validate(state, limits_));
  ABSL_RETURN_IF_ERROR(
      CheckLimit("bytes in the label", label.size(), limits_.max_name_bytes, "max_name_bytes"));
  if (!(lease_seconds >= 0)) {
    return Invalid("lease_seconds is ", lease_seconds, ", but must be 0 or more");
  }
  const absl::Duration length = lease_seconds > 0
                                    ? absl::Seconds(lease_seconds)
                                    : std::min(limits_.default_lease, limits_.max_lease);
  if (length > limits_.max_lease) {
    return absl::ResourceExhaustedError(
        absl::StrCat("a lease of ", lease_seconds, "s is over the limit of ",
                     absl::FormatDuration(limits_.max_lease), " (--max_lease)"));
  }
  ABSL_ASSIGN_OR_RETURN(const size_t index, ChooseDevice(device));
  const SessionHead head{
      id.empty() ? RandomId() : id, owner, label, devices_[index], length, generation};
  ABSL_ASSIGN_OR_RETURN(const auto lease, Add(head, index, state, layers));
  // A session that moves is about to be deleted where its steps were stored.
  ABSL_RETURN_IF_ERROR(!id.empty() && stored() ? store_.load()->Sync() : absl::OkStatus());
  return Summarize(lease);
}

absl::StatusOr<LeaseTable<Session>::Lease> Sessions::Add(const SessionHead& head, size_t device,
                                                         const Snapshot& state,
                                                         const LayerRecords& layers) {
  Store* const store = store_;
  std::shared_ptr<Session> replaced;  // Its memory is freed after the lock is released.
  const absl::MutexLock lock(ids_mutex_);
  ABSL_ASSIGN_OR_RETURN(replaced, FindReplaced(head));
  ScalingCharge charge(scaling_bytes_);
  ABSL_RETURN_IF_ERROR(charge.Grow(ScalingBytes(state, layers), limits_,
                                   replaced != nullptr ? replaced->charge.bytes() : 0));
  const auto session =
      std::make_shared<Session>(head, device, state, layers, std::move(charge), store);
  ABSL_RETURN_IF_ERROR(store != nullptr ? store->Add(head, session->scaling.Export(), layers)
                                        : absl::OkStatus());
  auto lease = table_.Add(head.id, session, head.lease);
  if (!lease.ok() && store != nullptr) store->Remove(head.id).IgnoreError();
  return lease;
}

absl::StatusOr<std::shared_ptr<Session>> Sessions::FindReplaced(const SessionHead& head) {
  const auto is_same = [&](const std::weak_ptr<Session>& ending) {
    const std::shared_ptr<Session> other = ending.lock();
    return other != nullptr && other->id == head.id;
  };
  absl::Status taken =
      absl::AlreadyExistsError(absl::StrCat("session ", Quote(head.id), " is on this server"));
  if (std::ranges::any_of(ending_, is_same)) return taken;
  const auto found = table_.Find(head.id);
  if (!found.ok()) return nullptr;
  Session& old = *found->session;
  if (old.owner != head.owner || old.generation >= head.generation) return taken;
  // A call in flight would write to the store under the new session's id.
  if (const absl::MutexLock lock(old.mutex); !old.marks.moving || old.calls > 0) return taken;
  // Once it is live, its place in the table is sure.
  ABSL_RETURN_IF_ERROR(table_.Renew(head.id).status());
  return found->session;
}

absl::Status Sessions::CheckOwner(std::string_view id, std::string_view owner) {
  if (id.empty()) return absl::OkStatus();
  const auto lease = table_.Find(id);
  return lease.ok() && lease->session->owner != owner ? NoSuchSession(id) : absl::OkStatus();
}

absl::Status Sessions::Delete(std::string_view id) {
  // Its memory is freed after the lock is released.
  ABSL_ASSIGN_OR_RETURN(const auto lease, table_.Find(id));
  absl::ReleasableMutexLock lock(ids_mutex_);
  // The store comes first, so that a session which a full disk keeps is not reported as deleted.
  Store* const store = store_;
  ABSL_RETURN_IF_ERROR(
      In(store != nullptr ? store->Remove(id) : absl::OkStatus(), "the session was not deleted"));
  ABSL_RETURN_IF_ERROR(table_.Remove(id));
  ending_.push_back(lease.session);
  lock.Release();
  return store != nullptr ? store->Sync() : absl::OkStatus();
}

SessionSummary Sessions::Summarize(const LeaseTable<Session>::Lease& lease) const {
  Session& session = *lease.session;
  const absl::MutexLock lock(session.mutex);
  return {.id = session.id,
          .label = session.label,
          .options = session.scaling.options(),
          .step = session.scaling.step(),
          .lease = lease.length,
          .expires_in = lease.remaining,
          .device = devices_[session.device],
          .slot_count = session.scaling.slot_count(),
          .layer_count = session.layers.size(),
          .handle_count = session.handles.size(),
          .memory_bytes = *session.account,
          .paused = drain_.IsPaused(session),
          .generation = session.generation,
          .moving = session.marks.moving,
          .expired = lease.expired,
          .epoch = session.epoch};
}

absl::StatusOr<SessionDetail> Sessions::Get(std::string_view id, bool all_slots,
                                            const std::vector<std::string>& slots,
                                            bool all_health) {
  ABSL_RETURN_IF_ERROR(CheckLimit("slots asked for", slots.size(), limits_.max_slots, "max_slots"));
  ABSL_ASSIGN_OR_RETURN(const auto lease, table_.Find(id));
  SessionDetail detail{Summarize(lease)};
  Session& session = *lease.session;
  const absl::MutexLock lock(session.mutex);
  detail.summary.step = session.scaling.step();  // The step that the slots belong to.
  if (all_slots) detail.slots = session.scaling.Export().slots;
  absl::flat_hash_set<std::string_view> seen;
  for (size_t i = 0; !all_slots && i < slots.size(); ++i) {
    if (!seen.insert(slots[i]).second) continue;
    std::optional<SlotSnapshot> slot = session.scaling.FindSlot(slots[i]);
    if (!slot) {
      return absl::NotFoundError(absl::StrCat("slot ", Quote(slots[i]), " is not in this session"));
    }
    detail.slots.push_back(*std::move(slot));
  }
  for (const auto& [name, layer] : session.layers) detail.layers.push_back(layer->info);
  std::ranges::sort(detail.layers, {}, &LayerInfo::name);
  detail.lost_layers = CopyRecords(session, /*only_lost=*/true);
  detail.health = session.health.Worst(all_health ? SIZE_MAX : kWorstOperands);
  return detail;
}

std::vector<SessionSummary> Sessions::List(std::string_view owner, bool include_expired) {
  std::vector<SessionSummary> summaries;
  for (const auto& lease : table_.List(include_expired)) {
    if (lease.session->owner != owner) continue;
    SessionSummary& summary = summaries.emplace_back(Summarize(lease));
    const absl::MutexLock lock(lease.session->mutex);
    for (OperandHealth& worst : lease.session->health.Worst(1)) {
      if (worst.health.quality) summary.worst = std::move(worst);
    }
  }
  return summaries;
}

std::vector<LabelledHealth> Sessions::WorstOperands() {
  std::vector<LabelledHealth> worst;
  for (const auto& lease : table_.List(/*include_expired=*/false)) {
    Session& session = *lease.session;
    const absl::MutexLock lock(session.mutex);
    for (OperandHealth& operand : session.health.Worst(kWorstOperands)) {
      if (operand.health.quality) worst.push_back({std::move(operand), session.label});
    }
    KeepWorst(worst, kWorstOperands);
  }
  return worst;
}

absl::StatusOr<SessionSummary> Sessions::Renew(std::string_view id, std::optional<bool> movable,
                                               std::optional<bool> resume) {
  ABSL_RETURN_IF_ERROR(resume.value_or(movable == false) ? Resume(id) : absl::OkStatus());
  ABSL_ASSIGN_OR_RETURN(const auto lease, table_.Renew(id));
  Session& session = *lease.session;
  if (const absl::MutexLock lock(session.mutex); movable) session.movable = *movable;
  return Summarize(lease);
}

absl::Status Sessions::Resume(std::string_view id) {
  const absl::MutexLock ids_lock(ids_mutex_);
  ABSL_ASSIGN_OR_RETURN(const auto lease, table_.Find(id));
  Session& session = *lease.session;
  const absl::MutexLock lock(session.mutex);
  if (session.marks.moving && !drain_.started() &&
      MonotonicNow() < session.move_began + kTimeToMove) {
    return WithReason("DRAINING",
                      absl::UnavailableError("the session has just been exported for a move, which "
                                             "may still finish; try again later"));
  }
  return SetMoving(session, false);
}

absl::StatusOr<SessionExport> Sessions::Export(std::string_view id, std::optional<bool> for_move) {
  ABSL_ASSIGN_OR_RETURN(const auto lease, table_.Find(id));
  if (!lease.expired) table_.Renew(id).IgnoreError();
  Session& session = *lease.session;
  const absl::MutexLock lock(session.mutex);
  // Asked first, so that a session which the drain can pause stays paused if the move is given up.
  const bool paused = drain_.IsPaused(session);
  if (!for_move.value_or(paused && session.movable)) return SessionExport{session.scaling.Export()};
  // Before the state leaves, so that a crash cannot bring this copy back as the live one.
  ABSL_RETURN_IF_ERROR(SetMoving(session, true));
  session.move_began = MonotonicNow();
  if (session.calls > 0) {
    return Busy(absl::ResourceExhaustedError(
        "the session is paused, but its last calls have not ended; export it again"));
  }
  return SessionExport{session.scaling.Export(), CopyRecords(session, /*only_lost=*/false)};
}

uint64_t Sessions::CopyBytes(std::string_view id, uint64_t slots) {
  const auto lease = table_.Find(id);
  if (!lease.ok()) return 0;
  Session& session = *lease->session;
  const absl::MutexLock lock(session.mutex);
  uint64_t bytes = std::min<uint64_t>(slots, session.scaling.slot_count()) *
                   (SlotBytes("", session.scaling.options()) + limits_.max_name_bytes);
  for (const auto& [name, record] : session.records) bytes += RecordBytes(name);
  return std::min(bytes, session.charge.bytes());
}

absl::StatusOr<std::shared_ptr<Session>> Sessions::Acquire(std::string_view id) {
  ABSL_ASSIGN_OR_RETURN(auto lease, table_.Renew(id));
  return std::move(lease.session);
}

size_t Sessions::Undrained() {
  return std::ranges::count_if(table_.List(),
                               [&](const auto& lease) { return drain_.WaitsFor(*lease.session); });
}

void Sessions::TrimReplies(absl::Duration age) {
  for (const auto& lease : table_.List(/*include_expired=*/true)) lease.session->replies.Trim(age);
}

size_t Sessions::Sweep() {
  // These two are freed after the locks are released.
  std::vector<SessionMemory> freed;
  std::vector<std::shared_ptr<Session>> erased;
  const absl::MutexLock lock(ids_mutex_);
  std::erase_if(ending_, [](const auto& ending) { return ending.expired(); });
  table_.Expire(limits_.keep_expired, [&](Session& session) {
    const absl::MutexLock session_lock(session.mutex);
    freed.push_back({std::exchange(session.layers, {}), std::exchange(session.handles, {}),
                     std::exchange(session.buffers, {})});
    session.health = {};
    session.movable = false;
    session.epoch = RandomNumber();
    session.has_expired = true;
    // Not its id, which grants access.
    LOG(INFO) << "the session labelled " << Quote(session.label) << " expired at step "
              << session.scaling.step();
  });
  // Half, so that live sessions always have the rest.
  erased = table_.Erase(limits_.max_scaling_bytes / 2, [](const Session& session) {
    return Footprint{session.owner, session.charge.bytes()};
  });
  for (const auto& session : erased) {
    LOG(INFO) << "erased the expired session labelled " << Quote(session->label);
    // One that a full disk keeps is erased again after the next start.
    const absl::Status removed =
        session->store != nullptr ? session->store->Remove(session->id) : absl::OkStatus();
    LOG_IF_EVERY_N_SEC(WARNING, !removed.ok(), 60) << "removing a session: " << removed.message();
  }
  StoreExpiries();
  return freed.size();
}

}  // namespace fp8d
