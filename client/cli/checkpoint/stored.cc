#include "client/cli/checkpoint/stored.h"

#include <algorithm>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/files/file.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// Long enough to hide a round trip. A change moves the pieces, so it needs a new journal version.
constexpr uint64_t kPieceBytes = uint64_t{8} << 20;
constexpr uint64_t kLargestPiece = uint64_t{64} << 20;

}  // namespace

std::vector<Range> Cut(int64_t count, uint64_t unit_bytes, int64_t alignment) {
  const int64_t step =
      std::max<int64_t>(static_cast<int64_t>(kPieceBytes / unit_bytes) / alignment, 1) * alignment;
  std::vector<Range> ranges;
  for (int64_t begin = 0; begin < count; begin += step) {
    ranges.push_back({begin, std::min(count, begin + step)});
  }
  return ranges;
}

absl::Status Folded::CheckRowsFit(int64_t count) const {
  count = std::min(count, rows());
  if (count * row_bytes() <= kLargestPiece) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrCat("tensor ", Quote(name), " is ", Describe(*this),
                                                   ": ", Count(count, "row"), " of it must fit in ",
                                                   FormatBytes(kLargestPiece)));
}

absl::Status Stored::Read(uint64_t first, std::span<std::byte> to) const {
  ABSL_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path), _.SetPrepend() << path << ": ");
  ABSL_RETURN_IF_ERROR(file->Read(offset + first, to)).SetPrepend() << path << ": ";
  return absl::OkStatus();
}

absl::StatusOr<client::Tensor> Stored::ReadBytes(Range bytes) const {
  ABSL_ASSIGN_OR_RETURN(auto tensor,
                        client::Tensor::Allocate(client::DType::kE8M0, {bytes.size()}));
  ABSL_RETURN_IF_ERROR(Read(bytes.begin, tensor.mutable_bytes()));
  return tensor;
}

absl::StatusOr<client::Tensor> Stored::ReadRows(Range rows) const {
  ABSL_ASSIGN_OR_RETURN(auto tensor, client::Tensor::Allocate(*type->dtype, {rows.size(), cols()}));
  ABSL_RETURN_IF_ERROR(Read(rows.begin * row_bytes(), tensor.mutable_bytes()));
  return tensor;
}

absl::StatusOr<client::Tensor> Stored::ReadTile(Range rows, Range columns) const {
  if (columns.size() == cols()) return ReadRows(rows);
  ABSL_ASSIGN_OR_RETURN(auto tile,
                        client::Tensor::Allocate(*type->dtype, {rows.size(), columns.size()}));
  ABSL_ASSIGN_OR_RETURN(const auto file, InputFile::Open(path), _.SetPrepend() << path << ": ");
  const uint64_t length = columns.size() * type->size;
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    ABSL_RETURN_IF_ERROR(
        file->Read(offset + row * row_bytes() + columns.begin * type->size,
                   tile.mutable_bytes().subspan((row - rows.begin) * length, length)))
            .SetPrepend()
        << path << ": ";
  }
  return tile;
}

Values ValuesOf(const client::Tensor& tensor) {
  return {tensor.dtype(), tensor.bytes().data(),
          static_cast<int64_t>(tensor.bytes().size() / client::ElementSize(tensor.dtype()))};
}

Values RowOf(const client::Tensor& matrix, int64_t row) {
  return ValuesOf(matrix).Slice(row * matrix.shape()[1], matrix.shape()[1]);
}

}  // namespace fp8d::cli
