#include "server/rpc/service.h"

#include <string>
#include <type_traits>
#include <utility>

#include "absl/log/log.h"
#include "fp8d/v1/service.grpc.pb.h"
#include "server/clock.h"
#include "server/errors.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"

namespace fp8d::rpc {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

// Ends one call: the one place where a status is counted and turned into gRPC's.
class Reply {
 public:
  Reply(Context* context, std::string_view method, Metrics& metrics)
      : context_(context),
        reactor_(context->DefaultReactor()),
        method_(method),
        metrics_(metrics) {}

  Reactor* reactor() const { return reactor_; }

  // The call's context and messages may be gone when this returns.
  Reactor* Send(const absl::Status& status) const {
    metrics_.CountCall(method_, status.code(), SecondsSince(start_));
    LOG_IF_EVERY_N_SEC(ERROR, absl::IsInternal(status), 1) << method_ << ": " << status;
    if (const auto reason = status.GetPayload(kReasonKey)) {
      context_->AddTrailingMetadata(std::string(kReasonKey), std::string(*reason));
    }
    reactor_->Finish({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())});
    return reactor_;
  }

 private:
  Context* context_;
  Reactor* reactor_;
  std::string_view method_;
  Metrics& metrics_;
  absl::Duration start_ = MonotonicNow();
};

class Service final : public v1::Fp8Service::CallbackService {
 public:
  Service(Engine& engine, Metrics& metrics) : engine_(engine), metrics_(metrics) {}

// ROUTE is Answer for a method that needs no device, and Queue for one that does.
#define FP8D_METHOD(NAME, ROUTE)                                                                  \
  Reactor* NAME(Context* context, const v1::NAME##Request* request, v1::NAME##Response* response) \
      override {                                                                                  \
    return ROUTE(Reply(context, #NAME, metrics_), context, *request, *response);                  \
  }
  FP8D_METHOD(GetServerInfo, Answer)
  FP8D_METHOD(CreateSession, Answer)
  FP8D_METHOD(GetSession, Answer)
  FP8D_METHOD(ListSessions, Answer)
  FP8D_METHOD(RenewSession, Answer)
  FP8D_METHOD(DeleteSession, Answer)
  FP8D_METHOD(ExportSession, Answer)
  FP8D_METHOD(ImportSession, Answer)
  FP8D_METHOD(Quantize, Queue)
  FP8D_METHOD(Dequantize, Queue)
  FP8D_METHOD(ComputeScales, Queue)
  FP8D_METHOD(Observe, Queue)
  FP8D_METHOD(Step, Queue)
  FP8D_METHOD(CreateLayer, Queue)
  FP8D_METHOD(SetWeights, Queue)
  FP8D_METHOD(DeleteLayer, Queue)
  FP8D_METHOD(Forward, Queue)
  FP8D_METHOD(GetWeights, Queue)
  FP8D_METHOD(Backward, Queue)
  FP8D_METHOD(FetchGradients, Queue)
  FP8D_METHOD(DropHandles, Queue)
  FP8D_METHOD(CreateBuffer, Queue)
  FP8D_METHOD(WriteBuffer, Queue)
  FP8D_METHOD(ReadBuffer, Queue)
  FP8D_METHOD(DeleteBuffer, Queue)
  FP8D_METHOD(Run, Queue)
#undef FP8D_METHOD

 private:
  template <typename Request, typename Response>
  Reactor* Answer(const Reply& reply, Context*, const Request& request, Response& response) {
    return reply.Send(Handle(request, response));
  }

  template <typename Request, typename Response>
  Reactor* Queue(const Reply& reply, Context* context, const Request& request, Response& response) {
    constexpr bool kIsRun = std::is_same_v<Request, v1::RunRequest>;
    auto decoded = Decoder(engine_.limits()).Decode(request);
    if (!decoded.ok()) return reply.Send(decoded.status());
    Call call{.session_id = request.session_id(),
              .bytes = request.ByteSizeLong(),
              .abandoned = [context] { return context->IsCancelled(); }};
    if constexpr (requires { request.step(); }) call.step = request.step();
    if constexpr (kIsRun) {
      call.operations = *std::move(decoded);
      call.digest = DigestOf(request);
    } else {
      call.operations.emplace_back(*std::move(decoded));
    }
    engine_.Submit(std::move(call), [&, reply](const absl::StatusOr<Outcome>& outcome) {
      if constexpr (kIsRun) {
        if (outcome.ok()) Encode(request, *outcome, response);
      } else if constexpr (!std::is_same_v<typename decltype(decoded)::value_type::Result,
                                           std::monostate>) {
        if (outcome.ok()) Encode(outcome->results.front(), response);
      }
      reply.Send(outcome.status());
    });
    return reply.reactor();
  }

  template <typename Response>
  static absl::Status SetSession(const absl::StatusOr<SessionSummary>& summary,
                                 Response& response) {
    if (summary.ok()) Encode(*summary, *response.mutable_session());
    return summary.status();
  }

  absl::Status Handle(const v1::GetServerInfoRequest&, v1::GetServerInfoResponse& response) {
    response.set_version(FP8D_VERSION);
    Encode(engine_.gauges(), engine_.limits(), response);
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::CreateSessionRequest& request,
                      v1::CreateSessionResponse& response) {
    ABSL_ASSIGN_OR_RETURN(const ScalingOptions options, Decode(request.options()));
    return SetSession(
        engine_.sessions().Open({.options = options}, request.lease_seconds(), request.label()),
        response);
  }

  absl::Status Handle(const v1::ImportSessionRequest& request,
                      v1::ImportSessionResponse& response) {
    if (!request.has_state()) return Invalid("the state is missing");
    ABSL_ASSIGN_OR_RETURN(const Snapshot state, Decode(request.state(), engine_.limits()));
    return SetSession(engine_.sessions().Open(state, request.lease_seconds(), request.label()),
                      response);
  }

  absl::Status Handle(const v1::GetSessionRequest& request, v1::GetSessionResponse& response) {
    ABSL_ASSIGN_OR_RETURN(const SessionDetail detail,
                          engine_.sessions().Get(request.session_id(), request.all_slots(),
                                                 {request.slots().begin(), request.slots().end()}));
    Encode(detail, response);
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::ListSessionsRequest&, v1::ListSessionsResponse& response) {
    for (const SessionSummary& summary : engine_.sessions().List()) {
      Encode(summary, *response.add_sessions());
    }
    return absl::OkStatus();
  }

  absl::Status Handle(const v1::RenewSessionRequest& request, v1::RenewSessionResponse& response) {
    return SetSession(engine_.sessions().Renew(request.session_id()), response);
  }

  absl::Status Handle(const v1::DeleteSessionRequest& request, v1::DeleteSessionResponse&) {
    return engine_.sessions().Delete(request.session_id());
  }

  absl::Status Handle(const v1::ExportSessionRequest& request,
                      v1::ExportSessionResponse& response) {
    ABSL_ASSIGN_OR_RETURN(const Snapshot state, engine_.sessions().Export(request.session_id()));
    Encode(state, *response.mutable_state());
    return absl::OkStatus();
  }

  Engine& engine_;
  Metrics& metrics_;
};

}  // namespace

std::shared_ptr<grpc::Service> NewService(Engine& engine, Metrics& metrics) {
  return std::make_shared<Service>(engine, metrics);
}

}  // namespace fp8d::rpc
