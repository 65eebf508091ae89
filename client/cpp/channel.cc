#include "client/cpp/channel.h"

#include <grpcpp/create_channel.h>

#include <fstream>
#include <utility>

#include "absl/strings/str_cat.h"

namespace fp8d::client::internal {

grpc::ChannelArguments ChannelSettings() {
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);
  // gRPC's defaults, 1 s growing to 120 s, would let a lease run out after a brief outage.
  arguments.SetInt(GRPC_ARG_INITIAL_RECONNECT_BACKOFF_MS, 100);
  arguments.SetInt(GRPC_ARG_MAX_RECONNECT_BACKOFF_MS, 2000);
  // Otherwise a call to a machine that has vanished would never end.
  constexpr int kPingMilliseconds = 20'000;
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kPingMilliseconds);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kPingMilliseconds);
  arguments.SetInt("grpc.http2.ping_timeout_ms", kPingMilliseconds);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return arguments;
}

absl::StatusOr<std::shared_ptr<grpc::ChannelCredentials>> CredentialsOf(
    const std::optional<TlsOptions>& tls) {
  if (!tls) return grpc::InsecureChannelCredentials();
  if (tls->cert_file.empty() != tls->key_file.empty()) {
    return absl::InvalidArgumentError("mutual TLS needs both a certificate and its key");
  }
  grpc::SslCredentialsOptions pem;
  for (const auto& [path, text] : {std::pair(&tls->ca_file, &pem.pem_root_certs),
                                   {&tls->cert_file, &pem.pem_cert_chain},
                                   {&tls->key_file, &pem.pem_private_key}}) {
    if (path->empty()) continue;
    if (std::ifstream file(*path); !std::getline(file, *text, '\0')) {
      return absl::InvalidArgumentError(
          absl::StrCat("the TLS file ", *path, " is empty or cannot be read"));
    }
  }
  return grpc::SslCredentials(pem);
}

std::shared_ptr<grpc::Channel> OpenChannel(
    const std::string& address, const grpc::ChannelArguments& arguments,
    const std::shared_ptr<grpc::ChannelCredentials>& credentials) {
  return grpc::CreateCustomChannel(address, credentials, arguments);
}

}  // namespace fp8d::client::internal
