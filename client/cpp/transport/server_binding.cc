#include "client/cpp/transport/server_binding.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/wire.h"

namespace fp8d::client::internal {
namespace {

// Short, so that a client that dies does not hold the device's memory for long.
constexpr absl::Duration kHiddenLease = absl::Minutes(1);

}  // namespace

ServerBinding::ServerBinding(std::shared_ptr<RetryingChannel> channel)
    : channel_(std::move(channel)) {}

ServerBinding::ServerBinding(std::shared_ptr<RetryingChannel> channel, const SessionInfo& session)
    : channel_(std::move(channel)),
      session_id_(session.id),
      buffers_(std::make_shared<TransferBuffers>(channel_, session, /*owns_session=*/false)) {}

std::shared_ptr<TransferBuffers> ServerBinding::buffers() const {
  absl::MutexLock lock(mutex_);
  return buffers_;
}

absl::StatusOr<std::shared_ptr<TransferBuffers>> ServerBinding::OpenBuffers() {
  if (std::shared_ptr<TransferBuffers> open = buffers()) return open;
  v1::CreateSessionRequest request;
  request.set_label("transfer");
  request.set_lease_seconds(
      absl::ToDoubleSeconds(std::min(kHiddenLease, channel_->limits().max_lease)));
  request.mutable_options()->set_history_len(1);
  ABSL_ASSIGN_OR_RETURN(const auto response, channel_->Call(&Stub::CreateSession, request));
  // If another thread was faster, this one ends after the lock is released.
  const auto made = std::make_shared<TransferBuffers>(channel_, FromProto(response.session()),
                                                      /*owns_session=*/true);
  absl::MutexLock lock(mutex_);
  if (buffers_ == nullptr) buffers_ = made;
  return buffers_;
}

absl::Status ServerBinding::RetryIfSessionLost(absl::FunctionRef<absl::Status()> work) {
  const std::shared_ptr<TransferBuffers> hidden = session_id_.empty() ? buffers() : nullptr;
  absl::Status status = work();
  if (hidden == nullptr || !absl::IsNotFound(status)) return status;
  Forget(hidden);
  return work();
}

absl::StatusOr<TransportChoice> ServerBinding::ChooseTransport(const std::optional<Gpu>& gpu) {
  if (!channel_->may_share()) {
    return TransportChoice{Transport::kNetwork, channel_->options().transport == Transport::kAuto
                                                    ? kNeedsUnixAddress
                                                    : "it was asked for"};
  }
  TransportChoice choice;
  ABSL_RETURN_IF_ERROR(RetryIfSessionLost([&]() -> absl::Status {
    const absl::StatusOr<std::shared_ptr<TransferBuffers>> open = OpenBuffers();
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

absl::StatusOr<Tensor> ServerBinding::Empty(DType dtype, Shape shape,
                                            const std::optional<Gpu>& gpu) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  std::shared_ptr<Range> range;
  if (size > 0 && channel_->may_share()) {
    ABSL_RETURN_IF_ERROR(RetryIfSessionLost([&]() -> absl::Status {
      const absl::StatusOr<std::shared_ptr<TransferBuffers>> open = OpenBuffers();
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

void ServerBinding::Trim() {
  const std::shared_ptr<TransferBuffers> open = buffers();
  if (open == nullptr) return;
  open->Trim();
  if (session_id_.empty() && open->empty()) Forget(open);
}

bool ServerBinding::CanDoWithout(const absl::Status& cause) const {
  const Transport wanted = channel_->options().transport;
  return absl::IsResourceExhausted(cause) &&
         (wanted == Transport::kAuto || wanted == Transport::kNetwork);
}

void ServerBinding::Forget(const std::shared_ptr<TransferBuffers>& hidden) {
  absl::MutexLock lock(mutex_);
  if (buffers_ == hidden) buffers_ = nullptr;
}

}  // namespace fp8d::client::internal
