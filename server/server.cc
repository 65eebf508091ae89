#include "server/server.h"

#include <grpcpp/health_check_service_interface.h>
#include <grpcpp/resource_quota.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server.h>
#include <grpcpp/server_builder.h>

#include <climits>
#include <mutex>
#include <utility>

#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/container.h"
#include "server/base/errors.h"
#include "server/listen_address.h"
#include "server/memory_shares.h"
#include "server/rpc/handover.h"
#include "server/rpc/open_services.h"
#include "server/rpc/service.h"
#include "server/scheduling/dispatcher.h"

namespace fp8d {
namespace {

constexpr char kServiceName[] = "fp8d.v1.Fp8Service";
constexpr int kKeepAliveMilliseconds = 60'000;
constexpr int kMinPingMilliseconds = 5'000;

class RunningServer final : public Server {
 public:
  ~RunningServer() override { Shutdown(absl::ZeroDuration()); }

  absl::Status Init(ServerOptions options) {
    options_ = std::move(options);
    if (options_.limits.max_message_bytes > INT_MAX) {
      return Invalid("--max_message_bytes must be under 2GiB, which is protobuf's limit");
    }
    for (const std::string& address : options_.listen) {
      ABSL_RETURN_IF_ERROR(In(CheckListenAddress(address), "--listen"));
      if (!IsLocal(address) && !options_.access.authenticates() &&
          !options_.access.allow_unauthenticated) {
        return Invalid("--listen: anyone who reaches ", Quote(address),
                       " could use every session; set ",
                       "--token_file or --tls_client_ca_file, or else --allow_unauthenticated");
      }
    }
    if (!options_.metrics_listen.empty()) {
      ABSL_RETURN_IF_ERROR(In(CheckTcpAddress(options_.metrics_listen), "--metrics_listen"));
    }
    if (!options_.health_listen.empty()) {
      ABSL_RETURN_IF_ERROR(In(CheckTcpAddress(options_.health_listen), "--health_listen"));
    }
    ABSL_ASSIGN_OR_RETURN(access_, rpc::Access::Create(options_.access));
    ABSL_RETURN_IF_ERROR(StartEngine());
    if (!options_.state_dir.empty()) {
      ABSL_RETURN_IF_ERROR(In(dispatcher_->sessions().Restore(options_.state_dir), "--state_dir"));
    }
    if (!options_.metrics_listen.empty()) {
      ABSL_ASSIGN_OR_RETURN(metrics_address_, metrics_->Serve(options_.metrics_listen, [this] {
        Gauges gauges = dispatcher_->gauges();
        gauges.worst = dispatcher_->sessions().WorstOperands();
        return gauges;
      }));
    }
    ABSL_RETURN_IF_ERROR(StartGrpc());
    return options_.health_listen.empty() ? absl::OkStatus() : StartHealth();
  }

  void Drain(absl::Duration patience) override {
    dispatcher_->sessions().drain().Start(patience);
    FailHealth();
  }
  size_t Undrained() override { return dispatcher_->sessions().Undrained(); }

  void Shutdown(absl::Duration grace) override {
    std::call_once(stopped_, [&] {
      if (grpc_ != nullptr) {
        FailHealth();
        grpc_->Shutdown(absl::ToChronoTime(absl::Now() + grace));
      }
      if (health_ != nullptr) health_->Shutdown(absl::ToChronoTime(absl::Now()));
      handovers_.clear();
      if (metrics_ != nullptr) metrics_->StopServing();
    });
  }

  std::shared_ptr<grpc::Channel> InProcessChannel() override {
    grpc::ChannelArguments arguments;
    arguments.SetMaxReceiveMessageSize(-1);
    return grpc_->InProcessChannel(arguments);
  }

  const std::vector<std::string>& addresses() const override { return addresses_; }

  std::string Describe() const override {
    const auto describe = [](std::string* out, const DeviceStatus& device) {
      absl::StrAppend(out, device.name, " (", device.description, ")");
    };
    return absl::StrCat("listen=", absl::StrJoin(addresses_, ","), " metrics=", metrics_address_,
                        " device=", absl::StrJoin(dispatcher_->gauges().devices, ", ", describe),
                        health_address_.empty() ? "" : " health=", health_address_);
  }

 private:
  absl::Status StartEngine() {
    ABSL_ASSIGN_OR_RETURN(const auto backends, OpenBackends(options_.device, options_.cpu_threads));
    std::vector<std::unique_ptr<Device>> devices;
    std::vector<std::string> names;
    for (const auto& backend : backends) {
      names.push_back(backend->name());
      ABSL_ASSIGN_OR_RETURN(devices.emplace_back(), Device::Create(backend, options_.limits),
                            In(_, backend->name()));
    }
    metrics_ = std::make_unique<Metrics>(FP8D_VERSION, names);
    const auto on_failure = [this](const absl::Status& failure) {
      FailHealth();
      if (options_.on_device_failure) options_.on_device_failure(failure);
    };
    dispatcher_ =
        std::make_unique<Dispatcher>(std::move(devices), options_.limits, *metrics_, on_failure);
    return absl::OkStatus();
  }

  absl::Status StartGrpc() {
    service_ = rpc::NewService(*dispatcher_, *metrics_, *access_);
    grpc::ServerBuilder builder;
    builder.RegisterService(service_.get());
    open_services_ = rpc::OpenServices::AddTo(builder, options_.limits);
    builder.SetMaxReceiveMessageSize(static_cast<int>(options_.limits.max_message_bytes));
    // Two servers on one port would each get some of a session's calls.
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    // The intake keeps well within this. Past it, gRPC sheds calls and connections of any client.
    builder.SetResourceQuota(grpc::ResourceQuota().Resize(
        ReceiveQuota(options_.limits, cpu::ReadContainerLimits().memory_bytes)));
    // A client that has vanished would hold its place in the intake, and its unread responses, for
    // hours.
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepAliveMilliseconds);
    builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepAliveMilliseconds);
    // Clients ping too, to notice that the server's machine has vanished in mid-call.
    builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                               kMinPingMilliseconds);
    addresses_ = options_.listen;
    for (std::string_view path : addresses_) {
      if (!absl::ConsumePrefix(&path, "unix:")) continue;
      ABSL_ASSIGN_OR_RETURN(handovers_.emplace_back(),
                            rpc::Handover::Listen(absl::StrCat(path, rpc::kHandoverSuffix),
                                                  dispatcher_->sessions(), *access_));
    }
    std::vector<int> ports(addresses_.size());
    for (size_t i = 0; i < ports.size(); ++i) {
      const bool plain = addresses_[i].starts_with("unix:");
      builder.AddListeningPort(addresses_[i],
                               plain ? grpc::InsecureServerCredentials() : access_->credentials(),
                               &ports[i]);
    }
    grpc_ = builder.BuildAndStart();
    if (grpc_ == nullptr) {
      return absl::UnavailableError(absl::StrCat(
          "cannot listen on ", absl::StrJoin(addresses_, ","), ": a port is taken, or an address ",
          "is not this machine's; set another with --listen"));
    }
    for (size_t i = 0; i < ports.size(); ++i) addresses_[i] = WithPort(addresses_[i], ports[i]);
    open_services_->health().SetServingStatus(kServiceName, true);
    return absl::OkStatus();
  }

  // Kubernetes's gRPC probes have no TLS.
  absl::Status StartHealth() {
    grpc::ServerBuilder builder;
    builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);
    builder.SetMaxReceiveMessageSize(rpc::OpenServices::kMaxRequestBytes);
    int port = 0;
    builder.AddListeningPort(options_.health_listen, grpc::InsecureServerCredentials(), &port);
    std::unique_ptr<grpc::Server> started = builder.BuildAndStart();
    if (started == nullptr) {
      return absl::UnavailableError(absl::StrCat("cannot listen on ", options_.health_listen,
                                                 "; set another with --health_listen"));
    }
    health_address_ = WithPort(options_.health_listen, port);
    started->GetHealthCheckService()->SetServingStatus(kServiceName, true);
    const absl::MutexLock lock(health_mutex_);
    health_ = std::move(started);
    return absl::OkStatus();
  }

  void FailHealth() {
    open_services_->health().Shutdown();
    const absl::MutexLock lock(health_mutex_);
    if (health_ != nullptr) health_->GetHealthCheckService()->Shutdown();
  }

  // Each of these uses the ones above it.
  ServerOptions options_;
  std::unique_ptr<rpc::Access> access_;
  std::unique_ptr<Metrics> metrics_;
  std::unique_ptr<Dispatcher> dispatcher_;
  std::shared_ptr<grpc::Service> service_;
  std::unique_ptr<rpc::OpenServices> open_services_;
  std::vector<std::unique_ptr<rpc::Handover>> handovers_;
  std::unique_ptr<grpc::Server> grpc_;
  absl::Mutex health_mutex_;
  std::unique_ptr<grpc::Server> health_;

  std::vector<std::string> addresses_;
  std::string metrics_address_;
  std::string health_address_;
  std::once_flag stopped_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Server>> Server::Start(ServerOptions options) {
  auto server = std::make_unique<RunningServer>();
  ABSL_RETURN_IF_ERROR(server->Init(std::move(options)));
  return server;
}

}  // namespace fp8d
