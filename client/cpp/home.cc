#include "client/cpp/home.h"

namespace fp8d::client::internal {

std::shared_ptr<Origin> Home::origin() const {
  absl::MutexLock lock(mutex_);
  return origin_;
}

bool Home::shut() const {
  absl::MutexLock lock(mutex_);
  return shut_;
}

void Home::Shut(const Origin& origin) {
  absl::MutexLock lock(mutex_);
  if (origin_.get() == &origin) shut_ = true;
}

absl::Status Home::Reopen() {
  std::shared_ptr<Origin> old;
  {
    absl::MutexLock lock(mutex_);
    if (!shut_) return absl::OkStatus();
    if (recovering_ || inside_ > 0) {
      return absl::UnavailableError(
          "the server has stopped or restarted, and no next one is ready");
    }
    recovering_ = true;
    old = origin_;
  }
  const ScopedPatience none(nullptr);
  absl::StatusOr<std::shared_ptr<Origin>> next = Recover(old);
  absl::MutexLock lock(mutex_);
  recovering_ = false;
  ABSL_ASSIGN_OR_RETURN(origin_, std::move(next));
  shut_ = false;
  return absl::OkStatus();
}

absl::StatusOr<std::shared_ptr<Origin>> Home::Enter(Patience& patience) {
  while (true) {
    if (absl::MutexLock lock(mutex_); !shut_) {
      ++inside_;
      return origin_;
    }
    const absl::Status status = Reopen();
    ABSL_RETURN_IF_ERROR(IsOutage(status) ? patience.Pause(status) : status);
  }
}

absl::Status Home::Pass(absl::FunctionRef<absl::Status(Origin&)> work) {
  const ScopedDeadline deadline(servers_->options().call_timeout);
  std::shared_ptr<Origin> origin;
  const auto has_left = [&] { return HasLeft(*origin->connection(), /*silent=*/true); };
  Patience patience(servers_->options().reconnect, has_left);
  const ScopedPatience scope(&patience);
  absl::Status status;
  for (bool first = true;; first = false) {
    const std::shared_ptr<Origin> before = std::move(origin);
    ABSL_ASSIGN_OR_RETURN(origin, Enter(patience));
    // A session that is back on its server may have done the work there.
    const bool back = origin == before;
    patience.Stay();
    if (!back) status = work(*origin);
    const bool displaced =
        !back && (IsDisplaced(status) || (absl::IsNotFound(status) && !IsSessionExpired(status) &&
                                          HasLeft(*origin->connection(), /*silent=*/false)));
    {
      absl::MutexLock lock(mutex_);
      --inside_;
      shut_ |= displaced;
    }
    if (!displaced) return status;
    if (!first) {
      ABSL_RETURN_IF_ERROR(patience.Pause(status));
    }
  }
}

bool ClientHome::HasLeft(const Connection& connection, bool silent) {
  if (!silent || !servers()->may_roam()) return false;
  const Survey survey = servers()->Look();
  return survey.Of(connection) == nullptr && survey.Vacant().ok();
}

absl::StatusOr<std::shared_ptr<Origin>> ClientHome::Recover(const std::shared_ptr<Origin>&) {
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Connection> connection, servers()->Look().Vacant());
  return std::make_shared<Origin>(std::move(connection));
}

}  // namespace fp8d::client::internal
