#ifndef FP8D_CLIENT_CPP_RECOVERY_SESSION_LOCATOR_H_
#define FP8D_CLIENT_CPP_RECOVERY_SESSION_LOCATOR_H_

#include <cstdint>
#include <memory>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/recovery/servers.h"

namespace fp8d::client::internal {

// Finds one session after a restart or a move. For the session's opener, it also moves it.
// Thread-safe, but one Locate() runs at a time.
class SessionLocator {
 public:
  SessionLocator(Servers& servers, std::shared_ptr<RetryingChannel> channel,
                 const v1::Session& session);

  // The server that had the session last.
  std::shared_ptr<RetryingChannel> last() const;
  // The session's state, while only this object has it; otherwise null.
  std::shared_ptr<const v1::SessionState> carried() const;

  // One try at a server that runs the session's calls, with a copy that is not stale. An outage
  // means that there may be one later.
  absl::StatusOr<Sighting> Locate(bool opener);

  // The server whose copy waits for a move that nobody finishes, if every server answers and none
  // has a newer one. Otherwise null.
  std::shared_ptr<RetryingChannel> FindStranded() const;

  // How far the session is known to have come.
  Progress seen() const;
  void SeeStep(uint64_t step);

 private:
  absl::StatusOr<Sighting> Move(const Sighting& holder, Survey survey);
  absl::StatusOr<Sighting> Place(const v1::SessionState& state, const Survey& survey);
  absl::StatusOr<v1::Session> Import(const v1::SessionState& state, const Sighting& target);
  bool MayTurnUp(const Survey& survey, bool opener) const;
  Sighting Arrive(const Sighting& server);

  Servers& servers_;
  // All but the state. Its generation is the highest that a copy may have.
  v1::ImportSessionRequest import_;
  // Whether the last server was seen to drain.
  bool drained_ = false;
  // Where an import was sent that has no answer yet. A copy there is that import's, and not stale.
  std::shared_ptr<RetryingChannel> importing_;
  mutable absl::Mutex mutex_;
  Progress seen_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<RetryingChannel> last_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<const v1::SessionState> carried_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_RECOVERY_SESSION_LOCATOR_H_
