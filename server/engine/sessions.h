#ifndef FP8D_SERVER_ENGINE_SESSIONS_H_
#define FP8D_SERVER_ENGINE_SESSIONS_H_

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "server/engine/session.h"
#include "server/limits.h"
#include "server/session/lease_table.h"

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
};

struct SessionDetail {
  SessionSummary summary;
  std::vector<SlotSnapshot> slots;
  std::vector<LayerInfo> layers;
};

// The live sessions, and the requests about them that need no device. Thread-safe.
class Sessions {
 public:
  Sessions(const Limits& limits, std::vector<std::string> devices);

  // A lease of 0 takes the default, and no device the one that has the fewest sessions.
  absl::StatusOr<SessionSummary> Open(const Snapshot& state, double lease_seconds,
                                      const std::string& label, std::string_view device = {});
  absl::StatusOr<SessionDetail> Get(std::string_view id, bool all_slots,
                                    const std::vector<std::string>& slots);
  std::vector<SessionSummary> List();
  absl::StatusOr<SessionSummary> Renew(std::string_view id);
  absl::Status Delete(std::string_view id) { return table_.Remove(id); }
  absl::StatusOr<Snapshot> Export(std::string_view id);

  // Renews the lease. The session cannot expire while the result is held.
  absl::StatusOr<std::shared_ptr<Session>> Acquire(std::string_view id);
  // Frees the sessions that have expired, and returns their number.
  size_t Sweep();
  size_t size() const { return table_.size(); }

 private:
  SessionSummary Summarize(const LeaseTable<Session>::Lease& lease) const;
  absl::StatusOr<size_t> ChooseDevice(std::string_view name);

  const Limits& limits_;
  const std::vector<std::string> devices_;
  LeaseTable<Session> table_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_SESSIONS_H_
