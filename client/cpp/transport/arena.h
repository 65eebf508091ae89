#ifndef FP8D_CLIENT_CPP_TRANSPORT_ARENA_H_
#define FP8D_CLIENT_CPP_TRANSPORT_ARENA_H_

#include <atomic>
#include <cstddef>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/retrying_channel.h"
#include "client/cpp/transport/segment.h"

namespace fp8d::client::internal {

// A session's buffers of one kind, kept from call to call. Thread-safe. No lock is held across a
// round trip, so one call's stall cannot outlast another's deadline.
class Arena {
 public:
  // `channel` must outlive it.
  Arena(RetryingChannel& channel, std::string session_id, v1::BufferKind kind);

  // From the smallest segment with room; null if there is none.
  std::shared_ptr<Range> Take(size_t size);

  // The size of a new segment that keeps their number low.
  size_t NextSegmentSize() const;
  // Takes `size` bytes from a new segment of `segment_size` or more. The first shared segment is
  // tested in both directions. `ordinal` is for the kind SHARED_CUDA.
  absl::StatusOr<std::shared_ptr<Range>> Grow(size_t size, size_t segment_size,
                                              std::optional<int> ordinal);

  struct Place {
    std::shared_ptr<const Segment> segment;
    size_t offset = 0;
  };
  // Absent unless all of `bytes` lie in one mapped segment.
  std::optional<Place> Locate(std::span<const std::byte> bytes) const;

  // Deletes the segments that have been unused since `time`. Returns whether there were any.
  bool Trim(absl::Time time);
  // Gives up all segments; ranges stay mapped. With `on_server`, deletes their buffers.
  void Clear(bool on_server);

  bool empty() const;
  bool tested() const { return tested_; }

 private:
  using Segments = std::vector<std::shared_ptr<Segment>>;

  absl::StatusOr<std::shared_ptr<Segment>> Open(const v1::CreateBufferResponse& buffer,
                                                std::optional<int> ordinal);
  absl::Status SelfTest(const Segment& segment);
  void Delete(const Segments& segments);

  RetryingChannel& channel_;
  const std::string session_id_;
  const v1::BufferKind kind_;
  std::atomic<bool> tested_ = false;
  mutable absl::Mutex mutex_;
  // Smallest first, so that a small result does not keep a large segment alive.
  Segments segments_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_ARENA_H_
