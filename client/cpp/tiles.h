// Scale tables cannot travel through buffers, so a tensor with more scales than one message holds
// is cast in tiles of whole groups. Groups are independent: the bytes are those of a single cast.

#ifndef FP8D_CLIENT_CPP_TILES_H_
#define FP8D_CLIENT_CPP_TILES_H_

#include <cstdint>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "fp8d/quantize.h"

namespace fp8d::client::internal {

// The shape of the values that are cast.
Shape CastShape(const QuantizeItem& item);

// Whether `item` can be cut into several tiles of at most `max_groups` groups. Its views must be
// valid.
bool CanTile(const QuantizeItem& item, int64_t max_groups);

// Needs CanTile(). Calls `cast` once for each tile.
absl::StatusOr<QuantizedTensor> QuantizeInTiles(
    const QuantizeItem& item, int64_t max_groups,
    absl::FunctionRef<absl::StatusOr<QuantizedTensor>(const QuantizeItem&)> cast);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TILES_H_
