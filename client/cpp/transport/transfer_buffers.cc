#include "client/cpp/transport/transfer_buffers.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/time/clock.h"
#include "client/cpp/tensors/cuda_driver.h"

namespace fp8d::client::internal {
namespace {

// Longer than a training step, so that a loop keeps its buffers.
constexpr absl::Duration kIdleBufferLife = absl::Seconds(15);
constexpr absl::Duration kTrimPeriod = absl::Seconds(1);
// A full quota costs each call no round trips for this long.
constexpr absl::Duration kRefusalLife = absl::Seconds(1);

absl::StatusOr<int> FindGpu(const std::string& device, const std::vector<DeviceInfo>& devices) {
  const auto found = std::ranges::find(devices, device, &DeviceInfo::name);
  if (found == devices.end() || found->uuid.empty()) {
    return absl::FailedPreconditionError("the server runs on the CPU");
  }
  ABSL_ASSIGN_OR_RETURN(const int ordinal, cuda::FindOrdinal(found->uuid));
  if (ordinal >= 0) return ordinal;
  return absl::FailedPreconditionError(absl::StrCat(
      "the session is on another GPU: none that this process sees has the UUID of the server's ",
      device, "; check CUDA_VISIBLE_DEVICES"));
}

}  // namespace

TransferBuffers::TransferBuffers(std::shared_ptr<RetryingChannel> channel,
                                 const SessionInfo& session, bool owns_session)
    : channel_(std::move(channel)),
      session_id_(session.id),
      device_(session.device),
      owns_session_(owns_session),
      cuda_{Transport::kCudaIpc, {*channel_, session_id_, v1::BUFFER_KIND_SHARED_CUDA}},
      host_{Transport::kSharedMemory, {*channel_, session_id_, v1::BUFFER_KIND_SHARED_HOST}},
      private_(*channel_, session_id_, v1::BUFFER_KIND_PRIVATE) {
  if (!owns_session) return;
  renewal_ = channel_->ticker().Add(RenewalPeriod(session.lease), [this] {
    return !absl::IsNotFound(channel_->RenewSession(session_id_).status());
  });
}

TransferBuffers::~TransferBuffers() {
  channel_->ticker().Remove(trimming_);
  channel_->ticker().Remove(renewal_);
  for (Arena* arena : {&cuda_.arena, &host_.arena, &private_}) arena->Clear(!owns_session_);
  if (owns_session_) channel_->DeleteSession(session_id_).IgnoreError();
}

bool TransferBuffers::Find(std::span<const std::byte> bytes, const std::optional<Gpu>& gpu,
                           size_t alignment, absl::FunctionRef<v1::BufferRange*()> place) const {
  const std::optional<Arena::Place> found = (gpu ? cuda_ : host_).arena.Locate(bytes);
  if (!found || found->offset % alignment != 0) return false;
  v1::BufferRange& to = *place();
  to.set_buffer_id(found->segment->buffer_id());
  to.set_offset(found->offset);
  return true;
}

bool TransferBuffers::Holds(const TensorView& view) const {
  return (view.gpu ? cuda_ : host_).arena.Locate(view.bytes).has_value();
}

absl::StatusOr<std::shared_ptr<Range>> TransferBuffers::TakeShared(size_t size,
                                                                   const std::optional<Gpu>& gpu) {
  for (Path* path : {&cuda_, &host_}) {
    if (!Wants(*path, gpu)) continue;
    absl::StatusOr<std::shared_ptr<Range>> range = Take(*path, size, gpu);
    if (range.ok()) return range;
    ABSL_RETURN_IF_ERROR(FallBack(*path, range.status()));
  }
  return nullptr;
}

absl::StatusOr<std::shared_ptr<Range>> TransferBuffers::TakePrivate(size_t size, size_t expected) {
  if (std::shared_ptr<Range> range = private_.Take(size)) return range;
  return Grow(private_, size, expected, std::nullopt);
}

absl::StatusOr<TransportChoice> TransferBuffers::Choose(const std::optional<Gpu>& gpu) {
  std::string causes;
  for (Path* path : {&cuda_, &host_}) {
    if (!Wants(*path, gpu)) continue;
    absl::Status cause = path == &cuda_ ? SessionGpu(gpu).status() : absl::OkStatus();
    if (cause.ok() && !path->arena.tested()) cause = Take(*path, 1, gpu).status();
    if (cause.ok()) {
      absl::MutexLock lock(mutex_);
      cause = path->refusal;
    }
    if (cause.ok()) {
      absl::StrAppend(&causes, "the server shares this ", path == &cuda_ ? "GPU" : "machine",
                      ", and the self-test passed");
      return TransportChoice{path->transport, causes};
    }
    ABSL_RETURN_IF_ERROR(FallBack(*path, cause));
    absl::StrAppend(&causes, "no ", Name(path->transport), ": ", cause.message(),
                    path == &cuda_ ? "; " : "");
  }
  return TransportChoice{Transport::kNetwork, causes};
}

bool TransferBuffers::Trim(absl::Duration idle) {
  const absl::Time time =
      idle == absl::ZeroDuration() ? absl::InfiniteFuture() : absl::Now() - idle;
  bool any = false;
  for (Arena* arena : {&cuda_.arena, &host_.arena, &private_}) any |= arena->Trim(time);
  return any;
}

void TransferBuffers::Abandon() {
  for (Arena* arena : {&cuda_.arena, &host_.arena, &private_}) arena->Clear(/*on_server=*/false);
}

bool TransferBuffers::empty() const {
  return cuda_.arena.empty() && host_.arena.empty() && private_.empty();
}

bool TransferBuffers::Wants(const Path& path, const std::optional<Gpu>& gpu) const {
  const Transport wanted = channel_->options().transport;
  if (wanted != Transport::kAuto) return wanted == path.transport;
  return channel_->may_share() && (&path == &host_ || gpu);
}

absl::StatusOr<int> TransferBuffers::SessionGpu(const std::optional<Gpu>& gpu) {
  std::call_once(gpu_sought_, [&] { ordinal_ = FindGpu(device_, channel_->devices()); });
  if (!ordinal_.ok() || !gpu || gpu->ordinal == *ordinal_) return ordinal_;
  return absl::FailedPreconditionError(
      absl::StrCat("the session is on another GPU: it is this process's GPU ", *ordinal_,
                   ", and the tensor lies on GPU ", gpu->ordinal));
}

absl::StatusOr<std::shared_ptr<Range>> TransferBuffers::Take(Path& path, size_t size,
                                                             const std::optional<Gpu>& gpu) {
  std::optional<int> ordinal;
  if (&path == &cuda_) {
    ABSL_ASSIGN_OR_RETURN(ordinal, SessionGpu(gpu));
  }
  if (std::shared_ptr<Range> range = path.arena.Take(size)) return range;
  if (absl::MutexLock lock(mutex_); absl::Now() < path.retry_at) return path.refusal;
  absl::StatusOr<std::shared_ptr<Range>> range = Grow(path.arena, size, size, ordinal);
  if (range.ok() || FallBack(path, range.status()).ok()) {
    absl::MutexLock lock(mutex_);
    path.refusal = range.status();
    if (absl::IsResourceExhausted(path.refusal)) path.retry_at = absl::Now() + kRefusalLife;
    if (absl::IsFailedPrecondition(path.refusal)) path.retry_at = absl::InfiniteFuture();
  }
  return range;
}

absl::StatusOr<std::shared_ptr<Range>> TransferBuffers::Grow(Arena& arena, size_t size,
                                                             size_t expected,
                                                             std::optional<int> ordinal) {
  if (absl::MutexLock lock(mutex_); trimming_ == 0) {
    trimming_ = channel_->ticker().Add(kTrimPeriod, [this] {
      Trim(kIdleBufferLife);
      return true;
    });
  }
  // Room to spare must not crowd the session's layers out of a small quota.
  const size_t spare =
      std::min<size_t>(arena.NextSegmentSize(), channel_->limits().max_session_bytes / 16);
  const size_t generous = std::max({size, expected, spare});
  absl::StatusOr<std::shared_ptr<Range>> range = arena.Grow(size, generous, ordinal);
  if (absl::IsResourceExhausted(range.status()) && (Trim() || generous > size)) {
    return arena.Grow(size, size, ordinal);
  }
  return range;
}

absl::Status TransferBuffers::FallBack(const Path& path, const absl::Status& cause) const {
  if (!absl::IsFailedPrecondition(cause) && !absl::IsResourceExhausted(cause)) return cause;
  if (channel_->options().transport == Transport::kAuto) return absl::OkStatus();
  return {cause.code(), absl::StrCat("the transport ", Name(path.transport),
                                     " cannot be used: ", cause.message())};
}

}  // namespace fp8d::client::internal
