#ifndef FP8D_SERVER_RPC_INTAKE_H_
#define FP8D_SERVER_RPC_INTAKE_H_

#include <array>
#include <cstdint>
#include <functional>
#include <list>
#include <optional>
#include <string>
#include <thread>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "server/base/limits.h"

namespace fp8d::rpc {

// Bounds the requests that are on their way in. gRPC takes in all of a message once it is asked
// for, and tells its size only then. So a request reserves the size that its client declared, or
// else the most that it may have, and waits unread until there is room. Thread-safe.
class Intake {
 public:
  // It must stay where it is from Enter() until Leave(), or a Withdraw() that succeeds.
  struct Request {
    std::string peer;
    // The client's own bound on its size.
    std::optional<uint64_t> declared;
    std::function<void()> read;
    // Ends a read that has taken too long while others wait. It must not call the intake.
    std::function<void()> abort;
  };

  explicit Intake(const Limits& limits);
  ~Intake() { stopping_.Notify(); }

  // Calls `read`, now or on another thread, unless too many requests are waiting.
  absl::Status Enter(const Request& request);
  // Whether the request was still waiting; it will then never be read.
  bool Withdraw(const Request& request);
  // Once the read has ended.
  void Leave(const Request& request);

 private:
  // Declared and undeclared requests have a door each, so that neither holds up the other.
  struct Door {
    uint64_t bytes = 0;
    absl::flat_hash_map<std::string, uint64_t> peer_bytes;
    std::list<const Request*> waiting;
    // Each with the time at which its read began.
    absl::flat_hash_map<const Request*, absl::Duration> reading;
  };

  Door& DoorOf(const Request& request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    return doors_[request.declared.has_value()];
  }
  uint64_t BytesOf(const Request& request) const;
  // Takes the waiting requests that have room, and releases `lock` to read them.
  void LetIn(Door& door, absl::ReleasableMutexLock& lock) const;
  void AbortSlowReads();

  const Limits limits_;
  absl::Mutex mutex_;
  std::array<Door, 2> doors_ ABSL_GUARDED_BY(mutex_);
  absl::Notification stopping_;
  std::jthread watcher_;
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_INTAKE_H_
