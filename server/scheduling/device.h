#ifndef FP8D_SERVER_SCHEDULING_DEVICE_H_
#define FP8D_SERVER_SCHEDULING_DEVICE_H_

#include <memory>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/backend.h"
#include "server/base/limits.h"
#include "server/memory/lane.h"
#include "server/memory/memory_pool.h"

namespace fp8d {

// Opens the back ends that a --device value names. Only "auto" ever settles for the CPU, and only
// where there is no GPU with FP8.
absl::StatusOr<std::vector<std::shared_ptr<Backend>>> OpenBackends(std::string_view spec,
                                                                   int cpu_threads);

// A back end with its memory pools, and a stream for each lane.
class Device {
 public:
  // Returns a device that is warm.
  static absl::StatusOr<std::unique_ptr<Device>> Create(const std::shared_ptr<Backend>& backend,
                                                        const Limits& limits);

  Resources resources() const {
    return {*backend_, *memory_, backend_->is_host() ? nullptr : staging_.get(), *staging_,
            *shared_};
  }
  size_t large_lane_count() const { return streams_.size() - 2; }
  Lane large_lane(size_t index) const { return {resources(), *streams_[index + 2]}; }
  Lane small_lane() const { return {resources(), *streams_[0]}; }
  Lane waiting_lane() const { return {resources(), *streams_[1]}; }

  void Trim(absl::Duration idle) const;
  DeviceStatus status() const;
  std::string name() const { return backend_->name(); }

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<MemoryPool> memory_;
  std::shared_ptr<MemoryPool> staging_;
  std::unique_ptr<SharedPool> shared_;
  std::vector<std::unique_ptr<Stream>> streams_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SCHEDULING_DEVICE_H_
