#include "server/operations/planner.h"

#include <algorithm>
#include <tuple>
#include <utility>

#include "server/base/errors.h"
#include "server/messages/validate.h"

namespace fp8d {

absl::StatusOr<SessionEdits*> Planner::RequireSession(std::string_view user) const {
  if (session_ == nullptr) return Invalid(user, " needs a session, but session_id is missing");
  return session_;
}

absl::StatusOr<const Region*> Planner::UseTemporary(const BufferRange& range, uint64_t bytes,
                                                    bool writes) {
  if (writes) {
    ABSL_RETURN_IF_ERROR(ValidateName(range.temporary, limits_));
    if (range.offset != 0 || temporaries_.contains(range.temporary)) {
      return Invalid("the temporary ", Quote(range.temporary),
                     " can be written only once, at offset 0");
    }
    ABSL_ASSIGN_OR_RETURN(temporaries_[range.temporary], Keep(bytes));
  }
  if (!range.id.empty()) return Invalid("both a buffer_id and a temporary are given");
  if (const auto found = temporaries_.find(range.temporary); found != temporaries_.end()) {
    return found->second.get();
  }
  return Invalid("no earlier operation of this call makes the temporary ", Quote(range.temporary));
}

absl::Status Planner::UseStreamed(const Buffer& buffer, uint64_t offset, uint64_t bytes,
                                  uint64_t progress_offset) {
  if (streamed_) return Invalid("only one input of a call may have a progress_offset");
  constexpr uint64_t kCountBytes = sizeof(uint64_t);
  if (progress_offset % kCountBytes != 0 || progress_offset > buffer.size - kCountBytes ||
      (progress_offset + kCountBytes > offset && progress_offset < offset + bytes)) {
    return Invalid("the progress_offset ", progress_offset,
                   " must be a multiple of 8, inside the buffer and outside the input");
  }
  uses_.push_back({&buffer, progress_offset, progress_offset + kCountBytes, Access::kRead});
  streamed_.emplace(Place{&buffer, offset}, bytes,
                    *reinterpret_cast<uint64_t*>(buffer.base + progress_offset));
  return absl::OkStatus();
}

absl::StatusOr<Place> Planner::Locate(const BufferRange& range, uint64_t bytes, int alignment,
                                      Access access, Traffic traffic) {
  ABSL_RETURN_IF_ERROR(RequireSession("a buffer or a temporary").status());
  const bool writes = access == Access::kWrite;
  const Buffer* buffer = nullptr;
  const Region* region = nullptr;
  if (range.temporary.empty()) {
    region = buffer = session_->buffers.Find(range.id).get();
    if (buffer == nullptr) return NoSuchBuffer(range.id);
  } else {
    ABSL_ASSIGN_OR_RETURN(region, UseTemporary(range, bytes, writes));
  }
  ABSL_RETURN_IF_ERROR(CheckBounds(range, bytes, region->size));
  if (range.offset % alignment != 0) {
    return Invalid("the buffer offset ", range.offset, " is not a multiple of the element size, ",
                   alignment);
  }
  if (range.uploaded) {
    if (writes || buffer == nullptr) return Invalid("`uploaded` is only for an input in a buffer");
    ABSL_RETURN_IF_ERROR(buffer->uploaded.Check(range.offset, range.offset + bytes));
  }
  if (range.progress_offset) {
    if (writes || buffer == nullptr || buffer->kind != BufferKind::kSharedHost) {
      return Invalid("progress_offset is only for an input in a SHARED_HOST buffer");
    }
    ABSL_RETURN_IF_ERROR(UseStreamed(*buffer, range.offset, bytes, *range.progress_offset));
  }
  const Place place{region, range.offset};
  if (bytes == 0) return place;
  uses_.push_back({region, range.offset, range.offset + bytes, access});
  writes_buffer_ |= writes;
  if (buffer == nullptr || buffer->kind == BufferKind::kPrivate) return place;
  const bool on_host = buffer->kind == BufferKind::kSharedHost;
  ByteCounts& counts = on_host ? shared_bytes_.host : shared_bytes_.cuda;
  (writes ? counts.out : counts.in) += bytes;
  if (!on_host || backend().is_host() || traffic == Traffic::kOnePass) return place;
  const Place copy = workspace_.OperationScratch(bytes);
  if (writes) {
    staging_.after.push_back({place, copy, bytes});
  } else {
    staging_.before.push_back({copy, place, bytes});
  }
  return copy;
}

absl::StatusOr<Input> Planner::Read(const Tensor& tensor, Traffic traffic) {
  ABSL_ASSIGN_OR_RETURN(const Folded folded, Fold(tensor, limits_));
  if (const auto* range = std::get_if<BufferRange>(&tensor.storage)) {
    ABSL_ASSIGN_OR_RETURN(const Place place, Locate(*range, folded.bytes, SizeOf(tensor.dtype),
                                                    Access::kRead, traffic));
    return Input{folded, tensor.dtype, place,
                 range->temporary.empty() ? nullptr : temporaries_[range->temporary]};
  }
  const auto& bytes = std::get<absl::Cord>(tensor.storage);
  if (bytes.size() != folded.bytes) {
    return Invalid(bytes.size(), " bytes given, but ", Describe(tensor),
                   tensor.strides.empty() ? "" : " with strides " + Describe(tensor.strides),
                   " needs ", folded.bytes);
  }
  return Input{folded, tensor.dtype, workspace_.Input(bytes)};
}

bool Planner::IsInSharedHostBuffer(const Tensor& tensor) const {
  const auto* range = std::get_if<BufferRange>(&tensor.storage);
  return range != nullptr && range->temporary.empty() &&
         session_->buffers.Find(range->id)->kind == BufferKind::kSharedHost;
}

absl::StatusOr<Input> Planner::ReadWide(const Tensor& tensor, Traffic traffic) {
  if (!IsWide(tensor.dtype)) {
    return Invalid("its type is ", Name(tensor.dtype), ", but must be fp32, bf16 or fp16");
  }
  return Read(tensor, traffic);
}

absl::StatusOr<Input> Planner::ReadWide(const Tensor& tensor, const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(Input input, ReadWide(tensor));
  if (tensor.shape != shape) {
    return Invalid("its shape is ", Describe(tensor.shape), ", but must be ", Describe(shape));
  }
  return input;
}

absl::StatusOr<Input> Planner::ReadVector(const Tensor& tensor, int64_t size) {
  ABSL_ASSIGN_OR_RETURN(Input input, ReadWide(tensor, Shape{size}));
  if (!input.is_contiguous()) return Invalid("it must be contiguous");
  return input;
}

absl::StatusOr<OutputTensor> Planner::Write(DType dtype, Shape shape,
                                            const Destination& destination, Traffic traffic) {
  ABSL_ASSIGN_OR_RETURN(const Folded folded, Fold({.dtype = dtype, .shape = shape}, limits_));
  OutputTensor output{{dtype}, std::move(shape), destination, folded.bytes};
  if (destination) {
    ABSL_ASSIGN_OR_RETURN(
        output.place, Locate(*destination, output.bytes, SizeOf(dtype), Access::kWrite, traffic));
  } else {
    output.place = workspace_.Output(output.bytes);
  }
  return output;
}

Tensor Planner::Take(const OutputTensor& output) const {
  Tensor tensor{.dtype = output.dtype, .shape = output.shape};
  if (output.destination) {
    tensor.storage = *output.destination;
  } else {
    tensor.storage = workspace_.Take(output.place, output.bytes);
  }
  return tensor;
}

absl::Status Planner::CheckRoomForBytes(uint64_t bytes) const {
  const uint64_t held = *session_->account;
  if (bytes > limits_.max_session_bytes - held) {
    return absl::ResourceExhaustedError(absl::StrCat(
        "the session holds ", held, " bytes and needs ", bytes, " more, over its limit of ",
        limits_.max_session_bytes, " (--max_session_bytes)"));
  }
  return absl::OkStatus();
}

absl::StatusOr<Kept> Planner::Keep(size_t bytes) {
  ABSL_RETURN_IF_ERROR(CheckRoomForBytes(bytes));
  auto region = std::make_shared<KeptRegion>(bytes, session_->account);
  workspace_.Adopt(region);
  return region;
}

absl::Status Planner::CheckRoomForObject() const {
  return CheckLimit(
      "layers, handles and buffers in the session",
      session_->layers.size() + session_->handles.size() + session_->buffers.size() + 1,
      limits_.max_session_objects, "max_session_objects");
}

absl::StatusOr<Scaling> Planner::UseSlot(const Delayed& delayed, ScaleRule rule) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, RequireSession("delayed scaling"));
  ABSL_ASSIGN_OR_RETURN(DelayedScale given,
                        session->scaling.Use(delayed.slot, rule.format, delayed.record));
  if (rule.pow2) given.scale = FloorToPow2(given.scale);
  return Scaling{.given = given,
                 .recast = delayed.guard && given.scale != 0 ? Recast::kIfMisfit : Recast::kNever,
                 .margin = static_cast<uint8_t>(session->scaling.options().margin),
                 .slot = delayed.record ? delayed.slot : ""};
}

Counts Planner::Finish(const CastPlan& cast) {
  const TargetPlan& target = cast.target();
  if (!target.tally) return {};
  const auto& tally = workspace_.Read<Tally>(target.tally);
  const Counts counts{tally.nonfinite, tally.clipped, static_cast<uint64_t>(cast.elements()),
                      tally.recasts};
  Count(counts);
  if (!target.scaling.slot.empty()) Record(target.scaling.slot, tally.amax);
  if (const Scaling& scaling = target.scaling; !scaling.operand.empty()) {
    Health health{tally.recasts, tally.nonfinite};
    if (scaling.samples) health.quality = Quality::Of(workspace_.Read<SampleSums>(scaling.samples));
    if (health.quality || health.recasts > 0 || health.nonfinite > 0) {
      session_->health.push_back({scaling.operand, health});
    }
  }
  return counts;
}

absl::StatusOr<Staging> Planner::EndOperation() {
  workspace_.EndOperation();
  std::vector<Use> uses = std::exchange(uses_, {});
  if (!std::exchange(writes_buffer_, false)) return std::exchange(staging_, {});
  std::ranges::sort(uses, {}, [](const Use& use) { return std::tie(use.buffer, use.begin); });
  const Region* buffer = nullptr;
  uint64_t used_to = 0;
  uint64_t written_to = 0;
  for (const Use& use : uses) {
    if (std::exchange(buffer, use.buffer) != use.buffer) used_to = written_to = 0;
    const bool writes = use.access == Access::kWrite;
    if (use.begin < (writes ? used_to : written_to)) {
      return Invalid("a result overlaps another tensor of the same operation at buffer offset ",
                     use.begin, "; give each result a range of its own");
    }
    used_to = std::max(used_to, use.end);
    if (writes) written_to = use.end;
  }
  return std::exchange(staging_, {});
}

}  // namespace fp8d
