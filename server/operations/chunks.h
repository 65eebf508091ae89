#ifndef FP8D_SERVER_OPERATIONS_CHUNKS_H_
#define FP8D_SERVER_OPERATIONS_CHUNKS_H_

#include "absl/status/statusor.h"
#include "server/base/limits.h"
#include "server/memory/lane.h"
#include "server/messages/operations.h"
#include "server/sessions/session.h"

namespace fp8d {

// Copies a chunk into or out of a buffer. Any number may run at once, beside the session's calls.
// `session` may be null.
absl::StatusOr<Outcome> CopyChunk(const Chunk& chunk, Session* session, const Resources& device,
                                  const Limits& limits);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_CHUNKS_H_
