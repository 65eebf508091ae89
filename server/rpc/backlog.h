#ifndef FP8D_SERVER_RPC_BACKLOG_H_
#define FP8D_SERVER_RPC_BACKLOG_H_

#include <cstdint>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/synchronization/mutex.h"
#include "server/errors.h"
#include "server/limits.h"

namespace fp8d::rpc {

// The response bytes that each client has yet to read. They hold pooled memory, which a client that
// has stopped reading would otherwise take from everyone. Thread-safe.
class Backlog {
 public:
  explicit Backlog(uint64_t limit) : limit_(limit) {}

  absl::Status Check(const std::string& client) const {
    const absl::MutexLock lock(mutex_);
    const auto found = bytes_.find(client);
    return Busy(CheckLimit("this client is not reading its responses; unread bytes",
                           found == bytes_.end() ? 0 : found->second, limit_, "max_unread_bytes"));
  }

  void Add(const std::string& client, uint64_t bytes) {
    const absl::MutexLock lock(mutex_);
    bytes_[client] += bytes;
  }

  void Remove(const std::string& client, uint64_t bytes) {
    const absl::MutexLock lock(mutex_);
    bytes_[client] -= bytes;
    if (bytes_[client] == 0) bytes_.erase(client);
  }

 private:
  const uint64_t limit_;
  mutable absl::Mutex mutex_;
  absl::flat_hash_map<std::string, uint64_t> bytes_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_BACKLOG_H_
