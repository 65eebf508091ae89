#ifndef FP8D_SERVER_SERVER_H_
#define FP8D_SERVER_SERVER_H_

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "server/base/access_options.h"
#include "server/base/limits.h"

namespace grpc {
class Channel;
}

namespace fp8d {

struct ServerOptions {
  // "HOST:PORT" or "unix:PATH"; port 0 picks a free one. With none, only InProcessChannel() works.
  std::vector<std::string> listen;
  // "HOST:PORT" for /metrics; empty for none.
  std::string metrics_listen;
  // "HOST:PORT" for the health service alone, without TLS; empty for none.
  std::string health_listen;
  // Where sessions are stored; empty to keep them in memory only.
  std::string state_dir;
  AccessOptions access;
  // "auto", "cpu" or "cuda:N[,N...]".
  std::string device = "auto";
  // 0 uses every core that the process may run on.
  int cpu_threads = 0;
  Limits limits;
  // Called once, on a worker thread, after a device or the disk has failed for good and health has
  // gone down.
  std::function<void(const absl::Status&)> on_device_failure;
};

// A running fp8d: devices, dispatcher, gRPC service and metrics. Thread-safe.
class Server {
 public:
  // Returns once the devices are warm and the server is ready for calls.
  static absl::StatusOr<std::unique_ptr<Server>> Start(ServerOptions options);

  // Shuts down with no grace, unless Shutdown() has run.
  virtual ~Server() = default;

  // Fails health, opens no more sessions, and pauses each once it has no passes open, or else after
  // `patience`. Call it once.
  virtual void Drain(absl::Duration patience) = 0;
  // The sessions that have yet to be paused, or to be moved by their clients.
  virtual size_t Undrained() = 0;

  // Fails health, refuses new calls, and gives the calls in flight `grace` to end.
  virtual void Shutdown(absl::Duration grace) = 0;

  // A channel that needs no socket. It must not be used after the server is destroyed.
  virtual std::shared_ptr<grpc::Channel> InProcessChannel() = 0;

  // The addresses in `listen`, with the ports that were picked.
  virtual const std::vector<std::string>& addresses() const = 0;
  // As in "listen=127.0.0.1:50051 metrics=127.0.0.1:9464 device=cuda:0 (NVIDIA H100 80GB HBM3)",
  // and then " health=HOST:PORT" if it has that address.
  virtual std::string Describe() const = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SERVER_H_
