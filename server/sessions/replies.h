#ifndef FP8D_SERVER_SESSIONS_REPLIES_H_
#define FP8D_SERVER_SESSIONS_REPLIES_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/messages/operations.h"

namespace fp8d {

// The memory that all sessions' kept outcomes hold. It outlives them.
struct ReplyBudget {
  const uint64_t limit;
  std::atomic<uint64_t> used = 0;
};

// The last call of each of one session's callers, so that a call that is sent again takes effect
// once. Thread-safe.
class Replies {
 public:
  static constexpr size_t kMaxCallers = 1024;

  // When the turn comes of a call that has an id: its answer, unless it is to run.
  std::optional<absl::StatusOr<Outcome>> Begin(const Call& call);
  // After a call has succeeded. If running it again would be wrong, its outcome is kept.
  void End(const Call& call, const Outcome& outcome, ReplyBudget& budget);
  // Whether this call has taken effect, so that Begin() has its answer.
  bool Applied(CallId id);
  // Frees the outcomes that are older than `age`. Their calls are still known to have taken effect.
  void Trim(absl::Duration age);

 private:
  struct Last {
    uint64_t number = 0;
    absl::Duration since;
    bool applied = false;
    std::vector<size_t> form;
    std::shared_ptr<const Outcome> outcome;
  };

  absl::Mutex mutex_;
  absl::flat_hash_map<uint64_t, Last> callers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_REPLIES_H_
