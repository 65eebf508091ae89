#include "client/engine/plan.h"

#include <algorithm>
#include <map>
#include <optional>
#include <ranges>
#include <set>
#include <utility>

namespace fp8d::engine {
namespace {

// An allocation costs a small layer 2% of its host time, so regions share a buffer up to this size,
// which has room for the products' workspace. Beyond it, each large region gets its own: sizes
// that recur exactly are what lets a caching allocator use freed memory again.
constexpr size_t kMaxSharedBytes = 48 << 20;
constexpr size_t kLargeRegionBytes = 1 << 20;

size_t Aligned(size_t bytes) { return RoundUp(static_cast<int64_t>(bytes), kPlaceAlignment); }

}  // namespace

Kept Plan::AddTensor(size_t bytes) {
  auto region = std::make_shared<BufferRegion>(BufferRegion{{bytes}, buffers_.size()});
  buffers_.push_back({bytes});
  return tensors_.emplace_back(std::move(region));
}

std::shared_ptr<Plan::BufferRegion> Plan::NewRegion(size_t bytes) {
  return regions_.emplace_back(std::make_shared<BufferRegion>(BufferRegion{{bytes}}));
}

Place Plan::Zeroed(size_t bytes) {
  BufferRegion*& zeroed = phases_.back().zeroed;
  if (zeroed == nullptr) zeroed = NewRegion(0).get();
  return {zeroed, std::exchange(zeroed->size, zeroed->size + Aligned(bytes))};
}

void Plan::AddBuffers(std::span<BufferRegion* const> regions, bool each_apart) {
  size_t total = 0;
  for (const BufferRegion* region : regions) total += region->size;
  std::optional<size_t> shared;
  for (BufferRegion* region : regions) {
    const bool apart = each_apart || (total > kMaxSharedBytes && region->size >= kLargeRegionBytes);
    region->buffer = apart || !shared ? buffers_.size() : *shared;
    if (!apart) shared = region->buffer;
    if (region->buffer == buffers_.size()) buffers_.push_back({.alignment = kPlaceAlignment});
    size_t& bytes = buffers_[region->buffer].bytes;
    region->offset = std::exchange(bytes, bytes + Aligned(region->size));
  }
}

void Plan::Seal(bool fixed_buffers) {
  std::vector<std::set<const Region*>> used(phases_.size());
  std::map<const Region*, size_t> alignments;
  std::map<const Region*, Span> spans;
  for (size_t i = 0; i < phases_.size(); ++i) {
    Phase& phase = phases_[i];
    program_.ForEachUse(i, [&](const Region& region, size_t alignment) {
      used[i].insert(&region);
      alignments[&region] = std::max(alignments[&region], alignment);
    });
    if (program_.NeedsWorkspace(i)) {
      phase.workspace = NewRegion(backend().ProductWorkspaceBytes()).get();
    }
    for (const Region* region : {phase.zeroed, phase.workspace}) {
      if (region != nullptr) used[i].insert(region);
    }
    for (const Region* region : used[i]) spans.try_emplace(region, i, i).first->second.second = i;
  }

  std::map<Span, std::vector<BufferRegion*>> by_span;
  for (const auto& region : regions_) {
    if (const auto span = spans.find(region.get()); span != spans.end()) {
      by_span[span->second].push_back(region.get());
    }
  }
  // Those that pass between phases come first, so that the others cannot change their numbers.
  for (const bool passes : {true, false}) {
    for (const auto& [span, regions] : by_span) {
      if ((span.first != span.second) == passes) AddBuffers(regions, passes && fixed_buffers);
    }
  }

  const auto buffer_of = [](const Region* region) {
    return static_cast<const BufferRegion*>(region)->buffer;
  };
  for (const auto& [region, alignment] : alignments) {
    size_t& own = buffers_[buffer_of(region)].alignment;
    own = std::max(own, alignment);
  }
  for (size_t i = 0; i < phases_.size(); ++i) {
    const auto buffers = used[i] | std::views::transform(buffer_of);
    const std::set<size_t> distinct(buffers.begin(), buffers.end());
    phases_[i].uses.assign(distinct.begin(), distinct.end());
  }
}

absl::Status Plan::Run(size_t phase, std::span<std::byte* const> addresses, void* stream,
                       bool timed, bool samples) const {
  const auto base_of = [&](const Region& region) {
    const auto& own = static_cast<const BufferRegion&>(region);
    return addresses[own.buffer] + own.offset;
  };
  const Phase& own = phases_[phase];
  void* workspace = own.workspace != nullptr ? base_of(*own.workspace) : nullptr;
  return device_->Launch({stream, workspace, timed}, [&](Stream& borrowed) {
    if (own.zeroed != nullptr) borrowed.Zero(base_of(*own.zeroed), own.zeroed->size);
    program_.Run(phase, borrowed, Addresses(base_of), samples);
  });
}

}  // namespace fp8d::engine
