// Tensors where they lie on disk, and the pieces that they are read in.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_STORED_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_STORED_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/values.h"
#include "client/cli/files/contents.h"

namespace fp8d::cli {

// Rows or bytes, from `begin` up to `end`.
struct Range {
  int64_t size() const { return end - begin; }

  int64_t begin;
  int64_t end;
};

// Cuts `count` units into ranges of a few MiB, at multiples of `alignment`.
std::vector<Range> Cut(int64_t count, uint64_t unit_bytes, int64_t alignment = 1);

// All dimensions but the last fold into rows.
struct Folded : Entry {
  // These are only for a tensor with elements.
  int64_t cols() const { return shape.empty() ? 1 : shape.back(); }
  uint64_t row_bytes() const { return cols() * type->size; }
  int64_t rows() const { return static_cast<int64_t>(size() / row_bytes()); }

  // Refuses a tensor whose rows are so long that `count` of them would break the bound on memory.
  absl::Status CheckRowsFit(int64_t count) const;
};

// Each read opens the file anew, since a checkpoint can have more shards than a process may keep
// open. Thread-safe. Errors name the path.
struct Stored : Folded {
  // `first` counts bytes from the tensor's start.
  absl::Status Read(uint64_t first, std::span<std::byte> to) const;
  absl::StatusOr<client::Tensor> ReadBytes(Range bytes) const;
  // For a type that the server takes, but not fp64.
  absl::StatusOr<client::Tensor> ReadRows(Range rows) const;
  absl::StatusOr<client::Tensor> ReadTile(Range rows, Range columns) const;

  std::string path;
};

// Whether it holds FP8 values, which scales in E8M0 are not.
inline bool IsPayload(const Entry& tensor) {
  return tensor.type->is_fp8() && tensor.type->dtype != client::DType::kE8M0;
}

Values ValuesOf(const client::Tensor& tensor);
// One row of a matrix.
Values RowOf(const client::Tensor& matrix, int64_t row);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_STORED_H_
