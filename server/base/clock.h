#ifndef FP8D_SERVER_BASE_CLOCK_H_
#define FP8D_SERVER_BASE_CLOCK_H_

#include <chrono>

#include "absl/time/time.h"

namespace fp8d {

// Time that a change of the wall clock does not move.
inline absl::Duration MonotonicNow() {
  return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
}

inline double SecondsSince(absl::Duration start) {
  return absl::ToDoubleSeconds(MonotonicNow() - start);
}

}  // namespace fp8d

#endif  // FP8D_SERVER_BASE_CLOCK_H_
