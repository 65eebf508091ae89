// A checkpoint's tensors as wide values, however they are stored.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_WEIGHT_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_WEIGHT_H_

#include <cstddef>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/checkpoint.h"
#include "client/cli/checkpoint/scales.h"
#include "client/cli/checkpoint/stored.h"

namespace fp8d::cli {

// A matrix within a stored tensor, and its place in a Weight.
struct Window {
  const Stored* stored;
  // Present if `stored` is FP8.
  std::optional<StoredScales> scales;
  // In `stored`. Unless `transposed`, they are all of its columns and all of the Weight's.
  Range rows;
  Range cols;
  bool transposed = false;
  // In the Weight.
  int64_t row = 0;
  int64_t col = 0;
};

// A stored tensor as it is, an FP8 one under its scales, one expert's part of a stack, or a stack
// of such parts. It points into its Checkpoint. Thread-safe.
struct Weight : Folded {
  static Weight Of(const Stored& stored, size_t shard = 0);

  // The tensor that has the same bytes; null if there is none.
  const Stored* plain() const;
  // `to` has room for the rows.
  absl::Status Read(Range rows, std::span<std::byte> to) const;
  absl::StatusOr<client::Tensor> ReadRows(Range rows) const;

  std::vector<Window> windows;
  // In Checkpoint::shards.
  size_t shard = 0;
};

// In the order of their bytes. FP8 tensors appear in the type `wide`, and all that belongs to their
// quantization is left out. Refuses a checkpoint that is quantized in another way.
absl::StatusOr<std::vector<Weight>> WideWeights(const Checkpoint& source, client::DType wide);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_WEIGHT_H_
