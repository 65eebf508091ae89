#include "server/rpc/intake.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "server/errors.h"

namespace fp8d::rpc {
namespace {

// Each holds up to a flow-control window, which is a few MiB.
constexpr size_t kMaxWaiting = 256;

}  // namespace

Intake::Intake(const Limits& limits)
    : max_message_bytes_(limits.max_message_bytes), door_bytes_(limits.max_queued_bytes / 2) {}

uint64_t Intake::BytesOf(Declared declared) const {
  return std::min(declared.value_or(max_message_bytes_), max_message_bytes_);
}

bool Intake::Take(Door& door, uint64_t bytes) const {
  if (door.bytes > 0 && door.bytes + bytes > door_bytes_) return false;
  door.bytes += bytes;
  return true;
}

absl::Status Intake::Enter(Declared declared, std::function<void()> read) {
  {
    const absl::MutexLock lock(mutex_);
    Door& door = doors_[declared.has_value()];
    if (door.waiting.size() == kMaxWaiting) {
      return Busy(absl::ResourceExhaustedError(
          absl::StrCat("the server is busy, so try again later; ", kMaxWaiting,
                       " requests wait to be received (--max_queued_bytes)")));
    }
    if (!door.waiting.empty() || !Take(door, BytesOf(declared))) {
      door.waiting.push_back({BytesOf(declared), std::move(read)});
      return absl::OkStatus();
    }
  }
  read();
  return absl::OkStatus();
}

void Intake::Leave(Declared declared) {
  std::vector<std::function<void()>> reads;
  {
    const absl::MutexLock lock(mutex_);
    Door& door = doors_[declared.has_value()];
    door.bytes -= BytesOf(declared);
    for (; !door.waiting.empty() && Take(door, door.waiting.front().bytes);
         door.waiting.pop_front()) {
      reads.push_back(std::move(door.waiting.front().read));
    }
  }
  for (const auto& read : reads) read();
}

}  // namespace fp8d::rpc
