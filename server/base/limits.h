#ifndef FP8D_SERVER_BASE_LIMITS_H_
#define FP8D_SERVER_BASE_LIMITS_H_

#include <cstdint>
#include <string_view>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace fp8d {

// Each limit is set by the flag of the same name; server/flags.cc says what each one bounds.
struct Limits {
  uint64_t max_message_bytes = uint64_t{256} << 20;
  uint64_t max_call_tensors = 16384;
  uint64_t max_call_operations = 4096;
  uint64_t max_rank = 16;
  uint64_t max_name_bytes = 512;
  uint64_t max_history_len = 4096;
  uint64_t max_slots = 262144;
  uint64_t max_scaling_bytes = uint64_t{512} << 20;
  uint64_t max_sessions = 4096;
  uint64_t max_session_bytes = uint64_t{64} << 30;
  uint64_t max_session_objects = 65536;
  uint64_t max_queued_bytes = uint64_t{2} << 30;
  // 0 takes 90% of a GPU's memory, or half of the machine's for the CPU.
  uint64_t max_device_bytes = 0;
  uint64_t max_pinned_bytes = uint64_t{8} << 30;
  uint64_t max_unread_bytes = uint64_t{256} << 20;
  uint64_t max_kept_bytes = uint64_t{2} << 30;
  uint64_t max_shared_bytes = uint64_t{16} << 30;
  uint64_t max_shared_buffers = 2048;
  absl::Duration max_receive_time = absl::Seconds(20);
  absl::Duration default_lease = absl::Minutes(10);
  absl::Duration max_lease = absl::Hours(24);
  absl::Duration keep_expired = absl::Hours(7 * 24);
};

// Of a Run's Reports. These have no flag, so that a trainer can rely on them. The second keeps the
// sums of the histograms finite.
inline constexpr uint64_t kMaxKernelSamples = 4096;
inline constexpr double kMaxKernelSeconds = 1e9;

// RESOURCE_EXHAUSTED, naming `what` and `flag`, if `value` is over `limit`.
inline absl::Status CheckLimit(std::string_view what, uint64_t value, uint64_t limit,
                               std::string_view flag) {
  if (value <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat(what, ": ", value, " is over the limit of ", limit, " (--", flag, ")"));
}

}  // namespace fp8d

#endif  // FP8D_SERVER_BASE_LIMITS_H_
