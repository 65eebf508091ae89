#ifndef FP8D_CLIENT_CPP_CONNECTION_H_
#define FP8D_CLIENT_CPP_CONNECTION_H_

#include <grpcpp/client_context.h>
#include <grpcpp/security/credentials.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "client/cpp/round_trip.h"
#include "client/cpp/threads.h"
#include "client/cpp/ticker.h"
#include "fp8d/client.h"
#include "fp8d/v1/service.grpc.pb.h"

namespace fp8d::client::internal {

using Stub = v1::Fp8Service::Stub;

template <typename Request, typename Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

inline constexpr char kNeedsUnixAddress[] =
    "memory is shared only over a unix:PATH address, and this client has none";

// The stubs of one server, with its limits. Thread-safe once Handshake() has returned.
class Connection {
 public:
  // `address` is empty for the caller's own channel, which is then the only one.
  Connection(const std::shared_ptr<grpc::Channel>& channel, std::string address,
             const ClientOptions& options,
             std::shared_ptr<grpc::ChannelCredentials> credentials = nullptr);

  // Checks the options, waits for the server's answer and learns its limits.
  absl::Status Handshake();

  const ClientOptions& options() const { return options_; }
  const ServerLimits& limits() const { return info_.limits; }
  // The bytes that the items of one message may take.
  uint64_t message_room() const;
  // Empty for the CPU.
  std::string UuidOf(const std::string& device) const;
  // Empty unless the address is a Unix socket's.
  const std::string& handover_path() const { return handover_path_; }
  bool may_share() const {
    return !handover_path_.empty() && options_.transport != Transport::kNetwork;
  }

  // Two threads, so that a slow DeleteBuffer cannot cost a session its lease.
  Ticker& renewer() { return renewer_; }
  Ticker& trimmer() { return trimmer_; }
  // Renews a lease that has just been renewed, until renewer() is told to stop.
  Ticker::Ticket KeepAlive(const SessionInfo& session);

  // One round trip, within the thread's bounds and the client's call_timeout. It is sent again
  // while the server is busy. Lanes are dealt out over the connections.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request,
                                size_t lane = 0) {
    Response response;
    ABSL_RETURN_IF_ERROR(CallInto(method, request, response, lane));
    return response;
  }

  template <typename Request, typename Response>
  absl::Status CallInto(Method<Request, Response> method, const Request& request,
                        Response& response, size_t lane = 0) {
    struct Messages {
      const Request request;
      Response response;
    };
    const ScopedDeadline deadline(options_.call_timeout);
    const std::shared_ptr<Stub>& stub = StubOf(lane);
    if (!Bounds::Current().any()) {
      return Invoke([&](grpc::ClientContext& context) {
        DeclareSize(request, context);
        return ((*stub).*method)(&context, request, &response);
      });
    }
    const auto owned = std::make_shared<Messages>(request);
    ABSL_RETURN_IF_ERROR(Invoke([stub, method, owned](grpc::ClientContext& context) {
      DeclareSize(owned->request, context);
      return ((*stub).*method)(&context, owned->request, &owned->response);
    }));
    response = std::move(owned->response);
    return absl::OkStatus();
  }

  // For calls that free something. They go on after a cancellation or a deadline, but destructors
  // wait for them, so they give up on a silent server after connect_timeout.
  template <typename Request, typename Response>
  absl::Status CleanUp(Method<Request, Response> method, const Request& request) {
    const ScopedBounds unbounded({});
    const ScopedDeadline deadline(options_.connect_timeout);
    return Call(method, request).status();
  }

  absl::StatusOr<v1::CreateBufferResponse> CreateBuffer(const std::string& session_id,
                                                        uint64_t size, v1::BufferKind kind);
  absl::Status DeleteSession(const std::string& session_id);
  absl::Status DeleteBuffer(const std::string& session_id, const std::string& buffer_id);
  // Gives up after connect_timeout.
  absl::StatusOr<SessionInfo> RenewSession(const std::string& session_id);

 private:
  struct Lane {
    std::once_flag opened;
    std::shared_ptr<Stub> stub;
  };

  // So that the request need not wait behind other clients' large ones.
  static void DeclareSize(const google::protobuf::MessageLite& request,
                          grpc::ClientContext& context) {
    context.AddMetadata("fp8d-request-bytes", std::to_string(request.ByteSizeLong()));
  }

  const std::shared_ptr<Stub>& StubOf(size_t lane);
  // Adds the token, if there is one.
  RoundTrip Authorized(const RoundTrip& send) const;
  absl::Status Invoke(const RoundTrip& plain) const;

  const ClientOptions options_;
  const std::string address_;
  const std::shared_ptr<grpc::ChannelCredentials> credentials_;
  const std::string handover_path_;
  const std::shared_ptr<Stub> stub_;
  // The connections after the first.
  std::vector<Lane> lanes_;
  ServerInfo info_;
  // Last, so that their threads end before the stubs do.
  Ticker renewer_;
  Ticker trimmer_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CONNECTION_H_
