#ifndef FP8D_SERVER_OPERATIONS_EXECUTE_H_
#define FP8D_SERVER_OPERATIONS_EXECUTE_H_

#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/memory/lane.h"
#include "server/messages/operations.h"
#include "server/sessions/session.h"

namespace fp8d {

struct SessionCall {
  const Call& call;
  // May be null. No other call of it may be running, or be in the same batch.
  Session* session;
  // For its streamed input. Only a lane of large calls holds no other client's meanwhile.
  bool may_wait = false;
};

// Runs a batch of calls: validates each whole, takes its memory, launches everything, waits once,
// and only then changes the sessions. A call that is refused does not hold the others back. The
// casts that the calls begin with share their launches, and all get the batch's times.
std::vector<absl::StatusOr<Outcome>> Execute(std::span<const SessionCall> calls, const Lane& lane,
                                             const Limits& limits);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_EXECUTE_H_
