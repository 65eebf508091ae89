#ifndef FP8D_SERVER_ENGINE_EXECUTE_H_
#define FP8D_SERVER_ENGINE_EXECUTE_H_

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/engine/memory_pool.h"
#include "server/engine/operations.h"
#include "server/engine/session.h"
#include "server/limits.h"

namespace fp8d {

// What a call runs on.
struct Lane {
  const Backend& backend;
  Stream& stream;
  MemoryPool& memory;
  // Null where device memory is host memory.
  MemoryPool* staging;
};

// Runs a call: validates all of it, takes its memory, launches everything, waits once, and only
// then changes the session. `session` may be null; no other call of it may be running.
absl::StatusOr<Outcome> Execute(const Call& call, Session* session, const Lane& lane,
                                const Limits& limits);

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_EXECUTE_H_
