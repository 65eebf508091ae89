#ifndef FP8D_SERVER_RPC_INTAKE_H_
#define FP8D_SERVER_RPC_INTAKE_H_

#include <array>
#include <cstdint>
#include <deque>
#include <functional>
#include <optional>

#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "server/limits.h"

namespace fp8d::rpc {

// Bounds the requests that are on their way in. gRPC takes in all of a message once it is asked
// for, and tells its size only then. So a request reserves the size that its client declared, or
// else the most that it may have, and waits unread until there is room. Thread-safe.
class Intake {
 public:
  // A client's own bound on its request's size, if it gave one.
  using Declared = std::optional<uint64_t>;

  explicit Intake(const Limits& limits);

  // Calls `read`, now or on another thread, unless too many requests are waiting.
  absl::Status Enter(Declared declared, std::function<void()> read);
  // Once the read has ended.
  void Leave(Declared declared);

 private:
  struct Waiting {
    uint64_t bytes;
    std::function<void()> read;
  };
  // Declared and undeclared requests have a door each, so that neither holds up the other.
  struct Door {
    uint64_t bytes = 0;
    std::deque<Waiting> waiting;
  };

  uint64_t BytesOf(Declared declared) const;
  bool Take(Door& door, uint64_t bytes) const;

  const uint64_t max_message_bytes_;
  const uint64_t door_bytes_;
  absl::Mutex mutex_;
  std::array<Door, 2> doors_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_INTAKE_H_
