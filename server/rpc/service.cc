#include "server/rpc/service.h"

#include <chrono>
#include <functional>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/strings/str_split.h"
#include "fp8d/v1/service.grpc.pb.h"
#include "server/base/errors.h"
#include "server/base/random_id.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"
#include "server/rpc/reactors.h"

namespace fp8d::rpc {
namespace {

// A response of this size costs little more than its call does, so it is never held back.
constexpr uint64_t kSmallResponseBytes = 64 << 10;
// Of one entry of a listing, without its label.
constexpr uint64_t kSummaryBytes = 256;

// Only a peer on a Unix socket is sure to be on this machine, with a way to receive descriptors.
template <typename Request>
absl::Status CheckPeer(const Request& request, const Context& context) {
  if constexpr (std::is_same_v<Request, v1::CreateBufferRequest>) {
    const bool shared = request.kind() == v1::BUFFER_KIND_SHARED_HOST ||
                        request.kind() == v1::BUFFER_KIND_SHARED_CUDA;
    if (shared && !context.peer().starts_with("unix:")) {
      return absl::FailedPreconditionError(
          "memory is shared only over a Unix socket; connect to a --listen=unix:PATH address");
    }
  }
  return absl::OkStatus();
}

// Gives `call` the id and the epoch that its client has sent.
absl::Status ReadMetadata(const Context& context, Call& call) {
  if (const auto text = FindMetadata(context, "fp8d-call-id")) {
    const std::pair<std::string_view, std::string_view> parts =
        absl::StrSplit(*text, absl::MaxSplits('.', 1));
    CallId id;
    if (!absl::SimpleAtoi(parts.first, &id.caller) || !absl::SimpleAtoi(parts.second, &id.number)) {
      return Invalid("the metadata fp8d-call-id is ", Quote(*text),
                     ", but must be two numbers with a dot between");
    }
    if (!call.session_id.empty() && !call.chunk) call.id = id;
  }
  const auto epoch = FindMetadata(context, "fp8d-epoch");
  if (!epoch || absl::SimpleAtoi(*epoch, &call.epoch.emplace())) return absl::OkStatus();
  return Invalid("the metadata fp8d-epoch is ", Quote(*epoch), ", but must be a number");
}

class Service final : public v1::Fp8Service::Service {
 public:
  Service(Dispatcher& dispatcher, Metrics& metrics, Access& access)
      : dispatcher_(dispatcher),
        access_(access),
        metrics_(metrics),
        backlog_(dispatcher.limits().max_unread_bytes),
        state_backlog_(dispatcher.limits().max_unread_bytes),
        intake_(dispatcher.limits()) {
// ROUTE is Answer for a method that needs no device, and Queue for one that does.
// Requests with tensors or a state wait for the INTAKE. The others must not wait behind those, or
// leases would run out. gRPC's own quota bounds them.
#define FP8D_METHOD(INTAKE, NAME, ROUTE) \
  Add(#NAME, INTAKE, &Service::ROUTE<v1::NAME##Request, v1::NAME##Response>)
    FP8D_METHOD(nullptr, GetServerInfo, Answer);
    FP8D_METHOD(nullptr, CreateSession, Answer);
    FP8D_METHOD(nullptr, GetSession, Answer);
    FP8D_METHOD(nullptr, ListSessions, Answer);
    FP8D_METHOD(nullptr, RenewSession, Answer);
    FP8D_METHOD(nullptr, DeleteSession, Answer);
    FP8D_METHOD(nullptr, ExportSession, Answer);
    FP8D_METHOD(nullptr, Observe, Queue);
    FP8D_METHOD(nullptr, Step, Queue);
    FP8D_METHOD(nullptr, DeleteLayer, Queue);
    FP8D_METHOD(nullptr, GetWeights, Queue);
    FP8D_METHOD(nullptr, FetchGradients, Queue);
    FP8D_METHOD(nullptr, DropHandles, Queue);
    FP8D_METHOD(nullptr, CreateBuffer, Queue);
    FP8D_METHOD(nullptr, ReadBuffer, Queue);
    FP8D_METHOD(nullptr, DeleteBuffer, Queue);
    FP8D_METHOD(&intake_, ImportSession, Answer);
    FP8D_METHOD(&intake_, Quantize, Queue);
    FP8D_METHOD(&intake_, Dequantize, Queue);
    FP8D_METHOD(&intake_, ComputeScales, Queue);
    FP8D_METHOD(&intake_, CreateLayer, Queue);
    FP8D_METHOD(&intake_, SetWeights, Queue);
    FP8D_METHOD(&intake_, Forward, Queue);
    FP8D_METHOD(&intake_, Backward, Queue);
    FP8D_METHOD(&intake_, WriteBuffer, Queue);
    FP8D_METHOD(&intake_, Run, Queue);
#undef FP8D_METHOD
  }

 private:
  template <typename Request, typename Response>
  using Route = void (Service::*)(Reply&, const Request&, Response&);

  static int IndexOf(std::string_view method) {
    return google::protobuf::DescriptorPool::generated_pool()
        ->FindMethodByName(absl::StrCat(v1::Fp8Service::service_full_name(), ".", method))
        ->index();
  }

  // Every request passes here, so none reaches another identity's session.
  template <typename Request, typename Response>
  void Dispatch(Route<Request, Response> route, Reply& reply, const Request& request,
                Response& response) {
    if (FindMetadata(reply.context(), "fp8d-instance").value_or(instance_id_) != instance_id_) {
      return reply.Send(WithReason(
          "OTHER_INSTANCE",
          absl::FailedPreconditionError("the server has restarted, or is not the one that this "
                                        "call is for, and did not run it")));
    }
    if constexpr (requires { request.session_id(); }) {
      const absl::Status owned =
          dispatcher_.sessions().CheckOwner(request.session_id(), reply.identity());
      if (!owned.ok()) return reply.Send(owned);
    }
    (this->*route)(reply, request, response);
  }

  template <typename Request, typename Response>
  void Add(std::string_view name, Intake* intake, Route<Request, Response> route) {
    const auto start = [this, name, intake, route](Context* context) {
      return new Reactor<Request, Response>(
          context, name, metrics_, access_, dispatcher_.limits(), intake,
          std::bind_front(&Service::Dispatch<Request, Response>, this, route));
    };
    metrics_.AddMethod(name);
    // The first makes the method a stream, and the second gives it to the callback API.
    using Handler = grpc::internal::CallbackBidiHandler<grpc::ByteBuffer, Response>;
    MarkMethodStreamed(IndexOf(name), new Handler(start));
    MarkMethodCallback(IndexOf(name), new Handler(start));
  }

  template <typename Request, typename Response>
  void Answer(Reply& reply, const Request& request, Response& response) {
    if (const uint64_t bytes = ResponseBytes(request); bytes > kSmallResponseBytes) {
      // It is held both as a message and in its wire form.
      const absl::Status room =
          reply.Reserve(state_backlog_, ConnectionOf(reply.context()), 2 * bytes);
      if (!room.ok()) return reply.Send(room);
    }
    absl::Status status;
    if constexpr (requires { Handle(request, response); }) {
      status = Handle(request, response);
    } else {
      status = Handle(request, response, reply.identity());
    }
    if constexpr (std::is_same_v<Request, v1::CreateSessionRequest>) {
      DeleteIfUnheard(reply, response.session());
    } else if constexpr (std::is_same_v<Request, v1::ImportSessionRequest>) {
      // A client that gave the id may find the session, and go on with it, before this call ends.
      if (request.session_id().empty()) DeleteIfUnheard(reply, response.session());
    }
    reply.Send(status);
  }

  // A bound on a response that grows with the state of sessions, and 0 for any other.
  template <typename Request>
  uint64_t ResponseBytes(const Request& request) {
    Sessions& sessions = dispatcher_.sessions();
    if constexpr (std::is_same_v<Request, v1::ExportSessionRequest>) {
      return sessions.CopyBytes(request.session_id(), UINT64_MAX);
    } else if constexpr (std::is_same_v<Request, v1::GetSessionRequest>) {
      // A layer has three operands, and each takes less than its record.
      return sessions.CopyBytes(request.session_id(),
                                request.all_slots() ? UINT64_MAX : request.slots().size()) +
             (request.all_health() ? 3 * sessions.CopyBytes(request.session_id(), 0) : 0);
    } else if constexpr (std::is_same_v<Request, v1::ListSessionsRequest>) {
      return sessions.size(request.include_expired()) *
             (kSummaryBytes + 2 * dispatcher_.limits().max_name_bytes);
    } else {
      return 0;
    }
  }

  void DeleteIfUnheard(Reply& reply, const v1::Session& session) {
    reply.UndoIfUnheard(
        [this, id = session.id()] { dispatcher_.sessions().Delete(id).IgnoreError(); });
  }

  template <typename Request, typename Response>
  void Queue(Reply& reply, const Request& request, Response& response) {
    const Context* context = &reply.context();
    auto decoded = Decode(request);
    if (!decoded.ok()) return reply.Send(decoded.status());
    if (const absl::Status peer = CheckPeer(request, *context); !peer.ok()) return reply.Send(peer);
    using Decoded = typename decltype(decoded)::value_type;
    constexpr bool kIsRun = std::is_same_v<Request, v1::RunRequest>;
    const std::string client =
        request.session_id().empty() ? ConnectionOf(reply.context()) : request.session_id();
    Call call{.session_id = request.session_id(),
              .client = client,
              .bytes = request.ByteSizeLong(),
              .check_turn = [this, context, client] { return CheckTurn(*context, client); }};
    if constexpr (requires { request.step(); }) call.step = request.step();
    if constexpr (kIsRun) {
      call.operations = *std::move(decoded);
      call.digest = DigestOf(request);
    } else if constexpr (std::is_constructible_v<Chunk, Decoded>) {
      call.chunk = *std::move(decoded);
    } else {
      call.operations.emplace_back(*std::move(decoded));
    }
    if (const absl::Status read = ReadMetadata(*context, call); !read.ok()) return reply.Send(read);
    call.on_response = [this, &reply, client](uint64_t bytes) {
      reply.Hold(backlog_, client, bytes);
    };
    // A cut connection looks like a cancellation. Its client sends the call again under the same
    // id, and must then find the gradient sums whole.
    call.is_abandoned = [context, resent = call.id.has_value()](bool spoils) {
      return context->IsCancelled() &&
             (!spoils || !resent || context->deadline() <= std::chrono::system_clock::now());
    };
    dispatcher_.Submit(std::move(call), [&, client](const absl::StatusOr<Outcome>& outcome) {
      if (!outcome.ok()) return reply.Send(outcome.status());
      if constexpr (kIsRun) {
        Encode(request, *outcome, response);
      } else if constexpr (!std::is_same_v<typename Decoded::Result, std::monostate>) {
        Encode(outcome->results.front(), response);
      }
      if constexpr (std::is_same_v<Request, v1::CreateBufferRequest>) {
        reply.UndoIfUnheard([this, client, buffer = response.buffer_id()] {
          dispatcher_.Submit(
              {.session_id = client, .operations = {op::DeleteBuffer{buffer}}, .client = client},
              [](const auto&) {});
        });
      }
      reply.Send(absl::OkStatus());
    });
  }

  absl::Status CheckTurn(const Context& context, const std::string& client) const {
    if (!context.IsCancelled()) return backlog_.Check(client);
    return absl::CancelledError("the call was cancelled, or its deadline passed, before its turn");
  }

  template <typename Response>
  static absl::Status SetSession(const absl::StatusOr<SessionSummary>& summary,
                                 Response& response) {
    if (summary.ok()) Encode(*summary, *response.mutable_session());
    return summary.status();
  }

  absl::Status Handle(const v1::GetServerInfoRequest&, v1::GetServerInfoResponse& response) {
    response.set_version(FP8D_VERSION);
    response.set_instance_id(instance_id_);
    response.set_draining(dispatcher_.sessions().drain().started());
    response.set_stores_sessions(dispatcher_.sessions().stored());
    Encode(dispatcher_.gauges(), dispatcher_.limits(), response);
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::CreateSessionRequest& request, v1::CreateSessionResponse& response,
                      const std::string& owner) {
    ABSL_ASSIGN_OR_RETURN(const ScalingOptions options, Decode(request.options()));
    return SetSession(
        dispatcher_.sessions().Open({.options = options}, {request.lease_seconds(), request.label(),
                                                           request.device(), owner}),
        response);
  }

  absl::Status Handle(const v1::ImportSessionRequest& request, v1::ImportSessionResponse& response,
                      const std::string& owner) {
    if (!request.has_state()) return Invalid("the state is missing");
    ABSL_ASSIGN_OR_RETURN(const Snapshot state, Decode(request.state()));
    LayerRecords layers;
    if (!request.session_id().empty()) {
      ABSL_ASSIGN_OR_RETURN(layers, DecodeLayerRecords(request.state(), dispatcher_.limits()));
    }
    return SetSession(dispatcher_.sessions().Open(
                          state, {request.lease_seconds(), request.label(), request.device(), owner,
                                  request.session_id(), request.generation(), std::move(layers)}),
                      response);
  }

  absl::Status Handle(const v1::GetSessionRequest& request, v1::GetSessionResponse& response) {
    ABSL_ASSIGN_OR_RETURN(
        const SessionDetail detail,
        dispatcher_.sessions().Get(request.session_id(), request.all_slots(),
                                   {request.slots().begin(), request.slots().end()},
                                   request.all_health()));
    Encode(detail, response);
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::ListSessionsRequest& request, v1::ListSessionsResponse& response,
                      const std::string& owner) {
    for (const SessionSummary& summary :
         dispatcher_.sessions().List(owner, request.include_expired())) {
      Encode(summary, *response.add_sessions());
    }
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::RenewSessionRequest& request, v1::RenewSessionResponse& response) {
    const auto movable = request.has_movable() ? std::optional(request.movable()) : std::nullopt;
    const auto resume = request.has_resume() ? std::optional(request.resume()) : std::nullopt;
    return SetSession(dispatcher_.sessions().Renew(request.session_id(), movable, resume),
                      response);
  }

  absl::Status Handle(const v1::DeleteSessionRequest& request, v1::DeleteSessionResponse&) {
    return dispatcher_.sessions().Delete(request.session_id());
  }

  absl::Status Handle(const v1::ExportSessionRequest& request,
                      v1::ExportSessionResponse& response) {
    const auto for_move = request.has_for_move() ? std::optional(request.for_move()) : std::nullopt;
    ABSL_ASSIGN_OR_RETURN(const SessionExport state,
                          dispatcher_.sessions().Export(request.session_id(), for_move));
    Encode(state, *response.mutable_state());
    return absl::OkStatus();
  }

  const std::string instance_id_ = RandomId();
  Dispatcher& dispatcher_;
  Access& access_;
  Metrics& metrics_;
  // Of tensors, by session; and of copies of sessions' state, by connection.
  Backlog backlog_;
  Backlog state_backlog_;
  Intake intake_;
};

}  // namespace

std::shared_ptr<grpc::Service> NewService(Dispatcher& dispatcher, Metrics& metrics,
                                          Access& access) {
  return std::make_shared<Service>(dispatcher, metrics, access);
}

}  // namespace fp8d::rpc
