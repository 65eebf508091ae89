#include "server/operations/chunks.h"

#include <cstring>
#include <memory>
#include <utility>

#include "server/base/errors.h"
#include "server/memory/workspace.h"

namespace fp8d {
namespace {

absl::StatusOr<std::shared_ptr<Buffer>> Find(Session* session, const BufferRange& range,
                                             uint64_t bytes) {
  if (session == nullptr) return Invalid("a buffer needs a session, but session_id is missing");
  if (!range.temporary.empty()) return Invalid("a temporary lasts for one Run; name a buffer");
  if (range.progress_offset) return Invalid("a chunk cannot have a progress_offset");
  ABSL_ASSIGN_OR_RETURN(std::shared_ptr<Buffer> buffer, session->FindBuffer(range.id));
  ABSL_RETURN_IF_ERROR(CheckBounds(range, bytes, buffer->size));
  return buffer;
}

bool IsOnHost(const Buffer& buffer, const Resources& device) {
  return device.staging == nullptr || buffer.kind == BufferKind::kSharedHost;
}

absl::StatusOr<Outcome> Copy(const op::WriteBuffer& op, Session* session, const Resources& device,
                             const Limits&) {
  const size_t size = op.data.size();
  ABSL_ASSIGN_OR_RETURN(const auto buffer, Find(session, op.to, size));
  ABSL_RETURN_IF_ERROR(buffer->uploaded.CheckRoom(op.to.offset, op.to.offset + size));
  std::byte* to = buffer->base + op.to.offset;
  if (IsOnHost(*buffer, device)) {
    Flatten(op.data, to);
  } else if (size > 0) {
    ABSL_ASSIGN_OR_RETURN(const Allocation pinned, device.chunks.Take(size));
    Flatten(op.data, pinned.get());
    ABSL_RETURN_IF_ERROR(device.backend.Copy(to, pinned.get(), size));
  }
  buffer->uploaded.Add(op.to.offset, op.to.offset + size);
  return Outcome{.bytes_in = size};
}

absl::StatusOr<Outcome> Copy(const op::ReadBuffer& op, Session* session, const Resources& device,
                             const Limits& limits) {
  ABSL_ASSIGN_OR_RETURN(const auto buffer, Find(session, op.source, op.size));
  ABSL_RETURN_IF_ERROR(
      CheckLimit("bytes to read", op.size, limits.max_message_bytes, "max_message_bytes"));
  if (op.size == 0) return Outcome{.results = {absl::Cord()}};
  ABSL_ASSIGN_OR_RETURN(Allocation allocation, device.chunks.Take(op.size));
  const std::byte* from = buffer->base + op.source.offset;
  if (IsOnHost(*buffer, device)) {
    std::memcpy(allocation.get(), from, op.size);
  } else {
    ABSL_RETURN_IF_ERROR(device.backend.Copy(allocation.get(), from, op.size));
  }
  const std::string_view bytes(reinterpret_cast<const char*>(allocation.get()), op.size);
  return Outcome{
      .results = {absl::MakeCordFromExternal(bytes, [allocation = std::move(allocation)] {})},

      .bytes_out = op.size};
}

}  // namespace

absl::StatusOr<Outcome> CopyChunk(const Chunk& chunk, Session* session, const Resources& device,
                                  const Limits& limits) {
  return std::visit([&](const auto& op) { return Copy(op, session, device, limits); }, chunk);
}

}  // namespace fp8d
