#include "fp8d/client.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/calls/casts.h"
#include "client/cpp/calls/layers.h"
#include "client/cpp/recovery/failover.h"
#include "client/cpp/recovery/session_failover.h"
#include "client/cpp/tensors/wire.h"
#include "client/cpp/transport/credentials.h"

namespace fp8d::client {

using internal::FromProto;
using internal::ServerBinding;
using internal::Servers;
using internal::Stub;

namespace {

// `Request` is that of CreateSession or ImportSession.
template <typename Request, typename Response>
absl::StatusOr<std::shared_ptr<internal::SessionFailover>> OpenOnVacant(
    const std::shared_ptr<Servers>& servers, internal::Method<Request, Response> method,
    Request& request, const SessionOptions& options) {
  request.set_label(options.label);
  request.set_device(options.device);
  request.set_lease_seconds(absl::ToDoubleSeconds(options.lease));
  std::shared_ptr<internal::SessionFailover> state;
  ABSL_RETURN_IF_ERROR(servers->Persist([&]() -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto channel, servers->Look().Vacant());
    ABSL_ASSIGN_OR_RETURN(const Response response, channel->Call(method, request));
    state = std::make_shared<internal::SessionFailover>(
        servers, channel->ForSession(response.session()), response.session(),
        /*opener=*/true, options.keep_alive, internal::Layers::RestoreFromCopy);
    return absl::OkStatus();
  }));
  return state;
}

// Does `work` on the server that has the session.
absl::Status WithHolder(
    Servers& servers, std::string_view id,
    absl::FunctionRef<absl::Status(const std::shared_ptr<internal::RetryingChannel>&)> work) {
  return servers.Persist([&]() -> absl::Status {
    const internal::Survey survey = servers.Look(std::string(id));
    if (const internal::Sighting* holder = survey.Holder()) {
      ABSL_RETURN_IF_ERROR(survey.CheckNewest(*holder));
      return work(holder->channel);
    }
    absl::Status absence = survey.Absence();
    // A server that is restarting may have it.
    if (!internal::IsOutage(survey.silence) || IsSessionExpired(absence)) return absence;
    return absl::UnavailableError(absence.message());
  });
}

}  // namespace

Client::Client(std::shared_ptr<internal::Failover> failover) : failover_(std::move(failover)) {}

absl::StatusOr<Client> Client::Connect(std::string_view addresses, const ClientOptions& options) {
  ABSL_ASSIGN_OR_RETURN(std::vector<std::string> list, internal::SplitAddresses(addresses));
  ABSL_ASSIGN_OR_RETURN(const auto credentials, internal::Credentials::Load(options));
  return Open(std::make_shared<Servers>(std::move(list), options, credentials));
}

absl::StatusOr<Client> Client::FromChannel(const std::shared_ptr<grpc::Channel>& channel,
                                           const ClientOptions& options) {
  if (channel == nullptr) return absl::InvalidArgumentError("the channel is null");
  ClientOptions without_tls = options;
  without_tls.tls.reset();
  ABSL_ASSIGN_OR_RETURN(const auto credentials, internal::Credentials::Load(without_tls));
  return Open(
      std::make_shared<Servers>(std::vector<std::string>(1), options, credentials, channel));
}

absl::StatusOr<Client> Client::Open(const std::shared_ptr<Servers>& servers) {
  ABSL_ASSIGN_OR_RETURN(const auto channel, servers->Connect());
  const auto binding = std::make_shared<ServerBinding>(channel);
  if (servers->options().transport != Transport::kAuto) {
    ABSL_RETURN_IF_ERROR(binding->ChooseTransport(std::nullopt).status());
    binding->Trim();
  }
  return Client(std::make_shared<internal::ClientFailover>(servers, binding));
}

absl::StatusOr<ServerInfo> Client::GetServerInfo() const {
  ABSL_ASSIGN_OR_RETURN(const auto response, failover_->Run([](ServerBinding& binding) {
    return binding.channel()->Call(&Stub::GetServerInfo, {});
  }));
  return FromProto(response);
}

absl::StatusOr<std::vector<SessionInfo>> Client::ListSessions(bool include_expired) const {
  v1::ListSessionsRequest request;
  request.set_include_expired(include_expired);
  std::vector<SessionInfo> sessions;
  ABSL_RETURN_IF_ERROR(failover_->servers()->Persist([&]() -> absl::Status {
    sessions.clear();
    const internal::Survey survey = failover_->servers()->Look();
    for (const internal::Sighting& server : survey.servers) {
      ABSL_ASSIGN_OR_RETURN(const auto response,
                            server.channel->Call(&Stub::ListSessions, request));
      for (const v1::Session& session : response.sessions()) sessions.push_back(FromProto(session));
    }
    return survey.servers.empty() ? survey.silence : absl::OkStatus();
  }));
  return sessions;
}

absl::StatusOr<SessionDetails> Client::GetSession(std::string_view id,
                                                  absl::Span<const std::string> slots) const {
  v1::GetSessionRequest request;
  request.set_session_id(id);
  request.set_all_slots(slots.empty());
  request.mutable_slots()->Assign(slots.begin(), slots.end());
  v1::GetSessionResponse response;
  ABSL_RETURN_IF_ERROR(WithHolder(*failover_->servers(), id, [&](const auto& channel) {
    return channel->CallInto(&Stub::GetSession, request, response);
  }));
  return FromProto(response);
}

absl::StatusOr<Session> Client::CreateSession(const ScalingOptions& scaling,
                                              const SessionOptions& options) const {
  v1::CreateSessionRequest request;
  *request.mutable_options() = internal::ToProto(scaling);
  ABSL_ASSIGN_OR_RETURN(auto state,
                        OpenOnVacant(failover_->servers(), &Stub::CreateSession, request, options));
  return Session(std::move(state));
}

absl::StatusOr<Session> Client::ImportSession(std::string_view state,
                                              const SessionOptions& options) const {
  v1::ImportSessionRequest request;
  if (!request.mutable_state()->ParseFromString(state)) {
    return absl::InvalidArgumentError("the state is damaged, or did not come from Session::Export");
  }
  ABSL_ASSIGN_OR_RETURN(auto opened,
                        OpenOnVacant(failover_->servers(), &Stub::ImportSession, request, options));
  return Session(std::move(opened));
}

absl::StatusOr<Session> Client::AttachSession(std::string_view id, bool keep_alive) const {
  std::shared_ptr<internal::SessionFailover> state;
  ABSL_RETURN_IF_ERROR(
      WithHolder(*failover_->servers(), id, [&](const auto& channel) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(const v1::Session session, channel->RenewSession(std::string(id)));
        state = std::make_shared<internal::SessionFailover>(
            failover_->servers(), channel->ForSession(session), session,
            /*opener=*/false, keep_alive, internal::Layers::RestoreFromCopy);
        return absl::OkStatus();
      }));
  return Session(std::move(state));
}

absl::StatusOr<QuantizedTensor> Client::Quantize(const TensorView& input,
                                                 const QuantizeOptions& options) const {
  return internal::Only(QuantizeBatch({{.input = input, .options = options}}));
}

absl::StatusOr<std::vector<QuantizedTensor>> Client::QuantizeBatch(
    absl::Span<const QuantizeItem> items) const {
  return failover_->Run(
      [&](ServerBinding& binding) { return internal::Quantize(binding, /*step=*/0, items); });
}

absl::StatusOr<Tensor> Client::Dequantize(const QuantizedTensor& tensor, DType dtype) const {
  return internal::Only(DequantizeBatch({tensor.ToDequantizeItem(dtype)}));
}

absl::StatusOr<std::vector<Tensor>> Client::DequantizeBatch(
    absl::Span<const DequantizeItem> items) const {
  return failover_->Run(
      [&](ServerBinding& binding) { return internal::Dequantize(binding, items); });
}

absl::StatusOr<std::vector<TensorScale>> Client::ComputeScales(absl::Span<const TensorView> tensors,
                                                               const ScaleOptions& options) const {
  return failover_->Run(
      [&](ServerBinding& binding) { return internal::ComputeScales(binding, tensors, options); });
}

absl::StatusOr<TransportChoice> Client::GetTransport(const std::optional<Gpu>& gpu) const {
  return failover_->Run([&](ServerBinding& binding) { return binding.ChooseTransport(gpu); });
}

absl::StatusOr<Tensor> Client::Empty(DType dtype, Shape shape,
                                     const std::optional<Gpu>& gpu) const {
  return failover_->Run([&](ServerBinding& binding) { return binding.Empty(dtype, shape, gpu); });
}

void Client::Trim() const { failover_->binding()->Trim(); }

}  // namespace fp8d::client
