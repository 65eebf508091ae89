#include <grpcpp/client_context.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/generic/generic_stub_callback.h>

#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/cli/commands/commands.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {

absl::Status RunHealth(const GlobalOptions& global) {
  if (!global.server || global.uses_tls()) {
    return Invalid("health needs a --server without TLS, such as the server's --health_listen");
  }
  grpc::ChannelArguments arguments;
  // Docker hands the host's proxy settings to containers, and so to their health checks.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, 0);
  grpc::GenericStubCallback stub(
      grpc::CreateCustomChannel(*global.server, grpc::InsecureChannelCredentials(), arguments));
  grpc::ClientContext context;
  context.set_deadline(absl::ToChronoTime(absl::Now() + absl::Seconds(5)));

  // gRPC installs no messages of grpc.health.v1. The request is empty, and the reply is one field.
  constexpr std::string_view kServing = "\x08\x01";
  const grpc::Slice nothing;
  const grpc::ByteBuffer request(&nothing, 1);
  grpc::ByteBuffer response;
  grpc::Status status;
  absl::Notification done;
  stub.UnaryCall(&context, "/grpc.health.v1.Health/Check", {}, &request, &response,
                 [&](grpc::Status result) {
                   status = std::move(result);
                   done.Notify();
                 });
  done.WaitForNotification();
  if (!status.ok()) {
    return absl::UnavailableError(
        absl::StrCat(*global.server, " does not answer: ", status.error_message()));
  }
  grpc::Slice reply;
  if (!response.DumpToSingleSlice(&reply).ok() ||
      std::string_view(reinterpret_cast<const char*>(reply.begin()), reply.size()) != kServing) {
    return absl::UnavailableError(absl::StrCat(*global.server, " is not serving"));
  }
  if (global.json) {
    PrintReport({{"status", "serving"}});
  } else {
    std::cout << "serving\n";
  }
  return absl::OkStatus();
}

}  // namespace fp8d::cli
