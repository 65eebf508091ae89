#ifndef FP8D_SERVER_SESSIONS_DRAIN_H_
#define FP8D_SERVER_SESSIONS_DRAIN_H_

#include <atomic>
#include <memory>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/messages/operations.h"
#include "server/sessions/session.h"

namespace fp8d {

// Brings each session of a server that is stopping to a point where it loses nothing, and pauses it
// there. Thread-safe.
class Drain {
 public:
  // After `patience`, sessions are paused whatever they hold.
  void Start(absl::Duration patience);
  bool started() const { return started_; }

  // An error once the drain has started.
  absl::Status CheckOpen() const;
  // When a call arrives; `session` may be null. The call counts as under way while the ticket
  // lives.
  using Ticket = std::shared_ptr<void>;
  absl::StatusOr<Ticket> Admit(const Call& call, const std::shared_ptr<Session>& session) const;

  // Once true in a drain, it stays so. Before one, it is true of a session that is moving.
  bool IsPaused(Session& session) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(session.mutex);
  // Whether the session's client has more to do before the server exits.
  bool WaitsFor(Session& session) const;

 private:
  bool IsOverdue() const;

  // Written once, before `started_`.
  absl::Duration deadline_;
  std::atomic<bool> started_ = false;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_DRAIN_H_
