#include "client/cpp/transport/stripes.h"

#include <algorithm>
#include <cstring>
#include <string_view>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/host_memory.h"
#include "client/cpp/threads/threads.h"
#include "client/cpp/transport/segment.h"

namespace fp8d::client::internal {
namespace {

// Below this, a copy is cheaper than keeping track of a loan.
constexpr size_t kSmallestLoan = 4096;

// The bytes [begin, end) of a buffer, which one round trip moves.
template <typename Byte>
struct Chunk {
  struct Part {
    // From `begin`.
    uint64_t offset;
    std::span<Byte> bytes;
  };

  std::string_view buffer_id;
  uint64_t begin = 0;
  uint64_t end = 0;
  std::vector<Part> parts;
};

template <typename Byte>
std::vector<Chunk<Byte>> CutIntoChunks(const RetryingChannel& channel,
                                       const std::vector<Piece<Byte>>& pieces) {
  const uint64_t limit =
      std::clamp<uint64_t>(channel.message_room(), 1, channel.options().chunk_bytes);
  std::vector<Chunk<Byte>> chunks;
  for (const Piece<Byte>& piece : pieces) {
    uint64_t at = piece.offset;
    for (std::span<Byte> rest = piece.bytes; !rest.empty();) {
      const auto takes_more = [&](const Chunk<Byte>& last) {
        return last.buffer_id == piece.buffer_id && at - last.begin < limit &&
               (at == last.end || at == RoundUp(last.end, kRangeAlignment));
      };
      if (chunks.empty() || !takes_more(chunks.back())) chunks.push_back({piece.buffer_id, at, at});
      Chunk<Byte>& chunk = chunks.back();
      const size_t size = std::min<uint64_t>(rest.size(), limit - (at - chunk.begin));
      chunk.parts.push_back({at - chunk.begin, rest.first(size)});
      rest = rest.subspan(size);
      chunk.end = at += size;
    }
  }
  return chunks;
}

absl::Status CheckSize(const absl::Cord& got, size_t due) {
  if (got.size() == due) return absl::OkStatus();
  return absl::DataLossError(
      absl::StrCat("the server sent ", got.size(), " bytes where ", due, " were due"));
}

}  // namespace

Lender::~Lender() {
  loan_.reset();
  returned_.WaitForNotification();
}

absl::Cord Lender::Lend(std::span<const std::byte> bytes) const {
  const std::string_view chars(reinterpret_cast<const char*>(bytes.data()), bytes.size());
  if (chars.size() < kSmallestLoan) return absl::Cord(chars);
  // From a string, a Cord takes one block rather than many small ones.
  if (Bounds::Current().any()) return absl::Cord(std::string(chars));
  return absl::MakeCordFromExternal(chars, [loan = loan_] {});
}

absl::Status Upload(RetryingChannel& channel, const std::string& session_id,
                    const std::vector<Piece<const std::byte>>& pieces, const Lender& lender) {
  const auto chunks = CutIntoChunks(channel, pieces);
  const auto write = [&](size_t index, size_t lane) {
    absl::Cord data;
    for (const auto& [offset, bytes] : chunks[index].parts) {
      if (offset > data.size()) data.Append(std::string(offset - data.size(), 0));
      data.Append(lender.Lend(bytes));
    }
    v1::WriteBufferRequest request;
    request.set_session_id(session_id);
    request.mutable_to()->set_buffer_id(chunks[index].buffer_id);
    request.mutable_to()->set_offset(chunks[index].begin);
    request.set_data(data);
    return channel.Call(&Stub::WriteBuffer, request, lane).status();
  };
  return ParallelFor(chunks.size(), channel.options().calls_in_flight, write);
}

absl::Status Download(RetryingChannel& channel, const std::string& session_id,
                      const std::vector<Piece<std::byte>>& pieces) {
  const auto chunks = CutIntoChunks(channel, pieces);
  const auto read = [&](size_t index, size_t lane) -> absl::Status {
    const Chunk<std::byte>& chunk = chunks[index];
    v1::ReadBufferRequest request;
    request.set_session_id(session_id);
    request.mutable_source()->set_buffer_id(chunk.buffer_id);
    request.mutable_source()->set_offset(chunk.begin);
    request.set_size(chunk.end - chunk.begin);
    ABSL_ASSIGN_OR_RETURN(const auto response, channel.Call(&Stub::ReadBuffer, request, lane));
    ABSL_RETURN_IF_ERROR(CheckSize(response.data(), request.size()));
    for (const auto& [offset, bytes] : chunk.parts) {
      ABSL_RETURN_IF_ERROR(CopyOut(response.data().Subcord(offset, bytes.size()), bytes));
    }
    return absl::OkStatus();
  };
  return ParallelFor(chunks.size(), channel.options().calls_in_flight, read);
}

absl::Status CopyOut(const absl::Cord& from, std::span<std::byte> to) {
  ABSL_RETURN_IF_ERROR(CheckSize(from, to.size()));
  for (const std::string_view chunk : from.Chunks()) {
    std::memcpy(to.data(), chunk.data(), chunk.size());
    to = to.subspan(chunk.size());
  }
  return absl::OkStatus();
}

}  // namespace fp8d::client::internal
