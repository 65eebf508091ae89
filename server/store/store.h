#ifndef FP8D_SERVER_STORE_STORE_H_
#define FP8D_SERVER_STORE_STORE_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "core/scaling_state.h"
#include "core/snapshot.h"
#include "server/base/limits.h"
#include "server/messages/layer_record.h"

namespace fp8d {

// What a session has besides its scaling state.
struct SessionHead {
  std::string id;
  std::string owner;
  std::string label;
  std::string device;
  absl::Duration lease;
  uint32_t generation = 0;
};

// The part of that which changes.
struct SessionMarks {
  // As in fp8d.v1.Session.
  bool moving = false;
  // When its lease ran out, unless it has been used since.
  std::optional<absl::Time> expired_at;
};

struct StoredSession {
  SessionHead head;
  Snapshot state;
  // The last of its changes that `state` holds, and the bytes of those since its snapshot.
  int64_t position = 0;
  uint64_t journal_bytes = 0;
  LayerRecords layers;
  SessionMarks marks;
};

// Sessions on disk, each as a snapshot and a journal of later changes; docs/sessions.md has the
// format. A write that has returned survives the process, and after Sync() also the machine. A
// write that fails leaves nothing behind. Thread-safe.
class Store {
 public:
  static constexpr int kFormatVersion = 2;

  // Takes the directory for itself, and reads its sessions, oldest first. A store that is damaged
  // or of a later version is refused and left as it is. One on a full disk opens, and its writes
  // fail until there is room.
  static absl::StatusOr<std::unique_ptr<Store>> Open(const std::string& directory,
                                                     const Limits& limits,
                                                     std::vector<StoredSession>& sessions);
  virtual ~Store() = default;

  virtual absl::Status Add(const SessionHead& head, const Snapshot& state,
                           const LayerRecords& layers) = 0;
  virtual absl::Status Remove(std::string_view id) = 0;
  virtual absl::Status Mark(std::string_view id, const SessionMarks& marks) = 0;

  // Writes one call's changes. Returns the position of `change`, or 0 if it is empty. Nothing is
  // written for a session that has been removed.
  virtual absl::StatusOr<int64_t> Append(std::string_view id, const ScalingChange& change,
                                         const LayerRecords& layers) = 0;
  // Replaces the snapshot, and the changes up to `position`, with `state`.
  virtual absl::Status Compact(std::string_view id, const Snapshot& state, int64_t position) = 0;

  // UNAVAILABLE if it fails: what the disk holds is then unknown, and the server must stop.
  virtual absl::Status Sync() = 0;

  // Since it was opened.
  virtual uint64_t failed_writes() const = 0;
};

// About what it takes on disk.
uint64_t StoredBytes(const ScalingChange& change);

}  // namespace fp8d

#endif  // FP8D_SERVER_STORE_STORE_H_
