#ifndef FP8D_CLIENT_CPP_TRANSPORT_CALLERS_H_
#define FP8D_CLIENT_CPP_TRANSPORT_CALLERS_H_

#include <cstdint>
#include <random>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"

namespace fp8d::client::internal {

// The metadata "fp8d-call-id".
struct CallId {
  uint64_t caller = 0;
  uint64_t number = 0;
};

// As many callers as there have been calls at once. Thread-safe.
class Callers {
 public:
  // The caller that was given back last, whose next call frees the response that the server keeps.
  CallId Take() {
    absl::MutexLock lock(mutex_);
    if (idle_.empty()) {
      std::random_device random;
      return {std::uniform_int_distribution<uint64_t>()(random), 1};
    }
    const CallId last = idle_.back();
    idle_.pop_back();
    return {last.caller, last.number + 1};
  }

  void Give(CallId id) {
    absl::MutexLock lock(mutex_);
    idle_.push_back(id);
  }

 private:
  absl::Mutex mutex_;
  std::vector<CallId> idle_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_CALLERS_H_
