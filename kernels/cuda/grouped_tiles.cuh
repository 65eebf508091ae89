// Which tiles of a grouped product a block computes, from the sizes that are on the device.
//
// A tile is 128 x 256 of the result. Blocks come in pairs, whose tiles lie one under the other, and
// so need the same rows of `b` unless they belong to different experts.

#ifndef FP8D_KERNELS_CUDA_GROUPED_TILES_CUH_
#define FP8D_KERNELS_CUDA_GROUPED_TILES_CUH_

#include "kernels/cuda/vec.cuh"
#include "kernels/grouped.h"

namespace fp8d::cuda {

inline constexpr int kProductCols = 2 * kBand;

struct ProductTile {
  // Each of 128 in depth: 0 for an expert with no rows, and -1 once there is no tile left.
  int steps = -1;
  // Those that count. A block whose partner has the last tile gets that one again, with none.
  int rows;
  // In units of 128.
  int down;
  int across;
  int expert;
  // That of the first step in a transposed operand.
  int first_band;
  bool shares_b;
};

class ProductSchedule {
 public:
  __host__ explicit ProductSchedule(const GroupedMatmulJob& job)
      : routing_(job.routing),
        by_expert_(job.product == GroupedProduct::kGradWeight),
        n_(static_cast<int>(job.n)),
        steps_(Tiles(job.product == GroupedProduct::kOutput ? job.k : job.n)),
        across_(Pairs(Tiles(job.product == GroupedProduct::kOutput ? job.n : job.k))) {}

  __host__ int64_t max_pairs() const {
    return across_ *
           (by_expert_ ? routing_.experts * Pairs(Tiles(n_)) : CeilDiv(routing_.max_bands(), 2));
  }

  // This block's tile in a round. Rounds go back and forth over the pairs, which evens out their
  // work where tiles come from the deepest to the shallowest.
  FP8D_DEVICE ProductTile At(uint32_t round) const {
    const uint32_t pairs = gridDim.x / 2;
    const uint32_t own = blockIdx.x / 2;
    const auto index = static_cast<int>(round * pairs + (round % 2 == 0 ? own : pairs - 1 - own));
    return by_expert_ ? OfWeights(index) : OfRows(index);
  }

 private:
  // A wave then covers about a square of the result, whose operands stay in the L2.
  static constexpr int kPairsDown = 8;

  static FP8D_INLINE int Tiles(int64_t size) { return static_cast<int>(CeilDiv(size, kBand)); }
  static FP8D_INLINE int Pairs(int tiles) { return (tiles + 1) / 2; }

  // Sets the place of this block's tile in a result of `tiles_down`, and whether it has rows.
  FP8D_DEVICE ProductTile Locate(int index, int tiles_down) const {
    const int first = index / (kPairsDown * across_) * kPairsDown;
    const int height = min(kPairsDown, Pairs(tiles_down) - first);
    index -= first * across_;
    const int down = 2 * (first + index % height) + static_cast<int>(blockIdx.x % 2);
    return {.rows = down < tiles_down ? kBand : 0,
            .down = min(down, tiles_down - 1),
            .across = 2 * (index / height)};
  }

  FP8D_DEVICE ProductTile OfRows(int index) const {
    const int bands = routing_.segments()[routing_.experts].first_band;
    if (index >= Pairs(bands) * across_) return {};
    ProductTile tile = Locate(index, bands);
    const Band own = routing_.bands()[tile.down];
    tile.steps = steps_;
    tile.rows = min(tile.rows, own.rows);
    tile.expert = own.expert;
    tile.first_band = own.expert * steps_;
    tile.shares_b = routing_.bands()[min(tile.down ^ 1, bands - 1)].expert == own.expert;
    return tile;
  }

  FP8D_DEVICE ProductTile OfWeights(int index) const {
    const int each = Pairs(Tiles(n_)) * across_;
    if (index >= routing_.experts * each) return {};
    ProductTile tile = Locate(index % each, Tiles(n_));
    tile.expert = routing_.by_size()[index / each];
    const Segment segment = routing_.segments()[tile.expert];
    tile.steps = segment.bands();
    tile.rows = min(tile.rows, n_ - tile.down * kBand);
    tile.first_band = segment.first_band;
    tile.shares_b = true;
    return tile;
  }

  Routing routing_;
  bool by_expert_;
  int n_;
  // Of a result by row.
  int steps_;
  // In tiles of the result.
  int across_;
};

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_GROUPED_TILES_CUH_
