#include "server/memory/workspace.h"

#include <algorithm>
#include <cstring>

#include "absl/status/status_macros.h"

namespace fp8d {
namespace {

// A result is copied if it is this small, or if all of the call's are, so that its allocation does
// not stay out of the pool until gRPC has sent the response.
constexpr size_t kSmallResult = 4 << 10;
constexpr size_t kSmallResponse = 256 << 10;

// Lays regions end to end in one allocation.
absl::StatusOr<Allocation> Share(MemoryPool& pool, std::initializer_list<PooledRegion*> regions) {
  size_t total = 0;
  for (PooledRegion* region : regions)
    total += region->size = RoundUp(region->size, kPlaceAlignment);
  ABSL_ASSIGN_OR_RETURN(Allocation allocation, pool.Take(total));
  std::byte* next = allocation.get();
  for (PooledRegion* region : regions) region->base = std::exchange(next, next + region->size);
  return allocation;
}

}  // namespace

void Flatten(const absl::Cord& bytes, std::byte* to) {
  for (const std::string_view piece : bytes.Chunks()) {
    std::memcpy(to, piece.data(), piece.size());
    to += piece.size();
  }
}

Place Workspace::Reserve(Region& region, size_t bytes, size_t alignment) {
  const size_t offset = RoundUp(region.size, alignment);
  region.size = offset + bytes;
  return {&region, offset};
}

Place Workspace::Input(absl::Cord bytes) {
  const Place place = Reserve(inputs_, bytes.size(), kPlaceAlignment);
  input_bytes_ += bytes.size();
  pending_inputs_.emplace_back(place.offset, std::move(bytes));
  return place;
}

Place Workspace::Scratch(size_t bytes) {
  const Place place{&scratch_, scratch_used_};
  scratch_used_ += RoundUp(bytes, kPlaceAlignment);
  scratch_.size = std::max(scratch_.size, scratch_used_);
  return place;
}

Place Workspace::OperationScratch(size_t bytes) {
  const Place place = Scratch(bytes);
  scratch_held_ = scratch_used_;
  return place;
}

Place Workspace::Output(size_t bytes) {
  output_bytes_ += bytes;
  return Reserve(outputs_, bytes, kPlaceAlignment);
}

absl::Status Workspace::Allocate() {
  for (const auto& region : kept_) {
    ABSL_ASSIGN_OR_RETURN(Allocation allocation, device_.Take(region->size));
    region->Fill(std::move(allocation));
  }
  ABSL_ASSIGN_OR_RETURN(work_memory_, Share(device_, {&inputs_, &scratch_}));
  ABSL_ASSIGN_OR_RETURN(result_memory_, Share(device_, {&zeroed_, &accumulators_, &outputs_}));
  if (staging_ == nullptr) {
    host_input_memory_ = work_memory_;
    host_result_memory_ = result_memory_;
    host_results_ = accumulators_.base;
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(host_input_memory_, staging_->Take(inputs_.size));
  ABSL_ASSIGN_OR_RETURN(host_result_memory_, staging_->Take(accumulators_.size + outputs_.size));
  host_results_ = host_result_memory_.get();
  return absl::OkStatus();
}

void Workspace::Gather() {
  for (const auto& [offset, bytes] : pending_inputs_)
    Flatten(bytes, host_input_memory_.get() + offset);
  pending_inputs_.clear();
}

void Workspace::Upload(Stream& stream) const {
  if (staging_ != nullptr && inputs_.size > 0) {
    stream.Copy(inputs_.base, host_input_memory_.get(), inputs_.size);
  }
  if (const size_t bytes = zeroed_.size + accumulators_.size; bytes > 0) {
    stream.Zero(zeroed_.base, bytes);
  }
}

void Workspace::Download(Stream& stream) const {
  if (const size_t bytes = accumulators_.size + outputs_.size; staging_ != nullptr && bytes > 0) {
    stream.Copy(host_results_, accumulators_.base, bytes);
  }
}

absl::Cord Workspace::Take(Place output, size_t bytes) const {
  if (bytes == 0) return {};
  const std::string_view view(
      reinterpret_cast<const char*>(host_results_) + accumulators_.size + output.offset, bytes);
  if (bytes <= kSmallResult || output_bytes_ <= kSmallResponse) return absl::Cord(view);
  return absl::MakeCordFromExternal(view, [allocation = host_result_memory_] {});
}

}  // namespace fp8d
