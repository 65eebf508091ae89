#ifndef FP8D_SERVER_SCHEDULING_DEVICE_H_
#define FP8D_SERVER_SCHEDULING_DEVICE_H_

#include <array>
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

// Each class of calls has lanes of its own, so that none waits for another's work. kWaiting is for
// small calls that wait for the system: those that make or free a buffer, or sync the store.
enum class CallClass : uint8_t { kLarge, kSmall, kWaiting, kChunk };
inline constexpr std::array kCallClasses = {CallClass::kLarge, CallClass::kSmall,
                                            CallClass::kWaiting, CallClass::kChunk};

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
  size_t lane_count(CallClass call_class) const;
  // Not for chunks, which need no stream.
  Lane lane(CallClass call_class, size_t index) const {
    return {resources(), *streams_[static_cast<size_t>(call_class)][index]};
  }

  void Trim(absl::Duration idle) const;
  DeviceStatus status() const;
  std::string name() const { return backend_->name(); }

 private:
  std::shared_ptr<Backend> backend_;
  std::shared_ptr<MemoryPool> memory_;
  std::shared_ptr<MemoryPool> staging_;
  std::unique_ptr<SharedPool> shared_;
  std::array<std::vector<std::unique_ptr<Stream>>, kCallClasses.size()> streams_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SCHEDULING_DEVICE_H_
