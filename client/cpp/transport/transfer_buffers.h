#ifndef FP8D_CLIENT_CPP_TRANSPORT_TRANSFER_BUFFERS_H_
#define FP8D_CLIENT_CPP_TRANSPORT_TRANSFER_BUFFERS_H_

#include <cstddef>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/arena.h"
#include "client/cpp/transport/retrying_channel.h"
#include "fp8d/transport.h"

namespace fp8d::client::internal {

// The memory through which one session's tensors travel, and the choice among the transports.
// `gpu` is where a tensor lies; absent for the host. Thread-safe.
class TransferBuffers {
 public:
  // With `owns_session`, it renews the session's lease and ends the session when it goes.
  TransferBuffers(std::shared_ptr<RetryingChannel> channel, const SessionInfo& session,
                  bool owns_session);
  ~TransferBuffers();

  const std::string& session_id() const { return session_id_; }

  // Sets `place` and returns true if the server can read `bytes` where they lie.
  bool Find(std::span<const std::byte> bytes, const std::optional<Gpu>& gpu, size_t alignment,
            absl::FunctionRef<v1::BufferRange*()> place) const;
  bool Holds(const TensorView& view) const;

  // Memory that both sides map, of the best transport that works. Null if that is the network.
  absl::StatusOr<std::shared_ptr<Range>> TakeShared(size_t size, const std::optional<Gpu>& gpu);
  // Memory for chunks. If a buffer has to be made, it has room for `expected` bytes.
  absl::StatusOr<std::shared_ptr<Range>> TakePrivate(size_t size, size_t expected);

  // Sets the transport up, if no call has yet.
  absl::StatusOr<TransportChoice> Choose(const std::optional<Gpu>& gpu);

  // Frees the buffers that have been unused for `idle`. Returns whether there were any.
  bool Trim(absl::Duration idle = absl::ZeroDuration());
  // Gives up every buffer, once the session has ended.
  void Abandon();
  bool empty() const;

 private:
  struct Path {
    const Transport transport;
    Arena arena;
    // Why the arena last failed to grow, and when to ask again; guarded by `mutex_`.
    absl::Status refusal;
    absl::Time retry_at = absl::InfinitePast();
  };

  bool Wants(const Path& path, const std::optional<Gpu>& gpu) const;
  // The local ordinal of the session's GPU, if it is `gpu` or that is absent.
  absl::StatusOr<int> SessionGpu(const std::optional<Gpu>& gpu);
  absl::StatusOr<std::shared_ptr<Range>> Take(Path& path, size_t size,
                                              const std::optional<Gpu>& gpu);
  absl::StatusOr<std::shared_ptr<Range>> Grow(Arena& arena, size_t size, size_t expected,
                                              std::optional<int> ordinal);
  // OK if the next transport may stand in for one that failed with `cause`.
  absl::Status FallBack(const Path& path, const absl::Status& cause) const;

  const std::shared_ptr<RetryingChannel> channel_;
  const std::string session_id_;
  const std::string device_;
  const bool owns_session_;
  Ticker::Ticket renewal_ = 0;
  Path cuda_;
  Path host_;
  Arena private_;
  std::once_flag gpu_sought_;
  absl::StatusOr<int> ordinal_;
  absl::Mutex mutex_;
  Ticker::Ticket trimming_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_TRANSFER_BUFFERS_H_
