#include "client/cpp/origin.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/wire.h"

namespace fp8d::client::internal {
namespace {

// Short, so that a client that dies does not hold the device's memory for long.
constexpr absl::Duration kHiddenLease = absl::Minutes(1);

}  // namespace

Origin::Origin(std::shared_ptr<Connection> connection) : connection_(std::move(connection)) {}

Origin::Origin(std::shared_ptr<Connection> connection, const SessionInfo& session)
    : connection_(std::move(connection)),
      session_id_(session.id),
      workspace_(std::make_shared<Workspace>(connection_, session, /*owns_session=*/false)) {}

std::shared_ptr<Workspace> Origin::workspace() const {
  absl::MutexLock lock(mutex_);
  return workspace_;
}

absl::StatusOr<std::shared_ptr<Workspace>> Origin::OpenWorkspace() {
  if (std::shared_ptr<Workspace> open = workspace()) return open;
  v1::CreateSessionRequest request;
  request.set_label("transfer");
  request.set_lease_seconds(
      absl::ToDoubleSeconds(std::min(kHiddenLease, connection_->limits().max_lease)));
  request.mutable_options()->set_history_len(1);
  ABSL_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::CreateSession, request));
  // If another thread was faster, this one ends after the lock is released.
  const auto made = std::make_shared<Workspace>(connection_, FromProto(response.session()),
                                                /*owns_session=*/true);
  absl::MutexLock lock(mutex_);
  if (workspace_ == nullptr) workspace_ = made;
  return workspace_;
}

absl::Status Origin::Persevere(absl::FunctionRef<absl::Status()> work) {
  const std::shared_ptr<Workspace> hidden = session_id_.empty() ? workspace() : nullptr;
  absl::Status status = work();
  if (hidden == nullptr || !absl::IsNotFound(status)) return status;
  Forget(hidden);
  return work();
}

absl::StatusOr<TransportChoice> Origin::ChooseTransport(const std::optional<Gpu>& gpu) {
  if (!connection_->may_share()) {
    return TransportChoice{Transport::kNetwork, connection_->options().transport == Transport::kAuto
                                                    ? kNeedsUnixAddress
                                                    : "it was asked for"};
  }
  TransportChoice choice;
  ABSL_RETURN_IF_ERROR(Persevere([&]() -> absl::Status {
    const absl::StatusOr<std::shared_ptr<Workspace>> open = OpenWorkspace();
    if (open.ok()) {
      ABSL_ASSIGN_OR_RETURN(choice, (*open)->Choose(gpu));
    } else if (CanDoWithout(open.status())) {
      choice.reason = absl::StrCat("no session for shared buffers: ", open.status().message());
      return absl::OkStatus();
    }
    return open.status();
  }));
  return choice;
}

absl::StatusOr<Tensor> Origin::Empty(DType dtype, Shape shape, const std::optional<Gpu>& gpu) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  std::shared_ptr<Range> range;
  if (size > 0 && connection_->may_share()) {
    ABSL_RETURN_IF_ERROR(Persevere([&]() -> absl::Status {
      const absl::StatusOr<std::shared_ptr<Workspace>> open = OpenWorkspace();
      if (!open.ok()) return CanDoWithout(open.status()) ? absl::OkStatus() : open.status();
      ABSL_ASSIGN_OR_RETURN(range, (*open)->TakeShared(size, gpu));
      return absl::OkStatus();
    }));
  }
  if (range == nullptr || range->segment().ordinal().has_value() != gpu.has_value()) {
    return Tensor::Allocate(dtype, std::move(shape), gpu);
  }
  return Tensor::Adopt(dtype, std::move(shape), {range, range->data()}, gpu);
}

void Origin::Trim() {
  const std::shared_ptr<Workspace> open = workspace();
  if (open == nullptr) return;
  open->Trim();
  if (session_id_.empty() && open->empty()) Forget(open);
}

bool Origin::CanDoWithout(const absl::Status& cause) const {
  const Transport wanted = connection_->options().transport;
  return absl::IsResourceExhausted(cause) &&
         (wanted == Transport::kAuto || wanted == Transport::kNetwork);
}

void Origin::Forget(const std::shared_ptr<Workspace>& hidden) {
  absl::MutexLock lock(mutex_);
  if (workspace_ == hidden) workspace_ = nullptr;
}

}  // namespace fp8d::client::internal
