#include "fp8d/client.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/casts.h"
#include "client/cpp/channel.h"
#include "client/cpp/connection.h"
#include "client/cpp/origin.h"
#include "client/cpp/wire.h"

namespace fp8d::client {

using internal::FromProto;
using internal::Stub;

Client::Client(std::shared_ptr<internal::Connection> connection)
    : connection_(std::move(connection)),
      origin_(std::make_shared<internal::Origin>(connection_)) {}

absl::StatusOr<Client> Client::Connect(std::string_view address, const ClientOptions& options) {
  const std::string target(address);
  ABSL_ASSIGN_OR_RETURN(const auto credentials, internal::CredentialsOf(options.tls));
  return Open(std::make_shared<internal::Connection>(
      internal::OpenChannel(target, internal::ChannelSettings(), credentials), target, options,
      credentials));
}

absl::StatusOr<Client> Client::FromChannel(const std::shared_ptr<grpc::Channel>& channel,
                                           const ClientOptions& options) {
  if (channel == nullptr) return absl::InvalidArgumentError("the channel is null");
  return Open(std::make_shared<internal::Connection>(channel, /*address=*/"", options));
}

absl::StatusOr<Client> Client::Open(std::shared_ptr<internal::Connection> connection) {
  ABSL_RETURN_IF_ERROR(connection->Handshake());
  const bool insists = connection->options().transport != Transport::kAuto;
  Client client(std::move(connection));
  if (insists) {
    ABSL_RETURN_IF_ERROR(client.GetTransport().status());
    client.Trim();
  }
  return client;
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
  request.set_device(options.device);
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
  request.set_device(options.device);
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
  return internal::Quantize(*origin_, /*step=*/0, items);
}

absl::StatusOr<Tensor> Client::Dequantize(const QuantizedTensor& tensor, DType dtype) const {
  return internal::Only(DequantizeBatch({tensor.ToDequantizeItem(dtype)}));
}

absl::StatusOr<std::vector<Tensor>> Client::DequantizeBatch(
    absl::Span<const DequantizeItem> items) const {
  return internal::Dequantize(*origin_, items);
}

absl::StatusOr<std::vector<TensorScale>> Client::ComputeScales(absl::Span<const TensorView> tensors,
                                                               const ScaleOptions& options) const {
  return internal::ComputeScales(*origin_, tensors, options);
}

absl::StatusOr<TransportChoice> Client::GetTransport(const std::optional<Gpu>& gpu) const {
  return origin_->ChooseTransport(gpu);
}

absl::StatusOr<Tensor> Client::Empty(DType dtype, Shape shape,
                                     const std::optional<Gpu>& gpu) const {
  return origin_->Empty(dtype, std::move(shape), gpu);
}

void Client::Trim() const { origin_->Trim(); }

}  // namespace fp8d::client
