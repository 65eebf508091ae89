// The C++ client of fp8d. This header brings in all the others.

#ifndef FP8D_CLIENT_H_
#define FP8D_CLIENT_H_

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "fp8d/block.h"          // IWYU pragma: export
#include "fp8d/info.h"           // IWYU pragma: export
#include "fp8d/linear.h"         // IWYU pragma: export
#include "fp8d/pass.h"           // IWYU pragma: export
#include "fp8d/quantize.h"       // IWYU pragma: export
#include "fp8d/server_tensor.h"  // IWYU pragma: export
#include "fp8d/session.h"        // IWYU pragma: export
#include "fp8d/tensor.h"         // IWYU pragma: export

namespace grpc {
class Channel;
}

namespace fp8d::client {

struct ClientOptions {
  absl::Duration connect_timeout = absl::Seconds(10);
  // Keeps trying until `connect_timeout`, for a server that is still starting.
  bool wait_for_server = false;
  // The limit on each round trip. With one, inputs are copied before they are sent, because gRPC
  // may go on reading the bytes of a call that has timed out.
  absl::Duration call_timeout = absl::InfiniteDuration();
  // Keeps messages smaller than the server would allow, for a proxy or a channel with a lower
  // limit; 0 for no limit but the server's.
  uint64_t max_message_bytes = 0;
};

// A connection to one server. Copies share it. Thread-safe; every call blocks until it has ended.
//
// Batches and tensors may be of any size. What is over the server's limits for one message travels
// in several, so a batch that fails may have recorded some of its amaxes. Recording is a maximum,
// which makes it safe to send the batch again.
class Client {
 public:
  // `address` is "HOST:PORT" or "unix:PATH". Fails unless a server answers.
  static absl::StatusOr<Client> Connect(std::string_view address,
                                        const ClientOptions& options = {});

  // For a channel with credentials or other settings. gRPC's default limit on received messages is
  // 4 MiB: lift it on the channel, or set `max_message_bytes`.
  static absl::StatusOr<Client> FromChannel(const std::shared_ptr<grpc::Channel>& channel,
                                            const ClientOptions& options = {});

  absl::StatusOr<ServerInfo> GetServerInfo() const;

  // Oldest first. Neither call renews a lease.
  absl::StatusOr<std::vector<SessionInfo>> ListSessions() const;
  // With the named slots, or with all of them if none is named.
  absl::StatusOr<SessionDetails> GetSession(std::string_view id,
                                            absl::Span<const std::string> slots = {}) const;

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

 private:
  explicit Client(std::shared_ptr<internal::Connection> connection);

  std::shared_ptr<internal::Connection> connection_;
};

}  // namespace fp8d::client

#endif  // FP8D_CLIENT_H_
