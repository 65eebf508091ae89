// Chooses the expired sessions to erase early, when there are too many to keep.

#ifndef FP8D_SERVER_SESSIONS_EVICTION_H_
#define FP8D_SERVER_SESSIONS_EVICTION_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace fp8d {

struct Footprint {
  std::string_view owner;
  // Of its slots and layer records.
  uint64_t bytes = 0;
};

// Returns indices into `oldest_first`, such that the others are at most `max_count`, of `max_bytes`
// in all. Empty sessions go first, and then the oldest of the owner that holds most, so that no
// identity can push out one that holds less. The last is kept at any size, since a store may hold
// one from a higher limit.
std::vector<size_t> ChooseEvictions(std::span<const Footprint> oldest_first, uint64_t max_count,
                                    uint64_t max_bytes);

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_EVICTION_H_
