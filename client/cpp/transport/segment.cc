#include "client/cpp/transport/segment.h"

#include <iterator>
#include <utility>

#include "absl/time/clock.h"
#include "client/cpp/tensors/host_memory.h"

namespace fp8d::client::internal {

Range::Range(std::shared_ptr<Segment> segment, size_t offset, size_t size)
    : segment_(std::move(segment)), offset_(offset), size_(size) {}

Range::~Range() { segment_->Give(offset_, size_); }

std::byte* Range::data() const {
  return segment_->data() == nullptr ? nullptr : segment_->data() + offset_;
}

Segment::Segment(std::string buffer_id, size_t size, std::shared_ptr<std::byte> mapping,
                 std::optional<int> ordinal, bool streams)
    : buffer_id_(std::move(buffer_id)),
      size_(size),
      mapping_(std::move(mapping)),
      ordinal_(ordinal),
      streams_from_nanos_(streams ? 0 : INT64_MAX),
      free_{{0, size}} {}

std::shared_ptr<Range> Segment::Take(size_t size) {
  size = RoundUp(size, kRangeAlignment);
  if (size > size_ - used_) return nullptr;
  absl::MutexLock lock(mutex_);
  if (retired_) return nullptr;
  for (auto it = free_.begin(); it != free_.end(); ++it) {
    const auto [offset, room] = *it;
    if (room < size) continue;
    if (auto rest = free_.extract(it++); room > size) {
      rest.key() += size;
      rest.mapped() -= size;
      free_.insert(it, std::move(rest));
    }
    used_ += size;
    return std::make_shared<Range>(shared_from_this(), offset, size);
  }
  return nullptr;
}

void Segment::Give(size_t offset, size_t size) {
  absl::MutexLock lock(mutex_);
  used_ -= size;
  if (used_ == 0) emptied_ = absl::Now();
  auto next = free_.lower_bound(offset);
  if (next != free_.end() && next->first == offset + size) {
    size += next->second;
    next = free_.erase(next);
  }
  if (next != free_.begin()) {
    auto& [start, room] = *std::prev(next);
    if (start + room == offset) {
      room += size;
      return;
    }
  }
  free_.emplace_hint(next, offset, size);
}

bool Segment::IsUnusedSince(absl::Time time) const {
  absl::MutexLock lock(mutex_);
  return used_ == 0 && (retired_ || emptied_ <= time);
}

}  // namespace fp8d::client::internal
