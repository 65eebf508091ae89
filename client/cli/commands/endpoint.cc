#include "client/cli/commands/endpoint.h"

#include <utility>

#include "absl/status/status_macros.h"

namespace fp8d::cli {

absl::StatusOr<Endpoint> Endpoint::Open(const GlobalOptions& options) {
  client::ClientOptions client_options = {.transport = options.transport};
  // Only `profile` makes layers, and it sets their weights in every step.
  client_options.keep_weights = false;
  if (options.uses_tls()) client_options.tls = options.tls_files;
  client_options.token_file = options.token_file;
  if (options.server) {
    ABSL_ASSIGN_OR_RETURN(client::Client client,
                          client::Client::Connect(*options.server, client_options));
    return Endpoint{nullptr, std::move(client)};
  }
  client_options.reconnect = absl::ZeroDuration();  // Nothing would start it again.
  ABSL_ASSIGN_OR_RETURN(std::unique_ptr<Server> server, Server::Start({.device = options.device}),
                        _.SetPrepend() << "cannot start the embedded server: ");
  ABSL_ASSIGN_OR_RETURN(client::Client client,
                        client::Client::FromChannel(server->InProcessChannel(), client_options));
  return Endpoint{std::move(server), std::move(client)};
}

}  // namespace fp8d::cli
