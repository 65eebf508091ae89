#ifndef FP8D_CLIENT_ENGINE_PLAN_H_
#define FP8D_CLIENT_ENGINE_PLAN_H_

#include <cstddef>
#include <memory>
#include <span>
#include <utility>
#include <vector>

#include "client/engine/device.h"
#include "core/program.h"

namespace fp8d::engine {

// A Program over buffers that the caller allocates. The first buffers are the caller's own tensors.
// The rest are the plan's. Each holds regions that last over the same phases, so the caller can
// take it as late, and free it as early, as can be.
//
// Add the tensors, plan into program(), and Seal(). It is then immutable and thread-safe.
class Plan final : public Memory {
 public:
  struct Buffer {
    size_t bytes = 0;
    // What a GPU needs of its address, beyond the size of an element.
    size_t alignment = 1;
  };

  explicit Plan(std::shared_ptr<Device> device) : device_(std::move(device)) {}

  // The caller's next tensor.
  Kept AddTensor(size_t bytes);
  Program& program() { return program_; }
  // With `fixed_buffers`, those that pass between phases are the same for any number of rows.
  void Seal(bool fixed_buffers);

  const Backend& backend() const override { return device_->backend(); }
  Place Scratch(size_t bytes) override { return {NewRegion(bytes).get()}; }
  Place Zeroed(size_t bytes) override;
  Place Accumulator(size_t bytes) override { return Zeroed(bytes); }
  absl::StatusOr<Kept> Keep(size_t bytes) override { return NewRegion(bytes); }
  void EndPhase() override { phases_.emplace_back(); }

  const Device& device() const { return *device_; }
  const std::vector<Buffer>& buffers() const { return buffers_; }
  size_t phase_count() const { return phases_.size(); }
  // Indices into buffers().
  const std::vector<size_t>& uses(size_t phase) const { return phases_[phase].uses; }

  // `addresses` has an entry for each buffer, of which the phase's own count.
  absl::Status Run(size_t phase, std::span<std::byte* const> addresses, void* stream, bool timed,
                   bool samples) const;

 private:
  struct BufferRegion : Region {
    size_t buffer = 0;
    size_t offset = 0;
  };

  struct Phase {
    // Each null if the phase needs none.
    BufferRegion* zeroed = nullptr;
    BufferRegion* workspace = nullptr;
    std::vector<size_t> uses;
  };

  // The first and the last phase that use a region.
  using Span = std::pair<size_t, size_t>;

  std::shared_ptr<BufferRegion> NewRegion(size_t bytes);
  void AddBuffers(std::span<BufferRegion* const> regions, bool each_apart);

  const std::shared_ptr<Device> device_;
  std::vector<Buffer> buffers_;
  std::vector<std::shared_ptr<BufferRegion>> tensors_;
  std::vector<std::shared_ptr<BufferRegion>> regions_;
  std::vector<Phase> phases_{1};
  Program program_{*this};
};

}  // namespace fp8d::engine

#endif  // FP8D_CLIENT_ENGINE_PLAN_H_
