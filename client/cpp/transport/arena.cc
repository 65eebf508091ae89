#include "client/cpp/transport/arena.h"

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "client/cpp/tensors/cuda_driver.h"
#include "client/cpp/tensors/host_memory.h"
#include "client/cpp/threads/threads.h"
#include "client/cpp/transport/handover.h"

namespace fp8d::client::internal {
namespace {

std::string RandomPattern() {
  std::minstd_rand random(std::random_device{}());
  std::string pattern(kRangeAlignment, 0);
  for (char& byte : pattern) byte = static_cast<char>(random());
  return pattern;
}

}  // namespace

Arena::Arena(RetryingChannel& channel, std::string session_id, v1::BufferKind kind)
    : channel_(channel), session_id_(std::move(session_id)), kind_(kind) {}

std::shared_ptr<Range> Arena::Take(size_t size) {
  absl::MutexLock lock(mutex_);
  for (const std::shared_ptr<Segment>& segment : segments_) {
    if (std::shared_ptr<Range> range = segment->Take(size)) return range;
  }
  return nullptr;
}

size_t Arena::NextSegmentSize() const {
  // The arena doubles up to this step. Shared host memory takes 1 ms a MiB to make.
  const size_t largest = size_t{kind_ == v1::BUFFER_KIND_SHARED_CUDA ? 256U : 64U} << 20;
  size_t held = 0;
  absl::MutexLock lock(mutex_);
  for (const std::shared_ptr<Segment>& segment : segments_) {
    if (!segment->retired()) held += segment->size();
  }
  return std::clamp(held, kHugePageBytes, largest);
}

absl::StatusOr<std::shared_ptr<Range>> Arena::Grow(size_t size, size_t segment_size,
                                                   std::optional<int> ordinal) {
  ABSL_ASSIGN_OR_RETURN(
      const v1::CreateBufferResponse buffer,
      channel_.CreateBuffer(session_id_, RoundUp(segment_size, kRangeAlignment), kind_));
  const bool tests = kind_ != v1::BUFFER_KIND_PRIVATE && !tested_;
  const uint64_t resends = channel_.resends();
  const absl::StatusOr<std::shared_ptr<Segment>> segment = Open(buffer, ordinal);
  // The first copy of the self-test's write may still land there.
  const bool spoilt = tests && segment.ok() && channel_.resends() != resends;
  std::shared_ptr<Range> range = segment.ok() && !spoilt ? (*segment)->Take(size) : nullptr;
  if (range == nullptr) {
    const absl::Status deleted = channel_.DeleteBuffer(session_id_, buffer.buffer_id());
    if (spoilt) return Grow(size, segment_size, ordinal);
    // A handover that failed with its server says nothing about the transport.
    if (absl::IsUnavailable(deleted) && !IsOutage(segment.status())) {
      ABSL_RETURN_IF_ERROR(channel_.Call(&Stub::GetServerInfo, {}).status());
    }
    ABSL_RETURN_IF_ERROR(segment.status());
    return absl::DataLossError("the server made a smaller buffer than was asked for");
  }
  absl::MutexLock lock(mutex_);
  segments_.insert(std::ranges::upper_bound(segments_, buffer.size(), {}, &Segment::size),
                   *segment);
  return range;
}

absl::StatusOr<std::shared_ptr<Segment>> Arena::Open(const v1::CreateBufferResponse& buffer,
                                                     std::optional<int> ordinal) {
  if (kind_ == v1::BUFFER_KIND_PRIVATE) {
    return std::make_shared<Segment>(buffer.buffer_id(), buffer.size(), nullptr, std::nullopt);
  }
  const absl::Duration timeout =
      std::min(channel_.options().connect_timeout, Bounds::Current().deadline - absl::Now());
  v1::HandoverRequest request;
  request.set_authorization(channel_.credentials().authorization());
  request.set_session_id(session_id_);
  request.set_buffer_id(buffer.buffer_id());
  ABSL_ASSIGN_OR_RETURN(
      std::shared_ptr<std::byte> mapping,
      MapSharedBuffer(channel_.handover_path(), request, buffer.size(), ordinal, timeout));
  auto segment = std::make_shared<Segment>(buffer.buffer_id(), buffer.size(), std::move(mapping),
                                           ordinal, buffer.streams());
  if (!tested_) {
    ABSL_RETURN_IF_ERROR(SelfTest(*segment));
    tested_ = true;
  }
  return segment;
}

absl::Status Arena::SelfTest(const Segment& segment) {
  const auto copy = [&](void* to, const void* from) {
    if (segment.ordinal()) {
      return cuda::Copy({*segment.ordinal()}, static_cast<std::byte*>(to),
                        static_cast<const std::byte*>(from), kRangeAlignment);
    }
    std::memcpy(to, from, kRangeAlignment);
    return absl::OkStatus();
  };
  const std::string ours = RandomPattern();
  ABSL_RETURN_IF_ERROR(copy(segment.data(), ours.data()));
  v1::ReadBufferRequest read;
  read.set_session_id(session_id_);
  read.mutable_source()->set_buffer_id(segment.buffer_id());
  read.set_size(ours.size());
  ABSL_ASSIGN_OR_RETURN(const auto seen_there, channel_.Call(&Stub::ReadBuffer, read));

  const std::string theirs = RandomPattern();
  v1::WriteBufferRequest write;
  write.set_session_id(session_id_);
  *write.mutable_to() = read.source();
  write.set_data(theirs);
  ABSL_RETURN_IF_ERROR(channel_.Call(&Stub::WriteBuffer, write).status());
  std::string seen_here(theirs.size(), 0);
  ABSL_RETURN_IF_ERROR(copy(seen_here.data(), segment.data()));
  if (seen_there.data() == ours && seen_here == theirs) return absl::OkStatus();
  return absl::FailedPreconditionError(
      "the self-test failed: this process and the server do not see each other's writes");
}

std::optional<Arena::Place> Arena::Locate(std::span<const std::byte> bytes) const {
  absl::MutexLock lock(mutex_);
  for (const std::shared_ptr<Segment>& segment : segments_) {
    // An address below the segment wraps around to a large offset.
    const size_t offset =
        reinterpret_cast<uintptr_t>(bytes.data()) - reinterpret_cast<uintptr_t>(segment->data());
    if (offset < segment->size() && bytes.size() <= segment->size() - offset) {
      return Place{segment, offset};
    }
  }
  return std::nullopt;
}

bool Arena::Trim(absl::Time time) {
  Segments unused;
  {
    absl::MutexLock lock(mutex_);
    std::erase_if(segments_, [&](const std::shared_ptr<Segment>& segment) {
      if (!segment->IsUnusedSince(time)) return false;
      unused.push_back(segment);
      return true;
    });
  }
  Delete(unused);
  return !unused.empty();
}

void Arena::Clear(bool on_server) {
  Segments all;
  {
    absl::MutexLock lock(mutex_);
    all.swap(segments_);
  }
  if (on_server) Delete(all);
}

bool Arena::empty() const {
  absl::MutexLock lock(mutex_);
  return segments_.empty();
}

void Arena::Delete(const Segments& segments) {
  // After one failure the rest would fail too. The session's end frees them.
  for (const std::shared_ptr<Segment>& segment : segments) {
    if (!channel_.DeleteBuffer(session_id_, segment->buffer_id()).ok()) return;
  }
}

}  // namespace fp8d::client::internal
