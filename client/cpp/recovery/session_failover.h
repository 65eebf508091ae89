#ifndef FP8D_CLIENT_CPP_RECOVERY_SESSION_FAILOVER_H_
#define FP8D_CLIENT_CPP_RECOVERY_SESSION_FAILOVER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <stop_token>
#include <string>

#include "client/cpp/recovery/failover.h"
#include "client/cpp/recovery/recovery_state.h"
#include "client/cpp/recovery/session_locator.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client::internal {

// Sends amaxes to the open step: the caller's, or after a recovery the recorded ones again.
// Returns how many were dropped.
absl::StatusOr<uint64_t> Observe(ServerBinding& binding, uint64_t step,
                                 absl::Span<const Observation> observations);

// Follows one session from server to server, and renews its lease. A Session shares it with its
// layers, blocks, handles and tensors. Thread-safe.
class SessionFailover final : public Failover {
 public:
  // Makes a lost layer again from this holder's copy.
  using RestoreLayer = absl::Status (*)(RecoveryState&, ServerBinding&, std::string_view name);

  // The `opener` made or imported the session, and is the one to move it.
  SessionFailover(const std::shared_ptr<Servers>& servers,
                  const std::shared_ptr<RetryingChannel>& channel, const v1::Session& session,
                  bool opener, bool keep_alive, RestoreLayer restore);

  const std::string& id() const { return id_; }
  uint64_t step() const { return step_; }
  void AdvanceStep(uint64_t step);
  RecoveryState& recovery_state() { return recovery_state_; }
  Strand& strand() { return strand_; }

  // Whether what was left on `channel` is where the session's calls go.
  bool IsOn(const RetryingChannel& channel) const;

  // As the methods of Session. Close() must be called before this object goes.
  absl::StatusOr<std::string> Export();
  absl::Status Close();
  void Release() { owned_ = false; }

 private:
  bool HasLeft(const RetryingChannel& channel, bool silent) override;
  absl::StatusOr<std::shared_ptr<ServerBinding>> Recover(
      const std::shared_ptr<ServerBinding>& old) override;

  // Renews the lease, and follows or moves the session if nothing else does. False once it is gone.
  bool Tend();
  // For the sake of other holders, which may be waiting for them.
  void RestoreLayers(RestoreLayer restore);
  // Asks a server that drains to wait for the move.
  void OfferToMove(RetryingChannel& channel);

  const std::string id_;
  std::atomic<uint64_t> step_;
  std::atomic<bool> opener_;
  std::atomic<bool> owned_;
  std::atomic<bool> ended_ = false;
  // Whether the lease's thread watches for a drain.
  std::atomic<bool> movable_;
  RecoveryState recovery_state_;
  SessionLocator locator_;
  Strand strand_;
  std::stop_source closing_;
  std::atomic<Ticker::Ticket> renewal_ = 0;
  std::atomic<Ticker::Ticket> restoring_ = 0;
  // The last in which that chore has tried every layer. Only the chore uses it.
  std::string restored_epoch_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_RECOVERY_SESSION_FAILOVER_H_
