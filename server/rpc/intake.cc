#include "server/rpc/intake.h"

#include <algorithm>

#include "absl/log/log.h"
#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d::rpc {
namespace {

// Each holds up to a flow-control window, which is a few MiB.
constexpr size_t kMaxWaiting = 256;
constexpr absl::Duration kWatchPeriod = absl::Milliseconds(250);

}  // namespace

Intake::Intake(const Limits& limits)
    : limits_(limits), watcher_([this] {
        while (!stopping_.WaitForNotificationWithTimeout(kWatchPeriod)) AbortSlowReads();
      }) {}

uint64_t Intake::BytesOf(const Request& request) const {
  return std::clamp<uint64_t>(request.declared.value_or(limits_.max_message_bytes), 1,
                              std::max<uint64_t>(limits_.max_message_bytes, 1));
}

void Intake::LetIn(Door& door, absl::ReleasableMutexLock& lock) const {
  const uint64_t room = limits_.max_queued_bytes / 2;
  // Copies, since a request may be gone before its `read` has returned.
  std::vector<std::function<void()>> reads;
  for (auto next = door.waiting.begin(); next != door.waiting.end();) {
    const Request& request = **next;
    const uint64_t bytes = BytesOf(request);
    if (const auto own = door.peer_bytes.find(request.peer);
        own != door.peer_bytes.end() && own->second + bytes > room / 2) {
      ++next;
      continue;
    }
    if (door.bytes > 0 && door.bytes + bytes > room) break;
    door.bytes += bytes;
    door.peer_bytes[request.peer] += bytes;
    door.reading[&request] = MonotonicNow();
    reads.push_back(request.read);
    next = door.waiting.erase(next);
  }
  lock.Release();
  for (const auto& read : reads) read();
}

absl::Status Intake::Enter(const Request& request) {
  absl::ReleasableMutexLock lock(mutex_);
  Door& door = DoorOf(request);
  if (door.waiting.size() == kMaxWaiting) {
    return Busy(absl::ResourceExhaustedError(
        absl::StrCat("the server is busy, so try again later; ", kMaxWaiting,
                     " requests wait to be received (--max_queued_bytes)")));
  }
  door.waiting.push_back(&request);
  LetIn(door, lock);
  return absl::OkStatus();
}

bool Intake::Withdraw(const Request& request) {
  absl::ReleasableMutexLock lock(mutex_);
  Door& door = DoorOf(request);
  if (door.waiting.remove(&request) == 0) return false;
  LetIn(door, lock);
  return true;
}

void Intake::Leave(const Request& request) {
  absl::ReleasableMutexLock lock(mutex_);
  Door& door = DoorOf(request);
  door.bytes -= BytesOf(request);
  const auto own = door.peer_bytes.find(request.peer);
  own->second -= BytesOf(request);
  if (own->second == 0) door.peer_bytes.erase(own);
  door.reading.erase(&request);
  LetIn(door, lock);
}

void Intake::AbortSlowReads() {
  const absl::MutexLock lock(mutex_);
  for (const Door& door : doors_) {
    if (door.waiting.empty()) continue;
    for (const auto& [request, since] : door.reading) {
      if (MonotonicNow() - since < limits_.max_receive_time) continue;
      LOG_EVERY_N_SEC(WARNING, 1) << "cancelling a slow request from " << Quote(request->peer)
                                  << " (--max_receive_time)";
      request->abort();
    }
  }
}

}  // namespace fp8d::rpc
