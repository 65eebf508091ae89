#ifndef FP8D_CLIENT_CPP_RECOVERY_FAILOVER_H_
#define FP8D_CLIENT_CPP_RECOVERY_FAILOVER_H_

#include <memory>
#include <type_traits>
#include <utility>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/recovery/servers.h"
#include "client/cpp/transport/retry_budget.h"
#include "client/cpp/transport/server_binding.h"

namespace fp8d::client::internal {

// Where the calls of a client or a session go, across restarts and moves. Operations pass a gate,
// which shuts when one finds its server replaced or draining. Once all have left, one thread finds
// the next server. Thread-safe.
class Failover {
 public:
  Failover(std::shared_ptr<Servers> servers, std::shared_ptr<ServerBinding> binding)
      : servers_(std::move(servers)), binding_(std::move(binding)) {}
  virtual ~Failover() = default;

  const std::shared_ptr<Servers>& servers() const { return servers_; }
  // For calls that free something, which do not pass the gate.
  std::shared_ptr<ServerBinding> binding() const;

  // Does `work`, and does it again from its start on each next server. It takes a ServerBinding&,
  // returns an absl::Status or an absl::StatusOr, and must not call Run().
  template <typename Work, typename Result = std::invoke_result_t<Work, ServerBinding&>>
  Result Run(Work work) {
    if constexpr (std::is_same_v<Result, absl::Status>) {
      return Pass(work);
    } else {
      Result result;
      ABSL_RETURN_IF_ERROR(
          Pass([&](ServerBinding& binding) { return (result = work(binding)).status(); }));
      return result;
    }
  }

 protected:
  bool shut() const;
  // Does nothing if `binding` has been replaced already.
  void Shut(const ServerBinding& binding);
  // One try, which waits for no other thread. OK if the gate is open afterwards.
  absl::Status Reopen();

 private:
  // Whether another server has taken the place of one that is silent, or that answers NOT_FOUND.
  virtual bool HasLeft(const RetryingChannel& channel, bool silent) = 0;
  // Called by one thread at a time. After an outage it is called again.
  virtual absl::StatusOr<std::shared_ptr<ServerBinding>> Recover(
      const std::shared_ptr<ServerBinding>& old) = 0;

  absl::Status Pass(absl::FunctionRef<absl::Status(ServerBinding&)> work);
  absl::StatusOr<std::shared_ptr<ServerBinding>> Enter(RetryBudget& retry_budget);

  const std::shared_ptr<Servers> servers_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<ServerBinding> binding_ ABSL_GUARDED_BY(mutex_);
  int inside_ ABSL_GUARDED_BY(mutex_) = 0;
  bool shut_ ABSL_GUARDED_BY(mutex_) = false;
  bool recovering_ ABSL_GUARDED_BY(mutex_) = false;
};

// A client's own calls leave nothing behind, so any server will do.
class ClientFailover final : public Failover {
 public:
  using Failover::Failover;

 private:
  bool HasLeft(const RetryingChannel& channel, bool silent) override;
  absl::StatusOr<std::shared_ptr<ServerBinding>> Recover(
      const std::shared_ptr<ServerBinding>& old) override;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_RECOVERY_FAILOVER_H_
