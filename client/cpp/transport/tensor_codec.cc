#include "client/cpp/transport/tensor_codec.h"

#include <algorithm>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/cuda_driver.h"
#include "client/cpp/tensors/strided.h"
#include "client/cpp/tensors/wire.h"
#include "client/cpp/transport/round_trip.h"

namespace fp8d::client::internal {
namespace {

// Host tensors up to this size stay inline on every transport, until they add up to the second.
constexpr size_t kTinyTensorBytes = 16 << 10;
constexpr size_t kTinyTotalBytes = 256 << 10;
// Up to here, one message beats the two extra round trips that chunks take.
constexpr uint64_t kLargestInlineCall = uint64_t{4} << 20;
// A smaller input is copied by the time that its call has reached the server.
constexpr size_t kMinStreamedBytes = 16 << 20;

// Whether the server reads a view that is not contiguous with the strides that it has. On the host,
// rows with gaps are packed instead, since the gaps would travel too.
bool KeepsStrides(const TensorView& view) {
  if (view.shape.size() != 2) return false;
  const auto lines_along = [&](int axis) {
    const int64_t pitch = view.strides[1 - axis];
    return view.strides[axis] == 1 &&
           (view.gpu ? pitch >= view.shape[axis] : pitch == view.shape[axis]);
  };
  return lines_along(0) || lines_along(1);
}

void Describe(const TensorView& view, v1::Tensor& to) {
  to.set_dtype(ToProto(view.dtype));
  to.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
}

void Locate(const Range& range, v1::BufferRange& to) {
  to.set_buffer_id(range.segment().buffer_id());
  to.set_offset(range.offset());
}

}  // namespace

TensorCodec::TensorCodec(ServerBinding& binding, uint64_t request_room, uint64_t response_room,
                         uint64_t payload)
    : binding_(binding),
      channel_(*binding.channel()),
      buffers_(binding.buffers()),
      request_room_(request_room),
      response_room_(response_room),
      payload_(payload) {}

TensorCodec::~TensorCodec() {
  // The first copy of a chunk or a call that was sent again may still write to the ranges.
  if (channel_.resends() != resends_before_) Retire();
  // After a failure, copies into the ranges may still be queued.
  for (const Gpu& gpu : streams_) cuda::Synchronize(gpu).IgnoreError();
}

absl::Status TensorCodec::Send(const TensorView& view, Strides strides, v1::Tensor& to) {
  Describe(view, to);
  std::span<const std::byte> bytes = view.bytes.first(Extent(view).value());
  std::optional<Gpu> source = view.gpu;
  if (!IsContiguous(view)) {
    if (strides == Strides::kRowsOrColumns && KeepsStrides(view)) {
      to.mutable_strides()->Assign(view.strides.begin(), view.strides.end());
    } else {
      ABSL_ASSIGN_OR_RETURN(bytes, Packed(view));
      source.reset();
    }
  }
  if (bytes.empty()) return absl::OkStatus();
  // Also for a packed view: earlier work on the stream may still read the results' memory.
  if (view.gpu) AwaitBeforeCall(*view.gpu);
  if (buffers_ != nullptr &&
      buffers_->Find(bytes, source, ElementSize(view.dtype), [&] { return to.mutable_buffer(); })) {
    names_buffers_ = true;
    return absl::OkStatus();
  }

  // A streamed input is followed by its count of written bytes.
  const bool may_stream =
      channel_.may_share() && !view.gpu && !streamed_ && bytes.size() >= kMinStreamedBytes;
  const size_t end = RoundUp(bytes.size(), sizeof(uint64_t));
  const size_t size = may_stream ? end + sizeof(uint64_t) : bytes.size();
  ABSL_ASSIGN_OR_RETURN(const auto range, Reserve(size, view.gpu, request_room_));
  if (range == nullptr) {
    ABSL_ASSIGN_OR_RETURN(bytes, OnHost(bytes, source));
    to.set_data(lender_.Lend(bytes));
    return absl::OkStatus();
  }
  Locate(*range, *to.mutable_buffer());
  const std::optional<int> ordinal = range->segment().ordinal();
  if (range->data() == nullptr) {
    ABSL_ASSIGN_OR_RETURN(bytes, OnHost(bytes, source));
    to.mutable_buffer()->set_uploaded(true);
    uploads_.push_back({range->segment().buffer_id(), range->offset(), bytes});
  } else if (source || ordinal) {
    const Gpu gpu = view.gpu ? *view.gpu : Gpu{*ordinal};
    AwaitBeforeCall(gpu);
    // A host range must not be written after a failure has given it back.
    return (ordinal ? cuda::StartCopy : cuda::Copy)(gpu, range->data(), bytes.data(), bytes.size());
  } else if (may_stream && range->segment().streams()) {
    streamed_.emplace(HostCopy{range->data(), bytes},
                      *reinterpret_cast<uint64_t*>(range->data() + end), range->segment());
    to.mutable_buffer()->set_progress_offset(range->offset() + end);
  } else {
    copies_in_.push_back({range->data(), bytes});
  }
  return absl::OkStatus();
}

absl::Status TensorCodec::SendInline(const TensorView& view, v1::Tensor& to) {
  Describe(view, to);
  ABSL_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, Packed(view));
  to.set_data(lender_.Lend(bytes));
  return absl::OkStatus();
}

absl::Status TensorCodec::Store(const TensorView& view, const std::string& buffer_id) {
  ABSL_ASSIGN_OR_RETURN(const std::span<const std::byte> bytes, Packed(view));
  return Upload(channel_, session_id(), {{buffer_id, 0, bytes}}, lender_);
}

absl::Status TensorCodec::Expect(const Shape& shape, size_t element_size,
                                 const std::optional<Gpu>& gpu,
                                 absl::FunctionRef<v1::BufferRange*()> to) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, element_size));
  if (size == 0) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const auto range, Reserve(size, gpu, response_room_));
  if (range == nullptr) return absl::OkStatus();
  // The stream may still be reading an earlier result that lay there.
  if (gpu) AwaitBeforeCall(*gpu);
  Locate(*range, *to());
  return absl::OkStatus();
}

absl::StatusOr<Tensor> TensorCodec::Receive(const v1::Tensor& from, const std::optional<Gpu>& gpu) {
  const auto dtype = static_cast<DType>(from.dtype());
  Shape shape(from.shape().begin(), from.shape().end());
  if (Name(dtype) == "unknown") {
    return absl::DataLossError(absl::StrCat("the server sent the unknown dtype ", from.dtype()));
  }
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  const v1::BufferRange& place = from.buffer();
  if (const auto range = RangeAt(place, size); range != nullptr && range->data() != nullptr) {
    std::byte* const data = range->segment().data() + place.offset();
    const std::optional<int> ordinal = range->segment().ordinal();
    if (ordinal.has_value() == gpu.has_value()) {
      return Tensor::Adopt(dtype, std::move(shape), {range, data}, gpu);
    }
    ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, std::move(shape), gpu));
    copies_out_.push_back(
        {gpu ? *gpu : Gpu{*ordinal}, tensor.mutable_bytes().data(), {data, size}});
    return tensor;
  }

  ABSL_ASSIGN_OR_RETURN(Tensor tensor, Tensor::Allocate(dtype, std::move(shape), gpu));
  std::span<std::byte> landing = tensor.mutable_bytes();
  if (gpu) {
    ABSL_ASSIGN_OR_RETURN(landing, Scratch(size));
    copies_out_.push_back({*gpu, tensor.mutable_bytes().data(), landing});
  }
  if (from.has_buffer()) {
    downloads_.push_back({place.buffer_id(), place.offset(), landing});
  } else {
    ABSL_RETURN_IF_ERROR(CopyOut(from.data(), landing));
  }
  return tensor;
}

absl::Status TensorCodec::Finish() {
  if (!downloads_.empty()) {
    // Results are decoded in another order than they lie in, and neighbours share chunks.
    std::ranges::sort(downloads_, {},
                      [](const auto& piece) { return std::tie(piece.buffer_id, piece.offset); });
    ABSL_RETURN_IF_ERROR(Download(channel_, session_id(), downloads_));
  }
  for (const auto& [gpu, to, from] : copies_out_) {
    ABSL_RETURN_IF_ERROR(cuda::Copy(gpu, to, from.data(), from.size()));
  }
  return absl::OkStatus();
}

const std::string& TensorCodec::session_id() const {
  // Calls that name no hidden session need not wait for one another.
  return names_buffers_ ? buffers_->session_id() : binding_.session_id();
}

absl::StatusOr<std::shared_ptr<Range>> TensorCodec::Reserve(size_t size,
                                                            const std::optional<Gpu>& gpu,
                                                            uint64_t& room) {
  const bool fits = size <= room;
  const bool tiny = !gpu && size <= kTinyTensorBytes && inlined_ < kTinyTotalBytes;
  const bool small_call = fits && payload_ <= kLargestInlineCall && size <= kLargestInlineCall;
  std::shared_ptr<Range> range;
  if (!(fits && tiny) && (channel_.may_share() || !small_call)) {
    absl::StatusOr<std::shared_ptr<Range>> taken = TakeRange(size, gpu, small_call);
    if (taken.ok()) {
      range = *std::move(taken);
    } else if (!fits || !binding_.CanDoWithout(taken.status())) {
      return taken;
    }
  }
  if (range == nullptr) {
    room -= size;
    inlined_ += size;
    return nullptr;
  }
  names_buffers_ = true;
  return ranges_.emplace_back(std::move(range));
}

absl::StatusOr<std::shared_ptr<Range>> TensorCodec::TakeRange(size_t size,
                                                              const std::optional<Gpu>& gpu,
                                                              bool may_go_inline) {
  if (buffers_ == nullptr) {
    ABSL_RETURN_IF_ERROR(buffers_refusal_);
    absl::StatusOr<std::shared_ptr<TransferBuffers>> open = binding_.OpenBuffers();
    if (!open.ok()) return buffers_refusal_ = open.status();
    buffers_ = *std::move(open);
  }
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Range> range, buffers_->TakeShared(size, gpu));
  if (range != nullptr || may_go_inline) return range;
  // One buffer for the rest of the call, with some room for padding.
  const uint64_t expected = payload_ - std::min(payload_, chunked_) + payload_ / 256;
  chunked_ += size;
  return buffers_->TakePrivate(size, expected);
}

absl::StatusOr<std::span<const std::byte>> TensorCodec::Packed(const TensorView& view) {
  if (!view.gpu && IsContiguous(view)) return view.bytes.first(Extent(view).value());
  ABSL_ASSIGN_OR_RETURN(Tensor copy, Tensor::CopyOf(view));
  return scratch_.emplace_back(std::move(copy)).bytes();
}

absl::StatusOr<std::span<std::byte>> TensorCodec::Scratch(size_t size) {
  ABSL_ASSIGN_OR_RETURN(Tensor bytes, Tensor::Allocate(DType::kE8M0, {static_cast<int64_t>(size)}));
  return scratch_.emplace_back(std::move(bytes)).mutable_bytes();
}

absl::StatusOr<std::span<const std::byte>> TensorCodec::OnHost(std::span<const std::byte> bytes,
                                                               const std::optional<Gpu>& gpu) {
  if (!gpu) return bytes;
  ABSL_ASSIGN_OR_RETURN(const std::span<std::byte> copy, Scratch(bytes.size()));
  ABSL_RETURN_IF_ERROR(cuda::Copy(*gpu, copy.data(), bytes.data(), bytes.size()));
  return copy;
}

void TensorCodec::AwaitBeforeCall(const Gpu& gpu) {
  if (std::ranges::find(streams_, gpu) == streams_.end()) streams_.push_back(gpu);
}

absl::Status TensorCodec::Deliver() {
  CopyAll(copies_in_);
  for (; !streams_.empty(); streams_.pop_back()) {
    ABSL_RETURN_IF_ERROR(cuda::Synchronize(streams_.back()));
  }
  if (uploads_.empty()) return absl::OkStatus();
  absl::Status status = Upload(channel_, session_id(), uploads_, lender_);
  if (!status.ok()) Retire();
  return status;
}

absl::Status TensorCodec::CallStreaming(absl::FunctionRef<absl::Status()> call) {
  if (streamed_) {
    const BackgroundCopy copy(streamed_->copy, streamed_->progress);
    if (absl::Status status = call(); !HasReason(status, "INPUT_LATE")) return status;
    streamed_->segment.PauseStreaming();
  }
  return call();
}

bool TensorCodec::MadeRoomAfter(const absl::Status& status) {
  return absl::IsResourceExhausted(status) && buffers_ != nullptr && buffers_->Trim();
}

void TensorCodec::Retire() {
  for (const auto& range : ranges_) range->segment().Retire();
}

std::shared_ptr<Range> TensorCodec::RangeAt(const v1::BufferRange& place, size_t size) {
  if (place.buffer_id().empty()) return nullptr;
  // Outwards from the last one: 0, +1, -1, +2, and so on.
  for (size_t i = 1; i <= 2 * ranges_.size(); ++i) {
    const size_t index = i % 2 == 0 ? last_found_ + i / 2 : last_found_ - i / 2;
    if (index >= ranges_.size()) continue;
    const Range& range = *ranges_[index];
    const uint64_t start = place.offset() - range.offset();
    if (start < range.size() && size <= range.size() - start &&
        range.segment().buffer_id() == place.buffer_id()) {
      return ranges_[last_found_ = index];
    }
  }
  return nullptr;
}

}  // namespace fp8d::client::internal
