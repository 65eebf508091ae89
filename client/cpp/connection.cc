#include "client/cpp/connection.h"

#include <grpcpp/channel.h>

#include <algorithm>
#include <random>
#include <string_view>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/channel.h"
#include "client/cpp/wire.h"

namespace fp8d::client {
namespace {

// Two renewals in a row can fail without losing the session.
constexpr int kRenewalsPerLease = 4;
// A cancellation waits for at most one pause.
constexpr absl::Duration kFirstPause = absl::Milliseconds(1);
constexpr absl::Duration kLongestPause = absl::Milliseconds(50);
constexpr int kMostLanes = 256;

std::string HandoverPathOf(std::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix://") && !absl::ConsumePrefix(&address, "unix:")) {
    return "";
  }
  return absl::StrCat(address, ".fd");
}

}  // namespace

bool IsSessionExpired(const absl::Status& status) {
  return internal::HasReason(status, "SESSION_EXPIRED");
}

namespace internal {

Connection::Connection(const std::shared_ptr<grpc::Channel>& channel, std::string address,
                       const ClientOptions& options,
                       std::shared_ptr<grpc::ChannelCredentials> credentials)
    : options_(options),
      address_(std::move(address)),
      credentials_(std::move(credentials)),
      handover_path_(HandoverPathOf(address_)),
      stub_(std::make_shared<Stub>(channel)),
      lanes_(address_.empty() ? 0 : std::clamp(options.connections, 1, kMostLanes) - 1) {}

absl::Status Connection::Handshake() {
  const auto [fewest, most] = std::minmax(options_.connections, options_.calls_in_flight);
  if (fewest < 1 || most > kMostLanes || options_.chunk_bytes == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("connections and calls_in_flight must be from 1 to ", kMostLanes,
                     ", and chunk_bytes above 0"));
  }
  if (options_.transport > Transport::kNetwork && !may_share()) {
    return absl::FailedPreconditionError(absl::StrCat("the transport ", Name(options_.transport),
                                                      " cannot be used: ", kNeedsUnixAddress));
  }
  if (!std::ranges::all_of(options_.token, absl::ascii_isgraph)) {
    return absl::InvalidArgumentError("the token must be printable ASCII, with no spaces");
  }
  const ScopedDeadline deadline(options_.connect_timeout);
  const auto response = std::make_shared<v1::GetServerInfoResponse>();
  const auto ask = [stub = stub_, wait = options_.wait_for_server,
                    response](grpc::ClientContext& context) {
    context.set_wait_for_ready(wait);
    return stub->GetServerInfo(&context, {}, response.get());
  };
  absl::Status answered = Attempt(Authorized(ask));
  if (absl::IsUnauthenticated(answered)) return answered;
  ABSL_RETURN_IF_ERROR(answered).SetPrepend()
      << "no fp8d server answers" << (address_.empty() ? "" : " at ") << address_ << ": ";
  info_ = FromProto(*response);
  return absl::OkStatus();
}

uint64_t Connection::message_room() const {
  // A bound on a call's ids and step.
  constexpr uint64_t kCallOverhead = 256;
  // Protobuf cannot encode 2 GiB, whatever the server allows.
  uint64_t limit = uint64_t{1} << 30;
  // One client may hold half of the queue.
  for (const uint64_t other :
       {limits().max_message_bytes, limits().max_queued_bytes / 2, options_.max_message_bytes}) {
    if (other != 0) limit = std::min(limit, other);
  }
  return limit - std::min(limit, kCallOverhead);
}

std::string Connection::UuidOf(const std::string& device) const {
  const auto found = std::ranges::find(info_.devices, device, &DeviceInfo::name);
  return found == info_.devices.end() ? "" : found->uuid;
}

Ticker::Ticket Connection::KeepAlive(const SessionInfo& session) {
  return renewer_.Add(
      std::max(session.lease / kRenewalsPerLease, absl::Milliseconds(1)),
      [this, id = session.id] { return !absl::IsNotFound(RenewSession(id).status()); });
}

absl::StatusOr<v1::CreateBufferResponse> Connection::CreateBuffer(const std::string& session_id,
                                                                  uint64_t size,
                                                                  v1::BufferKind kind) {
  v1::CreateBufferRequest request;
  request.set_session_id(session_id);
  request.set_size(size);
  request.set_kind(kind);
  return Call(&Stub::CreateBuffer, request);
}

absl::Status Connection::DeleteSession(const std::string& session_id) {
  v1::DeleteSessionRequest request;
  request.set_session_id(session_id);
  return CleanUp(&Stub::DeleteSession, request);
}

absl::Status Connection::DeleteBuffer(const std::string& session_id, const std::string& buffer_id) {
  v1::DeleteBufferRequest request;
  request.set_session_id(session_id);
  request.set_buffer_id(buffer_id);
  return CleanUp(&Stub::DeleteBuffer, request);
}

absl::StatusOr<SessionInfo> Connection::RenewSession(const std::string& session_id) {
  v1::RenewSessionRequest request;
  request.set_session_id(session_id);
  const ScopedDeadline deadline(options_.connect_timeout);
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::RenewSession, request));
  return FromProto(response.session());
}

const std::shared_ptr<Stub>& Connection::StubOf(size_t lane) {
  lane %= lanes_.size() + 1;
  if (lane == 0) return stub_;
  Lane& extra = lanes_[lane - 1];
  std::call_once(extra.opened, [&] {
    extra.stub = std::make_shared<Stub>(OpenChannel(address_, ChannelSettings(), credentials_));
  });
  return extra.stub;
}

RoundTrip Connection::Authorized(const RoundTrip& send) const {
  if (options_.token.empty()) return send;
  return [send, header = "Bearer " + options_.token](grpc::ClientContext& context) {
    context.AddMetadata("authorization", header);
    return send(context);
  };
}

absl::Status Connection::Invoke(const RoundTrip& plain) const {
  const RoundTrip send = Authorized(plain);
  absl::Status status = Attempt(send);
  if (status.ok()) return status;
  const absl::Time give_up = absl::Now() + options_.busy_timeout;
  // Clients that were refused together must not come back together.
  thread_local std::minstd_rand random(std::random_device{}());
  for (absl::Duration pause = kFirstPause; HasReason(status, "BUSY") && absl::Now() < give_up;
       pause = std::min(2 * pause, kLongestPause)) {
    absl::SleepFor(std::min(pause * std::uniform_real_distribution(0.5, 1.0)(random),
                            Bounds::Current().deadline - absl::Now()));
    status = Attempt(send);
  }
  return status;
}

}  // namespace internal
}  // namespace fp8d::client
