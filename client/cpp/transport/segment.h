#ifndef FP8D_CLIENT_CPP_TRANSPORT_SEGMENT_H_
#define FP8D_CLIENT_CPP_TRANSPORT_SEGMENT_H_

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/clock.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

// The server's kernels are fastest at such offsets. A range's padding is its own.
inline constexpr size_t kRangeAlignment = 256;

class Segment;

// A part of a segment, which goes back to it with this object. Tensors hold one, so it depends on
// no session or connection.
class Range {
 public:
  Range(std::shared_ptr<Segment> segment, size_t offset, size_t size);
  Range(const Range&) = delete;
  Range& operator=(const Range&) = delete;
  ~Range();

  Segment& segment() const { return *segment_; }
  size_t offset() const { return offset_; }
  size_t size() const { return size_; }
  // Null unless the segment is mapped.
  std::byte* data() const;

 private:
  const std::shared_ptr<Segment> segment_;
  const size_t offset_;
  const size_t size_;
};

// One server buffer, with its mapping if it is shared, to be handed out in ranges. Thread-safe.
class Segment : public std::enable_shared_from_this<Segment> {
 public:
  // `ordinal` is that of the GPU where `mapping` lies.
  Segment(std::string buffer_id, size_t size, std::shared_ptr<std::byte> mapping,
          std::optional<int> ordinal, bool streams = false);

  const std::string& buffer_id() const { return buffer_id_; }
  size_t size() const { return size_; }
  std::byte* data() const { return mapping_.get(); }
  std::optional<int> ordinal() const { return ordinal_; }
  // Whether to have the server read an input here while it is being written.
  bool streams() const { return absl::GetCurrentTimeNanos() >= streams_from_nanos_; }
  // After a copy that was too slow, since the next would waste the server's time too.
  void PauseStreaming() { streams_from_nanos_ = absl::ToUnixNanos(absl::Now() + absl::Seconds(1)); }

  // The first range that fits, or null. `size` is not 0.
  std::shared_ptr<Range> Take(size_t size);

  // Hands out no more, because the server may still write to it for a call that was given up.
  void Retire() { retired_ = true; }
  bool retired() const { return retired_; }

  // Whether no range is out, and either none has been since `time` or the segment is retired.
  bool IsUnusedSince(absl::Time time) const;

 private:
  friend class Range;
  void Give(size_t offset, size_t size);

  const std::string buffer_id_;
  const size_t size_;
  const std::shared_ptr<std::byte> mapping_;
  const std::optional<int> ordinal_;
  std::atomic<int64_t> streams_from_nanos_;
  std::atomic<bool> retired_ = false;
  // Lets Take() pass over a full segment without the lock.
  std::atomic<size_t> used_ = 0;
  mutable absl::Mutex mutex_;
  // Sizes by offset. No two touch.
  std::map<size_t, size_t> free_ ABSL_GUARDED_BY(mutex_);
  absl::Time emptied_ ABSL_GUARDED_BY(mutex_) = absl::InfinitePast();
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_SEGMENT_H_
