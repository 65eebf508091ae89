#ifndef FP8D_CLIENT_CPP_CONNECTION_H_
#define FP8D_CLIENT_CPP_CONNECTION_H_

#include <grpcpp/client_context.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "client/cpp/lease_keeper.h"
#include "fp8d/client.h"
#include "fp8d/v1/service.grpc.pb.h"

namespace fp8d::client::internal {

using Stub = v1::Fp8Service::Stub;

template <typename Request, typename Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

// A stub, with the limits of the server behind it. Thread-safe once Handshake() has returned.
class Connection {
 public:
  Connection(const std::shared_ptr<grpc::Channel>& channel, const ClientOptions& options);

  // Waits for the server's answer and learns its limits.
  absl::Status Handshake();

  const ClientOptions& options() const { return options_; }
  const ServerLimits& limits() const { return limits_; }
  LeaseKeeper& leases() { return leases_; }

  // One round trip, within `timeout` and the client's call_timeout.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(Method<Request, Response> method, const Request& request,
                                absl::Duration timeout = absl::InfiniteDuration()) {
    grpc::ClientContext context;
    SetTimeout(context, std::min(timeout, options_.call_timeout));
    Response response;
    ABSL_RETURN_IF_ERROR(ToStatus((stub_.*method)(&context, request, &response), context));
    return response;
  }

  // Returns the new buffer's id.
  absl::StatusOr<std::string> CreateBuffer(const std::string& session_id, uint64_t size);

  // Destructors wait for these three, so each gives up on a silent server after connect_timeout.
  absl::Status DeleteSession(const std::string& session_id);
  absl::Status DeleteBuffer(const std::string& session_id, const std::string& buffer_id);
  absl::StatusOr<SessionInfo> RenewSession(const std::string& session_id);

 private:
  static void SetTimeout(grpc::ClientContext& context, absl::Duration timeout);
  static absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context);

  const ClientOptions options_;
  Stub stub_;
  ServerLimits limits_;
  // Last, so that its thread ends before the stub does.
  LeaseKeeper leases_;
};

// What a Session shares with its layers, blocks, handles and tensors.
struct SessionState {
  const std::shared_ptr<Connection> connection;
  const std::string id;
  std::atomic<uint64_t> step;
  std::atomic<bool> owned;
  std::atomic<bool> kept_alive;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CONNECTION_H_
