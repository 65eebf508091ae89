#ifndef FP8D_SERVER_FLAGS_H_
#define FP8D_SERVER_FLAGS_H_

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/server.h"

namespace fp8d {

struct CommandLine {
  ServerOptions server;
  absl::Duration shutdown_grace;
  bool json_log = false;
};

// Exits by itself after --help or --version, and for a flag that does not parse.
absl::StatusOr<CommandLine> ParseCommandLine(int argc, char** argv);

}  // namespace fp8d

#endif  // FP8D_SERVER_FLAGS_H_
