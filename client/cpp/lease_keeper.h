#ifndef FP8D_CLIENT_CPP_LEASE_KEEPER_H_
#define FP8D_CLIENT_CPP_LEASE_KEEPER_H_

#include <functional>
#include <map>
#include <string>
#include <thread>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

// Renews all of a connection's leases from one thread, which starts with the first. Thread-safe.
class LeaseKeeper {
 public:
  // Runs on the keeper's thread. After NOT_FOUND the session is never tried again.
  using Renew = std::function<absl::Status(const std::string& session_id)>;

  explicit LeaseKeeper(Renew renew);
  // Waits for a renewal in flight.
  ~LeaseKeeper();

  // Keeps a lease that has just been renewed, until Remove() has been called once for each Add().
  void Add(const std::string& session_id, absl::Duration lease);
  void Remove(const std::string& session_id);

 private:
  struct Entry {
    absl::Duration period;
    absl::Time due;
    int holders = 0;
  };

  void Run();

  const Renew renew_;
  absl::Mutex mutex_;
  absl::CondVar changed_;
  std::map<std::string, Entry> entries_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
  std::thread thread_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_LEASE_KEEPER_H_
