#include "server/engine/work_queue.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "server/limits.h"

namespace fp8d {
namespace {

// What gRPC and the engine hold for a call besides its request. It bounds the number of tiny calls.
constexpr uint64_t kTaskOverheadBytes = 16 << 10;

}  // namespace

WorkQueue::WorkQueue(size_t threads, uint64_t max_bytes) : max_bytes_(max_bytes) {
  for (size_t i = 0; i < threads; ++i) threads_.emplace_back([this, i] { Work(i); });
}

WorkQueue::~WorkQueue() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

absl::Status WorkQueue::Push(Task& task) {
  task.bytes += kTaskOverheadBytes;
  const absl::MutexLock lock(mutex_);
  if (bytes_ > 0) {
    ABSL_RETURN_IF_ERROR(CheckLimit("the server is busy, so try again later; queued bytes",
                                    bytes_ + task.bytes, max_bytes_, "max_queued_bytes"));
  }
  bytes_ += task.bytes;
  waiting_.push_back(std::move(task));
  return absl::OkStatus();
}

uint64_t WorkQueue::queued_bytes() const {
  const absl::MutexLock lock(mutex_);
  return bytes_;
}

std::deque<WorkQueue::Task>::iterator WorkQueue::FirstRunnable() {
  return std::ranges::find_if(waiting_,
                              [&](const Task& task) { return !running_keys_.contains(task.key); });
}

void WorkQueue::Work(size_t thread) {
  const auto ready = [this] {
    return FirstRunnable() != waiting_.end() || (stopping_ && waiting_.empty());
  };
  while (true) {
    Task task;
    {
      const absl::MutexLock lock(mutex_, absl::Condition(&ready));
      if (waiting_.empty()) return;
      const auto first = FirstRunnable();
      task = std::move(*first);
      waiting_.erase(first);
      if (task.key != nullptr) running_keys_.insert(task.key);
    }
    std::exchange(task.run, nullptr)(thread);
    const absl::MutexLock lock(mutex_);
    running_keys_.erase(task.key);
    bytes_ -= task.bytes;
  }
}

}  // namespace fp8d
