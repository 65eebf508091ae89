#ifndef FP8D_CLIENT_CPP_TRANSPORT_RETRYING_CHANNEL_H_
#define FP8D_CLIENT_CPP_TRANSPORT_RETRYING_CHANNEL_H_

#include <grpcpp/client_context.h>

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/threads/threads.h"
#include "client/cpp/threads/ticker.h"
#include "client/cpp/transport/addresses.h"
#include "client/cpp/transport/credentials.h"
#include "client/cpp/transport/retry_budget.h"
#include "client/cpp/transport/round_trip.h"
#include "fp8d/client.h"
#include "fp8d/v1/service.grpc.pb.h"

namespace fp8d::client::internal {

using Stub = v1::Fp8Service::Stub;

template <typename Request, typename Response>
using Method = grpc::Status (Stub::*)(grpc::ClientContext*, const Request&, Response*);

inline constexpr char kNeedsUnixAddress[] =
    "memory is shared only over a unix:PATH address, and this client has none";

absl::Duration RenewalPeriod(absl::Duration lease);

// The stubs of one run of one server, with its limits. Thread-safe once Handshake() has returned.
class RetryingChannel {
 public:
  // `channel` is null unless it is the caller's own, which is then the only one.
  RetryingChannel(Address address, const ClientOptions& options,
                  std::shared_ptr<Credentials> credentials,
                  const std::shared_ptr<grpc::Channel>& channel);

  // Learns the server's instance and limits.
  absl::StatusOr<v1::GetServerInfoResponse> Handshake();

  // A connection over the same channels, for that session's calls in its present epoch.
  std::shared_ptr<RetryingChannel> ForSession(const v1::Session& session) const;

  const ClientOptions& options() const { return options_; }
  const Credentials& credentials() const { return *credentials_; }
  const std::string& target() const { return address_.target; }
  const std::string& instance() const { return info_.instance_id; }
  bool IsSameRun(const RetryingChannel& other) const { return instance() == other.instance(); }
  // As in fp8d.v1.Session, in decimal; empty unless this came from ForSession(). The server refuses
  // the calls of another epoch.
  const std::string& epoch() const { return epoch_; }
  bool IsInEpoch(const v1::Session& session) const {
    return epoch_ == std::to_string(session.epoch());
  }
  bool stores_sessions() const { return info_.stores_sessions; }
  // Goes up with each round trip that is sent again, whose first copy may still arrive later.
  uint64_t resends() const { return resends_; }
  const std::vector<DeviceInfo>& devices() const { return info_.devices; }
  const ServerLimits& limits() const { return info_.limits; }
  // The bytes that the items of one message may take.
  uint64_t message_room() const;
  // Empty unless the address is a Unix socket's.
  const std::string& handover_path() const { return handover_path_; }
  bool may_share() const {
    return !handover_path_.empty() && options_.transport != Transport::kNetwork;
  }

  Ticker& ticker() { return ticker_; }

  // One round trip, within the thread's bounds and the client's call_timeout. It is sent again
  // while the server is busy, and if it is cut off. It waits for a server that is out of reach only
  // with the thread's retry budget, and takes effect once. Lanes are dealt out over the
  // connections.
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
    const Label label = LabelOf(request);
    if (!Bounds::Current().any()) {
      return Invoke(label, lane, [&](const std::shared_ptr<Stub>& stub) -> RoundTrip {
        return [&, stub](grpc::ClientContext& context) {
          return ((*stub).*method)(&context, request, &response);
        };
      });
    }
    const auto owned = std::make_shared<Messages>(request);
    ABSL_RETURN_IF_ERROR(Invoke(label, lane, [&](const std::shared_ptr<Stub>& stub) -> RoundTrip {
      return [stub, method, owned](grpc::ClientContext& context) {
        return ((*stub).*method)(&context, owned->request, &owned->response);
      };
    }));
    response = std::move(owned->response);
    return absl::OkStatus();
  }

  // Waits for no server to come back, and gives up on a silent one after connect_timeout.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Ask(Method<Request, Response> method, const Request& request) {
    const ScopedBounds no_waiting(Bounds::Current().With(nullptr));
    const ScopedDeadline deadline(options_.connect_timeout);
    return Call(method, request);
  }

  // The same for calls that free something, which go on after a cancellation or a deadline.
  template <typename Request, typename Response>
  absl::Status CleanUp(Method<Request, Response> method, const Request& request) {
    const ScopedBounds unbounded({});
    return Ask(method, request).status();
  }

  absl::StatusOr<v1::CreateBufferResponse> CreateBuffer(const std::string& session_id,
                                                        uint64_t size, v1::BufferKind kind);
  absl::Status DeleteSession(const std::string& session_id);
  absl::Status DeleteBuffer(const std::string& session_id, const std::string& buffer_id);
  // Both as Ask().
  absl::StatusOr<v1::Session> GetSession(const std::string& session_id);
  absl::StatusOr<v1::Session> RenewSession(const std::string& session_id,
                                           std::optional<bool> movable = std::nullopt,
                                           std::optional<bool> resume = std::nullopt);

 private:
  struct Lane {
    std::shared_ptr<grpc::ChannelCredentials> credentials;
    std::shared_ptr<grpc::Channel> channel;
    std::shared_ptr<Stub> stub;
  };

  struct Lanes {
    absl::Mutex mutex;
    std::vector<Lane> all ABSL_GUARDED_BY(mutex);
  };

  // The metadata "fp8d-call-id".
  struct CallId {
    uint64_t caller = 0;
    uint64_t number = 0;
  };
  // Each try takes its lane's present stub, since a rotated certificate replaces it.
  using Bind = absl::FunctionRef<RoundTrip(const std::shared_ptr<Stub>&)>;
  using Try = absl::FunctionRef<absl::Status()>;

  // What a request's metadata depend on.
  struct Label {
    // So that the request need not wait behind other clients' large ones.
    size_t bytes = 0;
    bool has_call_id = false;
    bool names_instance = true;
  };

  template <typename Request>
  static Label LabelOf(const Request& request) {
    Label label{.bytes = request.ByteSizeLong()};
    if constexpr (std::is_same_v<Request, v1::DeleteSessionRequest>) {
      // A session that a restart has brought back is to go too.
      label.names_instance = false;
    } else if constexpr (requires { request.session_id(); }) {
      label.has_call_id = !request.session_id().empty() &&
                          !std::is_same_v<Request, v1::WriteBufferRequest> &&
                          !std::is_same_v<Request, v1::ReadBufferRequest>;
    }
    return label;
  }

  // Opens it at its first use, and again after the TLS files have changed.
  Lane LaneOf(size_t lane);
  // Takes the caller that was given back last, whose next call frees the response that the server
  // keeps.
  CallId NextCallId();
  absl::Status Invoke(const Label& label, size_t lane, Bind bind);
  absl::Status SendUntilHeard(Try send, size_t lane);
  absl::Status SendUntilAdmitted(Try send) const;

  const ClientOptions options_;
  const Address address_;
  const std::shared_ptr<Credentials> credentials_;
  const std::string handover_path_;
  const std::shared_ptr<grpc::Channel> given_channel_;
  std::shared_ptr<Lanes> lanes_ = std::make_shared<Lanes>();
  std::string epoch_;
  ServerInfo info_;
  absl::Mutex callers_mutex_;
  // There are as many callers as there have been calls at once.
  std::vector<CallId> idle_callers_ ABSL_GUARDED_BY(callers_mutex_);
  std::atomic<uint64_t> resends_ = 0;
  // Last, so that its chores end before the stubs do.
  Ticker ticker_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_RETRYING_CHANNEL_H_
