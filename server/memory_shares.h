// How a container's memory is shared out among the server's bounds.

#ifndef FP8D_SERVER_MEMORY_SHARES_H_
#define FP8D_SERVER_MEMORY_SHARES_H_

#include <algorithm>
#include <cstdint>
#include <optional>
#include <utility>

#include "server/base/limits.h"

namespace fp8d {

// With the CPU device's half, the receive quota, and four times max_unread_bytes for copies of
// sessions' state, these stay under `memory`. Messages and the queue lie within the receive quota.
inline Limits DefaultLimits(std::optional<uint64_t> memory) {
  Limits limits;
  if (!memory) return limits;
  for (const auto& [limit, divisor] : {std::pair(&limits.max_pinned_bytes, 8),
                                       {&limits.max_queued_bytes, 16},
                                       {&limits.max_shared_bytes, 16},
                                       {&limits.max_message_bytes, 32},
                                       {&limits.max_scaling_bytes, 32},
                                       {&limits.max_kept_bytes, 64},
                                       {&limits.max_unread_bytes, 64}}) {
    *limit = std::min(*limit, *memory / divisor);
  }
  return limits;
}

// For all requests that gRPC holds: those in the intake and the queue, and headroom for the rest.
inline uint64_t ReceiveQuota(const Limits& limits, std::optional<uint64_t> memory) {
  constexpr uint64_t kHeadroom = uint64_t{4} << 30;
  const uint64_t intake = 2 * std::max(limits.max_queued_bytes, 2 * limits.max_message_bytes);
  return memory ? std::clamp(*memory / 6, intake, intake + kHeadroom) : intake + kHeadroom;
}

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_SHARES_H_
