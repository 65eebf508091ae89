// Counts the host memory of scaling state against --max_scaling_bytes.

#ifndef FP8D_SERVER_SESSIONS_SCALING_BUDGET_H_
#define FP8D_SERVER_SESSIONS_SCALING_BUDGET_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "core/snapshot.h"
#include "server/base/limits.h"
#include "server/messages/layer_record.h"

namespace fp8d {

// A slot counts with a full history from the start, so that no Step is refused for growth.
inline uint64_t SlotBytes(std::string_view name, const ScalingOptions& options) {
  return 128 + name.size() + sizeof(float) * options.history_len;
}

inline uint64_t RecordBytes(std::string_view name) { return 256 + 2 * name.size(); }

inline uint64_t ScalingBytes(const Snapshot& state, const LayerRecords& records) {
  uint64_t bytes = 0;
  for (const SlotSnapshot& slot : state.slots) bytes += SlotBytes(slot.name, state.options);
  for (const auto& [name, record] : records) bytes += RecordBytes(name);
  return bytes;
}

inline absl::Status CheckSessionScalingBytes(uint64_t bytes, const Limits& limits) {
  const uint64_t limit = limits.max_scaling_bytes / 4;
  if (bytes <= limit) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat(
      "the session's scaling state would take at least ", bytes, " bytes, over its limit of ",
      limit, " (a quarter of --max_scaling_bytes); use fewer slots or a lower history_len"));
}

// One session's share of the server's total, which it gives back when it ends. It has one writer at
// a time.
class ScalingCharge {
 public:
  using Total = std::shared_ptr<std::atomic<uint64_t>>;

  explicit ScalingCharge(Total total) : total_(std::move(total)) {}
  ScalingCharge(ScalingCharge&& other) noexcept
      : total_(other.total_), bytes_(other.bytes_.exchange(0)) {}
  ~ScalingCharge() { *total_ -= bytes_; }

  uint64_t bytes() const { return bytes_; }

  // `replaced` counts the bytes that another session is about to give back.
  absl::Status Grow(uint64_t bytes, const Limits& limits, uint64_t replaced = 0) {
    if (bytes == 0) return absl::OkStatus();
    ABSL_RETURN_IF_ERROR(CheckSessionScalingBytes(bytes_ + bytes, limits));
    const absl::Status room =
        CheckLimit("bytes of scaling state in all sessions", GrowUnchecked(bytes) - replaced,
                   limits.max_scaling_bytes, "max_scaling_bytes");
    if (!room.ok()) Shrink(bytes);
    return room;
  }

  // For stored state, which a lower limit must not lock away. Returns the server's total.
  uint64_t GrowUnchecked(uint64_t bytes) {
    bytes_ += bytes;
    return *total_ += bytes;
  }

  void Shrink(uint64_t bytes) {
    bytes_ -= bytes;
    *total_ -= bytes;
  }

 private:
  const Total total_;
  std::atomic<uint64_t> bytes_ = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_SCALING_BUDGET_H_
