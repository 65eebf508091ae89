// The C++ client of fp8d. This header brings in all the others.

#ifndef FP8D_CLIENT_H_
#define FP8D_CLIENT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "fp8d/async.h"          // IWYU pragma: export
#include "fp8d/block.h"          // IWYU pragma: export
#include "fp8d/dlpack.h"         // IWYU pragma: export
#include "fp8d/experts.h"        // IWYU pragma: export
#include "fp8d/info.h"           // IWYU pragma: export
#include "fp8d/linear.h"         // IWYU pragma: export
#include "fp8d/pass.h"           // IWYU pragma: export
#include "fp8d/quantize.h"       // IWYU pragma: export
#include "fp8d/server_tensor.h"  // IWYU pragma: export
#include "fp8d/session.h"        // IWYU pragma: export
#include "fp8d/tensor.h"         // IWYU pragma: export
#include "fp8d/transport.h"      // IWYU pragma: export

namespace grpc {
class Channel;
}

namespace fp8d::client {

namespace internal {
class Failover;
class Servers;
}  // namespace internal

// PEM files, which are read by Connect() and again when a connection fails.
struct TlsOptions {
  // The authorities that may have signed the server's certificate; by default gRPC's public ones.
  std::string ca_file;
  // The client's own certificate and key, for mutual TLS.
  std::string cert_file;
  std::string key_file;
};

struct ClientOptions {
  absl::Duration connect_timeout = absl::Seconds(10);
  // Keeps trying until `connect_timeout`, for a server that is still starting.
  bool wait_for_server = false;
  // The limit on each call, with all of its chunks. Under any deadline, and in Async(), inputs are
  // copied for the network, because gRPC may go on reading the bytes of a call that was given up.
  absl::Duration call_timeout = absl::InfiniteDuration();
  // Keeps messages smaller than the server would allow, for a proxy or a channel with a lower
  // limit; 0 for no limit but the server's.
  uint64_t max_message_bytes = 0;
  // How long to keep trying a round trip that an overloaded server refuses.
  absl::Duration busy_timeout = absl::Seconds(30);
  // How long a call waits for a server that is cut off, restarts or drains; zero fails at once.
  absl::Duration reconnect = absl::Minutes(2);
  // Keeps a host copy of the weights that each layer was last given as views, to make the layer
  // again after a restart or a move.
  bool keep_weights = true;

  // For a server with --tls_cert_file. FromChannel() ignores it.
  std::optional<TlsOptions> tls;
  // A bearer token, for a server with --token_file.
  std::string token;
  // Holds the token instead, and is read again when the server refuses it.
  std::string token_file;

  // Any but kAuto insists: where that one does not work, Connect() or the call fails with the
  // cause. Tiny host tensors travel inside the call's own messages under all of them.
  Transport transport = Transport::kAuto;
  // The network moves a large call's tensors in chunks, this many at once, over this many
  // connections. All but the first connection open at their first use.
  uint64_t chunk_bytes = uint64_t{4} << 20;
  int calls_in_flight = 16;
  int connections = 8;
};

// A connection to a server, or to several replicas. Copies share it. Thread-safe; every call blocks
// until it has ended.
//
// Batches and tensors may be of any size. A large batch travels in several calls, so one that fails
// may have recorded some of its amaxes. Recording is a maximum, which makes it safe to send the
// batch again.
class Client {
 public:
  // Each address is "HOST:PORT" or "unix:PATH", with commas between. A name stands for all of its
  // IP addresses. Fails unless a server answers.
  static absl::StatusOr<Client> Connect(std::string_view addresses,
                                        const ClientOptions& options = {});

  // For a channel with settings of your own. gRPC's default limit on received messages is
  // 4 MiB: lift it on the channel, or set `max_message_bytes`. The transport is then the network,
  // over that one channel.
  static absl::StatusOr<Client> FromChannel(const std::shared_ptr<grpc::Channel>& channel,
                                            const ClientOptions& options = {});

  // Of the server that runs the calls without a session.
  absl::StatusOr<ServerInfo> GetServerInfo() const;

  // Those of each server that answers, oldest first. Neither call renews a lease.
  absl::StatusOr<std::vector<SessionInfo>> ListSessions(bool include_expired = false) const;
  // With the named slots, or with all of them if none is named.
  absl::StatusOr<SessionDetails> GetSession(std::string_view id,
                                            absl::Span<const std::string> slots = {}) const;

  // On the server with the fewest sessions for each device.
  absl::StatusOr<Session> CreateSession(const ScalingOptions& scaling = {},
                                        const SessionOptions& options = {}) const;
  // Opens a new session that goes on from the result of Session::Export().
  absl::StatusOr<Session> ImportSession(std::string_view state,
                                        const SessionOptions& options = {}) const;
  // Uses a session that someone else owns. Closing the result does not end it.
  absl::StatusOr<Session> AttachSession(std::string_view id, bool keep_alive = true) const;

  // Results are in the order of the inputs. Delayed scaling needs Session::Quantize.
  absl::StatusOr<QuantizedTensor> Quantize(const TensorView& input,
                                           const QuantizeOptions& options = {}) const;
  absl::StatusOr<std::vector<QuantizedTensor>> QuantizeBatch(
      absl::Span<const QuantizeItem> items) const;

  absl::StatusOr<Tensor> Dequantize(const QuantizedTensor& tensor,
                                    DType dtype = DType::kFp32) const;
  absl::StatusOr<std::vector<Tensor>> DequantizeBatch(absl::Span<const DequantizeItem> items) const;

  // Finds each tensor's amax and dynamic scale, and casts nothing.
  absl::StatusOr<std::vector<TensorScale>> ComputeScales(absl::Span<const TensorView> tensors,
                                                         const ScaleOptions& options = {}) const;

  // How the calls above carry a tensor that lies on `gpu`, or on the host, and why. It sets that
  // transport up if no call has yet, and shows a fallback until a shared buffer can be made again.
  absl::StatusOr<TransportChoice> GetTransport(const std::optional<Gpu>& gpu = std::nullopt) const;

  // A tensor to fill, not initialized, which the calls above read in place if the transport shares
  // memory. Otherwise it is ordinary memory. For a session's calls, use Session::Empty().
  absl::StatusOr<Tensor> Empty(DType dtype, Shape shape,
                               const std::optional<Gpu>& gpu = std::nullopt) const;

  // Frees now the server buffers that are kept for later calls. They go by themselves when idle.
  void Trim() const;

  // Runs `work` on another thread. It makes any calls of this library, and returns an absl::Status
  // or an absl::StatusOr. `timeout` counts from now and covers all of them.
  template <typename Work>
  FutureOf<Work> Async(Work work, absl::Duration timeout = absl::InfiniteDuration()) const {
    return {std::move(work), timeout, nullptr};
  }

 private:
  static absl::StatusOr<Client> Open(const std::shared_ptr<internal::Servers>& servers);
  explicit Client(std::shared_ptr<internal::Failover> failover);

  std::shared_ptr<internal::Failover> failover_;
};

}  // namespace fp8d::client

#endif  // FP8D_CLIENT_H_
