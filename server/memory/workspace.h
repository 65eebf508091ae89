#ifndef FP8D_SERVER_MEMORY_WORKSPACE_H_
#define FP8D_SERVER_MEMORY_WORKSPACE_H_

#include <cstddef>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "kernels/backend.h"
#include "server/memory/memory_pool.h"
#include "server/memory/region.h"

namespace fp8d {

void Flatten(const absl::Cord& bytes, std::byte* to);

// The copies that stand in for an operation's use of host buffers on a GPU.
struct Staging {
  struct Copy {
    Place to;
    Place from;
    size_t bytes;
  };
  std::vector<Copy> before;
  std::vector<Copy> after;
};

// One call's memory. However many tensors the call has, its inputs go to the device in one copy,
// one fill zeroes what must be zero, and its results come back in one copy.
//
// Use it in order: reserve places, Allocate(), Gather(), Upload(), run kernels, Download(), finish
// the stream, and read the results.
class Workspace {
 public:
  // `staging` is null where device memory is host memory.
  Workspace(MemoryPool& device, MemoryPool* staging) : device_(device), staging_(staging) {}
  Workspace(const Workspace&) = delete;
  Workspace& operator=(const Workspace&) = delete;

  // A copy of `bytes` on the device.
  Place Input(absl::Cord bytes);
  // Memory that lasts until EndPhase(); later phases and operations use it again.
  Place Scratch(size_t bytes);
  // The same until EndOperation(). Only before the operation's first EndPhase().
  Place OperationScratch(size_t bytes);
  // Zeroed memory that lasts for the call.
  Place Zeroed(size_t bytes, size_t alignment = kPlaceAlignment) {
    return Reserve(zeroed_, bytes, alignment);
  }
  // Zeroed memory for counts, which comes back to the host.
  Place Accumulator(size_t bytes) { return Reserve(accumulators_, bytes, alignof(uint64_t)); }
  // Memory that comes back to the host.
  Place Output(size_t bytes);
  // Gives `region` its memory in Allocate().
  void Adopt(std::shared_ptr<KeptRegion> region) { kept_.push_back(std::move(region)); }
  void EndPhase() { scratch_used_ = scratch_held_; }
  void EndOperation() { scratch_used_ = scratch_held_ = 0; }

  // Without padding.
  size_t input_bytes() const { return input_bytes_; }
  size_t output_bytes() const { return output_bytes_; }

  absl::Status Allocate();
  void Gather();
  void Upload(Stream& stream) const;
  void Download(Stream& stream) const;

  template <typename T>
  const T& Read(Place accumulator) const {
    return *reinterpret_cast<const T*>(host_results_ + accumulator.offset);
  }
  // The bytes of an Output(). They keep their memory out of the pool until they are dropped.
  absl::Cord Take(Place output, size_t bytes) const;

 private:
  static Place Reserve(Region& region, size_t bytes, size_t alignment);

  MemoryPool& device_;
  MemoryPool* const staging_;
  // The device holds two allocations: [inputs, scratch] and [zeroed, accumulators, outputs].
  PooledRegion inputs_;
  PooledRegion scratch_;
  PooledRegion zeroed_;
  PooledRegion accumulators_;
  PooledRegion outputs_;
  size_t scratch_used_ = 0;
  // The part of that which outlasts a phase.
  size_t scratch_held_ = 0;
  size_t input_bytes_ = 0;
  size_t output_bytes_ = 0;
  std::vector<std::pair<size_t, absl::Cord>> pending_inputs_;
  std::vector<std::shared_ptr<KeptRegion>> kept_;
  Allocation work_memory_;
  Allocation result_memory_;
  Allocation host_input_memory_;
  Allocation host_result_memory_;
  std::byte* host_results_ = nullptr;  // The accumulators, and the outputs after them.
};

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_WORKSPACE_H_
