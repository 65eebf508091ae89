#include "client/cpp/connection.h"

#include <grpcpp/channel.h>

#include <string_view>

#include "absl/strings/cord.h"
#include "absl/time/clock.h"
#include "client/cpp/wire.h"

namespace fp8d::client {
namespace {

// The trailer that refines a status. It stays on the absl::Status as a payload of the same name.
constexpr char kReasonKey[] = "fp8d-reason";

}  // namespace

bool IsSessionExpired(const absl::Status& status) {
  return status.GetPayload(kReasonKey).value_or(absl::Cord()) == "SESSION_EXPIRED";
}

namespace internal {

Connection::Connection(const std::shared_ptr<grpc::Channel>& channel, const ClientOptions& options)
    : options_(options),
      stub_(channel),
      leases_([this](const std::string& session_id) { return RenewSession(session_id).status(); }) {
}

absl::Status Connection::Handshake() {
  grpc::ClientContext context;
  context.set_wait_for_ready(options_.wait_for_server);
  SetTimeout(context, options_.connect_timeout);
  v1::GetServerInfoResponse response;
  ABSL_RETURN_IF_ERROR(ToStatus(stub_.GetServerInfo(&context, {}, &response), context));
  limits_ = FromProto(response).limits;
  return absl::OkStatus();
}

absl::StatusOr<std::string> Connection::CreateBuffer(const std::string& session_id, uint64_t size) {
  v1::CreateBufferRequest request;
  request.set_session_id(session_id);
  request.set_size(size);
  ABSL_ASSIGN_OR_RETURN(const auto response, Call(&Stub::CreateBuffer, request));
  return response.buffer_id();
}

absl::Status Connection::DeleteSession(const std::string& session_id) {
  v1::DeleteSessionRequest request;
  request.set_session_id(session_id);
  return Call(&Stub::DeleteSession, request, options_.connect_timeout).status();
}

absl::Status Connection::DeleteBuffer(const std::string& session_id, const std::string& buffer_id) {
  v1::DeleteBufferRequest request;
  request.set_session_id(session_id);
  request.set_buffer_id(buffer_id);
  return Call(&Stub::DeleteBuffer, request, options_.connect_timeout).status();
}

absl::StatusOr<SessionInfo> Connection::RenewSession(const std::string& session_id) {
  v1::RenewSessionRequest request;
  request.set_session_id(session_id);
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        Call(&Stub::RenewSession, request, options_.connect_timeout));
  return FromProto(response.session());
}

void Connection::SetTimeout(grpc::ClientContext& context, absl::Duration timeout) {
  if (timeout == absl::InfiniteDuration()) return;
  context.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
}

absl::Status Connection::ToStatus(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  const auto& trailers = context.GetServerTrailingMetadata();
  if (const auto reason = trailers.find(kReasonKey); reason != trailers.end()) {
    result.SetPayload(kReasonKey,
                      absl::Cord(std::string_view(reason->second.data(), reason->second.size())));
  }
  return result;
}

}  // namespace internal
}  // namespace fp8d::client
