#include "fp8d/client.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/casts.h"
#include "client/cpp/connection.h"
#include "client/cpp/wire.h"

namespace fp8d::client {

using internal::FromProto;
using internal::Stub;

Client::Client(std::shared_ptr<internal::Connection> connection)
    : connection_(std::move(connection)) {}

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  // gRPC's defaults, 1 s growing to 120 s, would let a lease run out after a brief outage.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  const std::shared_ptr<grpc::Channel> channel = grpc::CreateCustomChannel(
      std::string(address), grpc::InsecureChannelCredentials(), arguments);
  ABSL_ASSIGN_OR_RETURN(Client client, FromChannel(channel, options),
                        _.SetPrepend() << "no fp8d server answers at " << address << ": ");
  return client;
}

absl::StatusOr<Client> Client::FromChannel(const std::shared_ptr<grpc::Channel>& channel,
                                           const ClientOptions& options) {
  if (channel == nullptr) return absl::InvalidArgumentError("the channel is null");
  auto connection = std::make_shared<internal::Connection>(channel, options);
  ABSL_RETURN_IF_ERROR(connection->Handshake());
  return Client(std::move(connection));
}

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  ABSL_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::GetServerInfo, {}));
  return FromProto(response);
}

absl::StatusOr<std::vector<SessionInfo>> Client::ListSessions() const {
  ABSL_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::ListSessions, {}));
  std::vector<SessionInfo> sessions;
  sessions.reserve(response.sessions_size());
  for (const v1::Session& session : response.sessions()) sessions.push_back(FromProto(session));
  return sessions;
}

absl::StatusOr<SessionDetails> Client::GetSession(std::string_view id,
                                                  absl::Span<const std::string> slots) const {
  v1::GetSessionRequest request;
  request.set_session_id(id);
  request.set_all_slots(slots.empty());
  request.mutable_slots()->Assign(slots.begin(), slots.end());
  ABSL_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::GetSession, request));
  return FromProto(response);
}

absl::StatusOr<Session> Client::CreateSession(const ScalingOptions& scaling,
                                              const SessionOptions& options) const {
  v1::CreateSessionRequest request;
  *request.mutable_options() = internal::ToProto(scaling);
  request.set_label(options.label);
  request.set_lease_seconds(absl::ToDoubleSeconds(options.lease));
  ABSL_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::CreateSession, request));
  return Session(connection_, FromProto(response.session()), /*owned=*/true, options.keep_alive);
}

absl::StatusOr<Session> Client::ImportSession(std::string_view state,
                                              const SessionOptions& options) const {
  v1::ImportSessionRequest request;
  if (!request.mutable_state()->ParseFromString(state)) {
    return absl::InvalidArgumentError("the state is damaged, or did not come from Session::Export");
  }
  request.set_label(options.label);
  request.set_lease_seconds(absl::ToDoubleSeconds(options.lease));
  ABSL_ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::ImportSession, request));
  return Session(connection_, FromProto(response.session()), /*owned=*/true, options.keep_alive);
}

absl::StatusOr<Session> Client::AttachSession(std::string_view id, bool keep_alive) const {
  ABSL_ASSIGN_OR_RETURN(const SessionInfo info, connection_->RenewSession(std::string(id)));
  return Session(connection_, info, /*owned=*/false, keep_alive);
}

absl::StatusOr<QuantizedTensor> Client::Quantize(const TensorView& input,
                                                 const QuantizeOptions& options) const {
  return internal::Only(QuantizeBatch({{.input = input, .options = options}}));
}

absl::StatusOr<std::vector<QuantizedTensor>> Client::QuantizeBatch(
    absl::Span<const QuantizeItem> items) const {
  return internal::Quantize(*connection_, /*session_id=*/"", /*step=*/0, items);
}

absl::StatusOr<Tensor> Client::Dequantize(const QuantizedTensor& tensor, DType dtype) const {
  return internal::Only(DequantizeBatch({tensor.ToDequantizeItem(dtype)}));
}

absl::StatusOr<std::vector<Tensor>> Client::DequantizeBatch(
    absl::Span<const DequantizeItem> items) const {
  return internal::Dequantize(*connection_, items);
}

absl::StatusOr<std::vector<TensorScale>> Client::ComputeScales(absl::Span<const TensorView> tensors,
                                                               const ScaleOptions& options) const {
  return internal::ComputeScales(*connection_, tensors, options);
}

}  // namespace fp8d::client
