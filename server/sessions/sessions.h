#ifndef FP8D_SERVER_SESSIONS_SESSIONS_H_
#define FP8D_SERVER_SESSIONS_SESSIONS_H_

#include <atomic>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/sessions/drain.h"
#include "server/sessions/lease_table.h"
#include "server/sessions/session.h"

namespace fp8d {

// Mirrors fp8d.v1.Session.
struct SessionSummary {
  std::string id;
  std::string label;
  ScalingOptions options;
  uint64_t step = 0;
  absl::Duration lease;
  absl::Duration expires_in;
  std::string device;
  uint64_t slot_count = 0;
  uint64_t layer_count = 0;
  uint64_t handle_count = 0;
  uint64_t memory_bytes = 0;
  bool paused = false;
  uint32_t generation = 0;
  bool moving = false;
  bool expired = false;
  uint64_t epoch = 0;
  std::optional<OperandHealth> worst;
};

struct SessionDetail {
  SessionSummary summary;
  std::vector<SlotSnapshot> slots;
  std::vector<LayerInfo> layers;
  std::vector<LayerRecord> lost_layers;
  std::vector<OperandHealth> health;
};

struct SessionExport {
  Snapshot state;
  // Only for a move.
  std::vector<LayerRecord> layers;
};

// The sessions, and the requests about them that need no device. Thread-safe.
class Sessions {
 public:
  Sessions(const Limits& limits, std::vector<std::string> devices);

  // Takes up the sessions that are stored in `directory`, and stores all there from now on. Call it
  // before any session is opened.
  absl::Status Restore(const std::string& directory);

  struct Request {
    // 0 takes the default.
    double lease_seconds = 0;
    std::string label;
    // Empty takes the one that has the fewest sessions.
    std::string device;
    std::string owner;
    // Empty takes a new one.
    std::string id;
    uint32_t generation = 0;
    // Of a session that moves.
    LayerRecords layers;
  };
  absl::StatusOr<SessionSummary> Open(const Snapshot& state, const Request& request);
  // To all but its owner, a session does not exist. Other faults are left to the request itself.
  absl::Status CheckOwner(std::string_view id, std::string_view owner);
  absl::StatusOr<SessionDetail> Get(std::string_view id, bool all_slots,
                                    const std::vector<std::string>& slots, bool all_health = false);
  std::vector<SessionSummary> List(std::string_view owner, bool include_expired = false);
  // The worst sampled operands of all live sessions.
  std::vector<LabelledHealth> WorstOperands();
  absl::StatusOr<SessionSummary> Renew(std::string_view id, std::optional<bool> movable = {},
                                       std::optional<bool> resume = {});
  absl::Status Delete(std::string_view id);
  // `for_move` is as in fp8d.v1.ExportSessionRequest.
  absl::StatusOr<SessionExport> Export(std::string_view id, std::optional<bool> for_move = false);
  // A bound on the size of a copy of the session's layer records and of that many slots. It is 0 if
  // there is no such session.
  uint64_t CopyBytes(std::string_view id, uint64_t slots);

  // Renews the lease. The session cannot expire while the result is held.
  absl::StatusOr<std::shared_ptr<Session>> Acquire(std::string_view id);
  // Frees the memory of the sessions whose leases have run out, and returns their number. Erases
  // those that have been kept for long enough.
  size_t Sweep();
  // Gives a new snapshot to each stored session whose journal has outgrown its last.
  void Compact();
  void TrimReplies(absl::Duration age);
  size_t size(bool include_expired = false) const { return table_.size(include_expired); }
  bool stored() const { return store_ != nullptr; }

  Drain& drain() { return drain_; }
  const Drain& drain() const { return drain_; }
  // The number of sessions that the drain still waits for.
  size_t Undrained();
  uint64_t failed_writes() const {
    const Store* const store = store_;
    return store != nullptr ? store->failed_writes() : 0;
  }

 private:
  SessionSummary Summarize(const LeaseTable<Session>::Lease& lease) const;
  absl::StatusOr<LeaseTable<Session>::Lease> Add(const SessionHead& head, size_t device,
                                                 const Snapshot& state, const LayerRecords& layers);
  // The copy that `head` may take the place of; null if its id is free.
  absl::StatusOr<std::shared_ptr<Session>> FindReplaced(const SessionHead& head)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(ids_mutex_);
  absl::Status Resume(std::string_view id);
  // These two tell the store, if there is one.
  absl::Status SetMoving(Session& session, bool moving)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(session.mutex);
  void StoreExpiries();
  absl::StatusOr<size_t> ChooseDevice(std::string_view name);

  const Limits& limits_;
  const std::vector<std::string> devices_;
  std::unique_ptr<Store> owned_store_;
  // The same, for Sweep() and Compact(), which may run during Restore().
  std::atomic<Store*> store_ = nullptr;
  const ScalingCharge::Total scaling_bytes_ = std::make_shared<std::atomic<uint64_t>>(0);
  Drain drain_;
  // Held to open, resume or end a session, so that the table and the store agree on an id that is
  // reused.
  absl::Mutex ids_mutex_;
  // Deleted, but perhaps with calls in flight, which would write to the store under their ids.
  std::vector<std::weak_ptr<Session>> ending_ ABSL_GUARDED_BY(ids_mutex_);
  LeaseTable<Session> table_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_SESSIONS_H_
