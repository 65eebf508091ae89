#ifndef FP8D_SERVER_ENGINE_DEVICE_H_
#define FP8D_SERVER_ENGINE_DEVICE_H_

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/engine/execute.h"
#include "server/engine/memory_pool.h"
#include "server/engine/work_queue.h"
#include "server/limits.h"

namespace fp8d {

// Opens the back ends that a --device value names. Only "auto" ever settles for the CPU, and only
// where there is no GPU with FP8.
absl::StatusOr<std::vector<std::shared_ptr<Backend>>> OpenBackends(std::string_view spec,
                                                                   int cpu_threads);

// A back end with its memory pools, its queue, and a stream for each of the queue's threads.
class Device {
 public:
  // Returns a device that is warm.
  static absl::StatusOr<std::unique_ptr<Device>> Create(const std::shared_ptr<Backend>& backend,
                                                        const Limits& limits);

  WorkQueue& queue() { return *queue_; }
  Lane lane(size_t thread) const {
    return {*backend_, *streams_[thread], *memory_, staging_.get()};
  }

  // Runs what is queued and ends the threads.
  void Drain() { queue_.reset(); }
  void Trim(absl::Duration idle) const;
  DeviceStatus status() const;
  std::string name() const { return backend_->name(); }

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<MemoryPool> memory_;
  std::shared_ptr<MemoryPool> staging_;
  std::vector<std::unique_ptr<Stream>> streams_;
  std::unique_ptr<WorkQueue> queue_;  // Last, so that its threads end first.
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_DEVICE_H_
