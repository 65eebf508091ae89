#include "client/cpp/recovery/failover.h"

namespace fp8d::client::internal {

std::shared_ptr<ServerBinding> Failover::binding() const {
  absl::MutexLock lock(mutex_);
  return binding_;
}

bool Failover::shut() const {
  absl::MutexLock lock(mutex_);
  return shut_;
}

void Failover::Shut(const ServerBinding& binding) {
  absl::MutexLock lock(mutex_);
  if (binding_.get() == &binding) shut_ = true;
}

absl::Status Failover::Reopen() {
  std::shared_ptr<ServerBinding> old;
  {
    absl::MutexLock lock(mutex_);
    if (!shut_) return absl::OkStatus();
    if (recovering_ || inside_ > 0) {
      return absl::UnavailableError(
          "the server has stopped or restarted, and no next one is ready");
    }
    recovering_ = true;
    old = binding_;
  }
  const ScopedBounds no_waiting(Bounds::Current().With(nullptr));
  absl::StatusOr<std::shared_ptr<ServerBinding>> next = Recover(old);
  absl::MutexLock lock(mutex_);
  recovering_ = false;
  ABSL_ASSIGN_OR_RETURN(binding_, std::move(next));
  shut_ = false;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<ServerBinding>> Failover::Enter(RetryBudget& retry_budget) {
  while (true) {
    if (absl::MutexLock lock(mutex_); !shut_) {
      ++inside_;
      return binding_;
    }
    const absl::Status status = Reopen();
    ABSL_RETURN_IF_ERROR(IsOutage(status) ? retry_budget.Pause(status) : status);
  }
}

absl::Status Failover::Pass(absl::FunctionRef<absl::Status(ServerBinding&)> work) {
  const ScopedDeadline deadline(servers_->options().call_timeout);
  std::shared_ptr<ServerBinding> binding;
  const auto has_left = [&] { return HasLeft(*binding->channel(), /*silent=*/true); };
  RetryBudget retry_budget(servers_->options().reconnect, has_left);
  const ScopedBounds scope(Bounds::Current().With(&retry_budget));
  absl::Status status;
  for (bool first = true;; first = false) {
    const std::shared_ptr<ServerBinding> before = std::move(binding);
    ABSL_ASSIGN_OR_RETURN(binding, Enter(retry_budget));
    // A session that is back on its server may have done the work there.
    const bool back = binding == before;
    retry_budget.Stay();
    if (!back) status = work(*binding);
    const bool displaced =
        !back && (IsDisplaced(status) || (absl::IsNotFound(status) && !IsSessionExpired(status) &&
                                          HasLeft(*binding->channel(), /*silent=*/false)));
    {
      absl::MutexLock lock(mutex_);
      --inside_;
      shut_ |= displaced;
    }
    if (!displaced) return status;
    if (!first) {
      ABSL_RETURN_IF_ERROR(retry_budget.Pause(status));
    }
  }
}

bool ClientFailover::HasLeft(const RetryingChannel& channel, bool silent) {
  if (!silent || !servers()->may_roam()) return false;
  const Survey survey = servers()->Look();
  return survey.Of(channel) == nullptr && survey.Vacant().ok();
}

absl::StatusOr<std::shared_ptr<ServerBinding>> ClientFailover::Recover(
    const std::shared_ptr<ServerBinding>&) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<RetryingChannel> channel, servers()->Look().Vacant());
  return std::make_shared<ServerBinding>(std::move(channel));
}

}  // namespace fp8d::client::internal
