#ifndef FP8D_SERVER_RPC_BACKLOG_H_
#define FP8D_SERVER_RPC_BACKLOG_H_

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status_macros.h"
#include "absl/synchronization/mutex.h"
#include "server/base/errors.h"
#include "server/base/limits.h"

namespace fp8d::rpc {

// The response bytes that each client has yet to read. They hold pooled memory, which a client that
// has stopped reading would otherwise take from everyone. Thread-safe.
class Backlog {
 public:
  explicit Backlog(uint64_t limit) : limit_(limit) {}

  absl::Status Check(const std::string& client) const {
    const absl::MutexLock lock(mutex_);
    return CheckLocked(client);
  }

  // Check() and Add() in one step, for a response that no pool bounds. So it also bounds the sum
  // over all clients.
  absl::Status Reserve(const std::string& client, uint64_t bytes) {
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(CheckLocked(client));
    ABSL_RETURN_IF_ERROR(
        Busy(CheckLimit("clients are not reading their responses; a quarter of the unread bytes",
                        total_ / 4, limit_, "max_unread_bytes")));
    bytes_[client] += bytes;
    total_ += bytes;
    return absl::OkStatus();
  }

  void Add(const std::string& client, uint64_t bytes) {
    const absl::MutexLock lock(mutex_);
    bytes_[client] += bytes;
    total_ += bytes;
  }

  void Remove(const std::string& client, uint64_t bytes) {
    const absl::MutexLock lock(mutex_);
    bytes_[client] -= bytes;
    total_ -= bytes;
    if (bytes_[client] == 0) bytes_.erase(client);
  }

 private:
  absl::Status CheckLocked(const std::string& client) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    const auto found = bytes_.find(client);
    return Busy(CheckLimit("this client is not reading its responses; unread bytes",
                           found == bytes_.end() ? 0 : found->second, limit_, "max_unread_bytes"));
  }

  const uint64_t limit_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, uint64_t> bytes_ ABSL_GUARDED_BY(mutex_);
  uint64_t total_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_BACKLOG_H_
