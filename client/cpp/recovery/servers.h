#ifndef FP8D_CLIENT_CPP_RECOVERY_SERVERS_H_
#define FP8D_CLIENT_CPP_RECOVERY_SERVERS_H_

#include <compare>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/threads/ticker.h"
#include "client/cpp/transport/retrying_channel.h"

namespace fp8d::client::internal {

// Orders the copies of a session. One that is behind any that has been seen is stale.
struct Progress {
  static Progress Of(const v1::Session& copy) { return {copy.step(), copy.generation()}; }
  auto operator<=>(const Progress&) const = default;

  uint64_t step = 0;
  uint32_t generation = 0;
};

// One server's answer.
struct Sighting {
  std::shared_ptr<RetryingChannel> channel;
  bool draining = false;
  // Its sessions for each device.
  double load = 0;
  // The bytes that are free on its fullest device.
  uint64_t free_memory = 0;
  // The session that was asked for.
  absl::StatusOr<v1::Session> session = absl::UnknownError("");
};

struct Survey {
  // Null unless that run of that server answered.
  const Sighting* Of(const RetryingChannel& channel) const;
  // The server that has the newest copy of the session, unless that is behind `seen`. A paused
  // copy may have been moved, so it comes last. Null if there is none.
  const Sighting* Holder(Progress seen = {}) const;
  // An outage if a server that did not answer may have a newer copy than `holder`'s.
  absl::Status CheckNewest(const Sighting& holder) const;
  // The least loaded server that is not draining.
  absl::StatusOr<std::shared_ptr<RetryingChannel>> Vacant() const;
  // Why no server has the session.
  absl::Status Absence() const;

  // Least loaded first. A server with several addresses is here once, under the first.
  std::vector<Sighting> servers;
  // Why the other addresses gave no answer; OK if all did.
  absl::Status silence;
};

// All that a client may connect to. Thread-safe.
class Servers {
 public:
  // With `grpc_channel`, `addresses` is one empty string.
  Servers(std::vector<std::string> addresses, ClientOptions options,
          std::shared_ptr<Credentials> credentials,
          std::shared_ptr<grpc::Channel> grpc_channel = nullptr);

  const ClientOptions& options() const { return options_; }
  // Whether a server can turn up at another address than the one in use.
  bool may_roam() const { return may_roam_; }
  // For the leases of sessions, which may outlive a connection.
  Ticker& renewer() { return renewer_; }

  // Resolves the names, and asks all servers at once. After an answer that is of use, the others
  // get a fifth of connect_timeout.
  Survey Look(const std::optional<std::string>& session_id = std::nullopt);

  // The first connection. It fails at once if no server is there, unless told to wait for one.
  absl::StatusOr<std::shared_ptr<RetryingChannel>> Connect();

  // Does `work` again after each outage, for up to `reconnect`. It must be safe to repeat.
  absl::Status Persist(absl::FunctionRef<absl::Status()> work) const;

 private:
  absl::StatusOr<Sighting> Greet(const Address& address);
  absl::StatusOr<Sighting> Probe(const Address& address,
                                 const std::optional<std::string>& session_id);
  std::vector<absl::StatusOr<Sighting>> ProbeAll(const std::vector<Address>& addresses,
                                                 const std::optional<std::string>& session_id);

  const std::vector<std::string> addresses_;
  const ClientOptions options_;
  const std::shared_ptr<Credentials> credentials_;
  const std::shared_ptr<grpc::Channel> grpc_channel_;
  const bool may_roam_;
  absl::Mutex mutex_;
  // The latest for each target.
  std::map<std::string, std::shared_ptr<RetryingChannel>> channels_ ABSL_GUARDED_BY(mutex_);
  Ticker renewer_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_RECOVERY_SERVERS_H_
