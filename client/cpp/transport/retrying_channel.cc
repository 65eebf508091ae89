#include "client/cpp/transport/retrying_channel.h"

#include <grpcpp/channel.h>

#include <grpcpp/create_channel.h>

#include <algorithm>
#include <random>
#include <string_view>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "absl/time/clock.h"
#include "client/cpp/tensors/wire.h"
#include "client/cpp/transport/grpc_channel.h"

namespace fp8d::client {
namespace {

constexpr absl::Duration kFirstPause = absl::Milliseconds(1);
constexpr absl::Duration kLongestPause = absl::Milliseconds(50);
constexpr absl::Duration kLastBriefPause = absl::Milliseconds(500);

// A server that shuts down cancels the calls that it has not begun.
bool IsCutOff(const absl::Status& status) {
  if (absl::IsCancelled(status)) return !internal::Bounds::Current().stop.stop_requested();
  return absl::IsUnavailable(status) && !internal::IsDisplaced(status);
}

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

bool NeedsRestartStep(const absl::Status& status) {
  return internal::HasReason(status, "STEP_LOST") || internal::IsAlreadyApplied(status);
}

namespace internal {

absl::Duration RenewalPeriod(absl::Duration lease) {
  // Two renewals in a row can fail without losing the session.
  return std::max(lease / 4, absl::Milliseconds(1));
}

RetryingChannel::RetryingChannel(Address address, const ClientOptions& options,
                                 std::shared_ptr<Credentials> credentials,
                                 const std::shared_ptr<grpc::Channel>& channel)
    : options_(options),
      address_(std::move(address)),
      credentials_(std::move(credentials)),
      handover_path_(HandoverPathOf(address_.target)),
      given_channel_(channel) {}

absl::StatusOr<v1::GetServerInfoResponse> RetryingChannel::Handshake() {
  if (options_.transport > Transport::kNetwork && !may_share()) {
    return absl::FailedPreconditionError(absl::StrCat("the transport ", Name(options_.transport),
                                                      " cannot be used: ", kNeedsUnixAddress));
  }
  const ScopedDeadline deadline(options_.connect_timeout);
  const auto response = std::make_shared<v1::GetServerInfoResponse>();
  absl::Status answered = SendUntilAdmitted([&] {
    const auto ask = [stub = LaneOf(0).stub, response](grpc::ClientContext& context) {
      return stub->GetServerInfo(&context, {}, response.get());
    };
    const std::string authorization = credentials_->authorization();
    const Metadata::value_type metadata[] = {{"authorization", authorization}};
    return Attempt(ask, metadata);
  });
  if (absl::IsUnauthenticated(answered)) return answered;
  ABSL_RETURN_IF_ERROR(answered).SetPrepend()
      << "no fp8d server answers" << (address_.target.empty() ? "" : " at ") << address_.Describe()
      << ": ";
  credentials_->NoteAccepted();
  info_ = FromProto(*response);
  return *response;
}

std::shared_ptr<RetryingChannel> RetryingChannel::ForSession(const v1::Session& session) const {
  auto next = std::make_shared<RetryingChannel>(address_, options_, credentials_, given_channel_);
  next->info_ = info_;
  next->lanes_ = lanes_;
  next->epoch_ = std::to_string(session.epoch());
  return next;
}

uint64_t RetryingChannel::message_room() const {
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

absl::StatusOr<v1::CreateBufferResponse> RetryingChannel::CreateBuffer(
    const std::string& session_id, uint64_t size, v1::BufferKind kind) {
  v1::CreateBufferRequest request;
  request.set_session_id(session_id);
  request.set_size(size);
  request.set_kind(kind);
  return Call(&Stub::CreateBuffer, request);
}

absl::Status RetryingChannel::DeleteSession(const std::string& session_id) {
  v1::DeleteSessionRequest request;
  request.set_session_id(session_id);
  const uint64_t before = resends_;
  const absl::Status status = CleanUp(&Stub::DeleteSession, request);
  // The first copy may have deleted it.
  return absl::IsNotFound(status) && resends_ != before ? absl::OkStatus() : status;
}

absl::Status RetryingChannel::DeleteBuffer(const std::string& session_id,
                                           const std::string& buffer_id) {
  v1::DeleteBufferRequest request;
  request.set_session_id(session_id);
  request.set_buffer_id(buffer_id);
  return CleanUp(&Stub::DeleteBuffer, request);
}

absl::StatusOr<v1::Session> RetryingChannel::GetSession(const std::string& session_id) {
  v1::GetSessionRequest request;
  request.set_session_id(session_id);
  ABSL_ASSIGN_OR_RETURN(const auto response, Ask(&Stub::GetSession, request));
  return response.session();
}

absl::StatusOr<v1::Session> RetryingChannel::RenewSession(const std::string& session_id,
                                                          std::optional<bool> movable,
                                                          std::optional<bool> resume) {
  v1::RenewSessionRequest request;
  request.set_session_id(session_id);
  if (movable) request.set_movable(*movable);
  if (resume) request.set_resume(*resume);
  ABSL_ASSIGN_OR_RETURN(const auto response, Ask(&Stub::RenewSession, request));
  return response.session();
}

RetryingChannel::Lane RetryingChannel::LaneOf(size_t lane) {
  std::shared_ptr<grpc::ChannelCredentials> credentials = credentials_->channel();
  const absl::MutexLock lock(lanes_->mutex);
  lanes_->all.resize(given_channel_ != nullptr ? 1 : options_.connections);
  Lane& found = lanes_->all[lane % lanes_->all.size()];
  if (found.credentials == credentials) return found;
  grpc::ChannelArguments settings = ChannelSettings();
  if (!address_.authority.empty()) {
    settings.SetString(GRPC_ARG_DEFAULT_AUTHORITY, address_.authority);
    // The name that no_proxy would match is gone, and a proxy could not reach a replica's IP.
    settings.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  }
  found.channel = given_channel_ != nullptr
                      ? given_channel_
                      : grpc::CreateCustomChannel(address_.target, credentials, settings);
  found.stub = std::make_shared<Stub>(found.channel);
  found.credentials = std::move(credentials);
  return found;
}

RetryingChannel::CallId RetryingChannel::NextCallId() {
  const absl::MutexLock lock(callers_mutex_);
  if (idle_callers_.empty()) {
    std::random_device random;
    return {std::uniform_int_distribution<uint64_t>()(random), 1};
  }
  const CallId last = idle_callers_.back();
  idle_callers_.pop_back();
  return {last.caller, last.number + 1};
}

absl::Status RetryingChannel::Invoke(const Label& label, size_t lane, Bind bind) {
  const CallId id = label.has_call_id ? NextCallId() : CallId();
  const std::string call_id = label.has_call_id ? absl::StrCat(id.caller, ".", id.number) : "";
  const std::string bytes = std::to_string(label.bytes);
  const auto send = [&] {
    const std::string authorization = credentials_->authorization();
    const Metadata::value_type metadata[] = {
        {"authorization", authorization},
        {"fp8d-instance", label.names_instance ? instance() : std::string_view()},
        {"fp8d-epoch", epoch_},
        {"fp8d-call-id", call_id},
        {"fp8d-request-bytes", bytes}};
    return Attempt(bind(LaneOf(lane).stub), metadata);
  };
  absl::Status status = SendUntilHeard(send, lane);
  if (label.has_call_id) {
    const absl::MutexLock lock(callers_mutex_);
    idle_callers_.push_back(id);
  }
  if (status.ok()) return status;
  // Under the server's code, either would pass for a transport that cannot be used.
  if (HasReason(status, "OTHER_INSTANCE") || HasReason(status, "OTHER_EPOCH")) {
    return Displaced(status.message());
  }
  if (HasReason(status, "LAYER_LOST")) {
    return WithReason("LAYER_LOST", absl::DataLossError(status.message()));
  }
  return status;
}

absl::Status RetryingChannel::SendUntilHeard(Try send, size_t lane) {
  absl::Status status = SendUntilAdmitted(send);
  if (!IsCutOff(status)) return status;
  if (options_.reconnect == absl::ZeroDuration()) return absl::UnavailableError(status.message());
  RetryBudget* const retry_budget = Bounds::Current().retry_budget;
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLastBriefPause)) {
    ++resends_;
    status = SendUntilAdmitted(send);
    if (!IsCutOff(status)) break;
    // Until gRPC has dropped the connection that was cut, and tried another, nothing says that the
    // server is out of reach.
    if (pause < kLastBriefPause && LaneOf(lane).channel->GetState(/*try_to_connect=*/false) !=
                                       GRPC_CHANNEL_TRANSIENT_FAILURE) {
      ABSL_RETURN_IF_ERROR(SleepAbout(pause));
      continue;
    }
    if (retry_budget == nullptr) return absl::UnavailableError(status.message());
    if (retry_budget->HasLeft()) return Displaced(status.message());
    ABSL_RETURN_IF_ERROR(retry_budget->Pause(status));
  }
  if (status.ok() && retry_budget != nullptr) retry_budget->Reset();
  return status;
}

absl::Status RetryingChannel::SendUntilAdmitted(Try send) const {
  absl::Status status = send();
  if (status.ok()) return status;
  const absl::Time start = absl::Now();
  for (absl::Duration pause = kFirstPause;; pause = std::min(2 * pause, kLongestPause)) {
    absl::Duration limit = absl::ZeroDuration();
    if (HasReason(status, "BUSY")) limit = options_.busy_timeout;
    // A rotated token may reach this client's file and the server's at different times.
    if (absl::IsUnauthenticated(status) && credentials_->ReloadToken()) {
      limit = pause == kFirstPause ? absl::InfiniteDuration() : options_.reconnect;
    }
    if (absl::Now() - start >= limit) break;
    ABSL_RETURN_IF_ERROR(SleepAbout(pause));
    status = send();
  }
  if (absl::IsUnavailable(status)) credentials_->ReadTls().IgnoreError();
  return status;
}

}  // namespace internal
}  // namespace fp8d::client
