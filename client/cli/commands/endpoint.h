#ifndef FP8D_CLIENT_CLI_COMMANDS_ENDPOINT_H_
#define FP8D_CLIENT_CLI_COMMANDS_ENDPOINT_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "fp8d/client.h"
#include "server/server.h"

namespace fp8d::cli {

struct GlobalOptions {
  bool uses_tls() const {
    return tls || !(tls_files.ca_file + tls_files.cert_file + tls_files.key_file).empty();
  }

  // Absent for a server inside this process.
  std::optional<std::string> server;
  // For that server.
  std::string device = "auto";
  client::Transport transport = client::Transport::kAuto;
  bool tls = false;
  client::TlsOptions tls_files;
  std::string token_file;
  bool json = false;
};

// The server that a command talks to. Copies of `client` must not outlive it.
struct Endpoint {
  static absl::StatusOr<Endpoint> Open(const GlobalOptions& options);

  // First, so that it outlives the client's channel.
  std::unique_ptr<Server> embedded;
  client::Client client;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_COMMANDS_ENDPOINT_H_
