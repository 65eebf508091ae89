#include "server/memory/buffer.h"

#include <algorithm>

#include "server/base/errors.h"

namespace fp8d {

absl::Status Coverage::CheckRoom(uint64_t begin, uint64_t end) const {
  const absl::MutexLock lock(mutex_);
  const auto next = stretches_.lower_bound(begin);
  if (stretches_.size() < kMaxStretches || (next != stretches_.end() && next->second <= end)) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrCat("the buffer has been written in ", kMaxStretches,
                                                   " separate places; fill the gaps first"));
}

void Coverage::Add(uint64_t begin, uint64_t end) {
  if (begin == end) return;
  const absl::MutexLock lock(mutex_);
  for (auto next = stretches_.lower_bound(begin); next != stretches_.end() && next->second <= end;
       next = stretches_.erase(next)) {
    begin = std::min(begin, next->second);
    end = std::max(end, next->first);
  }
  stretches_[end] = begin;
}

absl::Status Coverage::Check(uint64_t begin, uint64_t end) const {
  const absl::MutexLock lock(mutex_);
  auto next = stretches_.upper_bound(begin);
  if (next != stretches_.end() && next->second <= begin) begin = (next++)->first;
  if (begin >= end) return absl::OkStatus();
  if (next != stretches_.end()) end = std::min(end, next->second);
  return absl::FailedPreconditionError(absl::StrCat(
      "a chunk is missing: the ", end - begin, " bytes at offset ", begin, " were never written"));
}

absl::Status NoSuchBuffer(std::string_view id) {
  return absl::NotFoundError(absl::StrCat("buffer ", Quote(id), " is not in this session"));
}

absl::Status CheckBounds(const BufferRange& range, uint64_t bytes, uint64_t size) {
  if (range.offset <= size && bytes <= size - range.offset) return absl::OkStatus();
  return Invalid(bytes, " bytes at offset ", range.offset, " do not fit in ",
                 range.id.empty() ? "the temporary " : "buffer ", Quote(range.id + range.temporary),
                 " of ", size, " bytes");
}

}  // namespace fp8d
