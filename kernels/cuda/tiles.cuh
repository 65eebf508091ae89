// The general cast: any group, any producer, and both layouts from one read. A block takes a tile
// of 128 x 128, and each thread a patch of 8 x 8.
//
// A dynamic group that is larger than a tile needs two visits to each tile, one to measure and one
// to cast, and both happen in one launch. Tiles are numbered strip by strip, where a strip is a set
// of tiles that holds whole groups. Measuring blocks run `lag` tiles ahead of casting ones, so the
// second read comes from the L2, and a casting block waits until its strip has been counted as
// measured. It only ever waits for blocks with lower numbers, which the GPU has started before it.

#ifndef FP8D_KERNELS_CUDA_TILES_CUH_
#define FP8D_KERNELS_CUDA_TILES_CUH_

#include <cuda/atomic>

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/footprint.cuh"

namespace fp8d::cuda::tiles {

// Patches along each side of a tile.
inline constexpr int kPatches = kTile / kVec;
static_assert(kPatches * kPatches == kBlockThreads);

template <bool kAligned>
using Patch = Footprint<kVec, true, kAligned>;

// A "line" is a row of the tile where groups lie along rows, and a column where they lie along
// columns.
struct alignas(16) Shared {
  uint2 transposed[kTile][kPatches];
  // The amax of each patch's part of each line. The padding spreads the patches over the banks.
  float line_parts[kPatches][kTile + 4];
  // A line holds up to four groups.
  float line_scales[4][kTile];
  float partials[kWarp];
};

FP8D_DEVICE void Share(const Floats& values, float* shared) {
  reinterpret_cast<float4*>(shared)[0] = {values[0], values[1], values[2], values[3]};
  reinterpret_cast<float4*>(shared)[1] = {values[4], values[5], values[6], values[7]};
}

struct Visit {
  uint32_t down;
  uint32_t across;
  uint32_t strip;
  bool measure;

  FP8D_DEVICE int64_t row() const { return int64_t{down} * kTile; }
  FP8D_DEVICE int64_t col() const { return int64_t{across} * kTile; }
};

FP8D_DEVICE Visit Schedule(const CastTask& task, uint32_t block) {
  uint32_t tile = block;
  Visit visit{};
  if (task.strip_tiles != 0) {
    const uint32_t tiles = task.blocks / 2;
    const uint32_t paired = block - task.lag;
    if (block < task.lag) {
      visit.measure = true;
    } else if (paired < 2 * (tiles - task.lag)) {
      visit.measure = paired % 2 == 0;
      tile = paired / 2 + (visit.measure ? task.lag : 0);
    } else {
      tile = block - tiles;
    }
    visit.strip = tile / task.strip_tiles;
    // With a single strip, the L2 holds the tiles that were measured last.
    if (!visit.measure && task.strip_tiles == tiles) tile = tiles - 1 - tile;
  } else if (task.second_pass) {
    tile = task.blocks - 1 - tile;
  }
  uint32_t width = task.tiles_across;
  if (task.strip_across != 0) {
    tile -= visit.strip * task.strip_tiles;
    visit.across = visit.strip * task.strip_across;
    width = min(task.strip_across, width - visit.across);
  }
  visit.down = tile / width;
  visit.across += tile - visit.down * width;
  return visit;
}

FP8D_DEVICE void CountAsMeasured(const CastTask& task, Visit visit) {
  __syncthreads();
  if (threadIdx.x != 0) return;
  ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_device>(task.strip_counts[visit.strip])
      .fetch_add(1, ::cuda::memory_order_release);
}

FP8D_DEVICE void AwaitStrip(const CastTask& task, Visit visit) {
  if (threadIdx.x == 0) {
    const uint32_t tiles = min(task.strip_tiles, task.blocks / 2 - visit.strip * task.strip_tiles);
    const ::cuda::atomic_ref<uint32_t, ::cuda::thread_scope_device> count(
        task.strip_counts[visit.strip]);
    while (count.load(::cuda::memory_order_acquire) < tiles) __nanosleep(100);
  }
  __syncthreads();
}

// This thread's part of the tile.
template <bool kAligned>
FP8D_DEVICE Patch<kAligned> PatchOf(const Source& source, Visit visit) {
  return {source.rows, source.cols, visit.row() + threadIdx.x / kPatches * kVec,
          visit.col() + threadIdx.x % kPatches * kVec};
}

// Only a strip is marked to stay. Of a whole tensor, the L2 keeps more of the end if none of it is.
FP8D_DEVICE CachePolicy PolicyOf(const CastTask& task, Visit visit) {
  return CachePolicy::For(visit.measure && 2 * task.strip_tiles != task.blocks);
}

// The groups of one target within one tile.
class TileGroups {
 public:
  FP8D_DEVICE TileGroups(const CastTask& task, const Target& target, Visit visit, Shared& shared)
      : task_(task), target_(target), group_(target.layout.group), visit_(visit), shared_(shared) {}

  FP8D_DEVICE bool by_column() const { return group_.col_shift == 0; }
  FP8D_DEVICE bool by_line() const { return by_column() || group_.row_shift == 0; }
  FP8D_DEVICE bool spans_tiles() const { return group_.spans_rows() || group_.spans_cols(); }

  // Merges the tile's amaxes into those of the groups that it is part of.
  template <typename V>
  FP8D_DEVICE void Measure(const V (&patch)[kVec], float patch_amax) const {
    if (!by_line()) return MergeAmax(patch_amax, target_.tally, shared_.partials);
    ShareLineParts(patch);
    const int line = static_cast<int>(threadIdx.x);
    if (line < kTile && Exists(line, 0)) {
      AtomicMax(
          static_cast<float*>(target_.scratch) + (by_column() ? visit_.col() : visit_.row()) + line,
          LineAmax(line, 0, kPatches));
    }
  }

  // The scales of the patch's eight lines. This also writes the tile's part of the tables.
  template <typename V>
  FP8D_DEVICE Floats Scales(const V (&patch)[kVec], float patch_amax) const {
    if (by_line()) {
      if (!spans_tiles()) ShareLineParts(patch);
      return LineScales();
    }
    float scale;
    if (group_.is_tensor()) {
      scale = TensorScale(target_, threadIdx.x == 0 && visit_.down == 0 && visit_.across == 0);
      if (!target_.is_dynamic()) MergeAmax(patch_amax, target_.tally, shared_.partials);
    } else {
      scale =
          GroupScale(target_, target_.layout.Index(visit_.row(), visit_.col()),
                     MaxMagnitude(patch_amax, kBlockThreads, shared_.partials), threadIdx.x == 0);
    }
    return Generate([scale](int) { return scale; });
  }

 private:
  // This thread's first line, and its place along its lines.
  FP8D_DEVICE uint32_t first_line() const {
    return (by_column() ? threadIdx.x % kPatches : threadIdx.x / kPatches) * kVec;
  }
  FP8D_DEVICE uint32_t part() const {
    return by_column() ? threadIdx.x / kPatches : threadIdx.x % kPatches;
  }

  FP8D_DEVICE int64_t RowOf(int line, int along) const {
    return visit_.row() + (by_column() ? along : line);
  }
  FP8D_DEVICE int64_t ColOf(int line, int along) const {
    return visit_.col() + (by_column() ? line : along);
  }
  FP8D_DEVICE bool Exists(int line, int along) const {
    return RowOf(line, along) < task_.job.source.rows && ColOf(line, along) < task_.job.source.cols;
  }

  template <typename V>
  FP8D_DEVICE void ShareLineParts(const V (&patch)[kVec]) const {
    Floats amax;
    if (by_column()) {
      V max{};
#pragma unroll
      for (int i = 0; i < kVec * V::kWords; ++i) {
        uint32_t& word = max.words[i % V::kWords];
        word = V::template AbsMax<false>(word, patch[i / V::kWords].words[i % V::kWords]);
      }
      amax = Generate([&](int i) { return fabsf(max[i]); });
    } else {
      amax = Generate([&](int i) { return Amax(patch + i); });
    }
    Share(amax, shared_.line_parts[part()] + first_line());
    __syncthreads();
  }

  FP8D_DEVICE float LineAmax(int line, int first_part, int parts) const {
    float amax = 0;
#pragma unroll 4
    for (int i = 0; i < parts; ++i) amax = fmaxf(amax, shared_.line_parts[first_part + i][line]);
    return amax;
  }

  // One thread finds each group's scale, and all then read theirs.
  FP8D_DEVICE Floats LineScales() const {
    const int length_shift = min(by_column() ? group_.row_shift : group_.col_shift, 7);
    const int parts = (1 << length_shift) / kVec;
    for (int i = static_cast<int>(threadIdx.x); i < kTile * kTile >> length_shift;
         i += kBlockThreads) {
      const int line = i % kTile;
      const int along = i / kTile << length_shift;
      float scale = 1;
      if (Exists(line, along)) {
        const int64_t row = RowOf(line, along);
        const int64_t col = ColOf(line, along);
        const float amax =
            spans_tiles() ? __ldcg(static_cast<float*>(target_.scratch) + (by_column() ? col : row))
                          : LineAmax(line, along / kVec, parts);
        const bool writer = !spans_tiles() || (by_column() ? visit_.down : visit_.across) == 0;
        scale = GroupScale(target_, target_.layout.Index(row, col), amax, writer);
      }
      shared_.line_scales[i / kTile][line] = scale;
    }
    __syncthreads();
    const auto* own = reinterpret_cast<const uint4*>(
        shared_.line_scales[part() * kVec >> length_shift] + first_line());
    return {{own[0].x, own[0].y, own[0].z, own[0].w, own[1].x, own[1].y, own[1].z, own[1].w}};
  }

  const CastTask& task_;
  const Target& target_;
  const Group group_;
  const Visit visit_;
  Shared& shared_;
};

// Column i of the four rows a, b, c and d, for each i.
FP8D_DEVICE uint4 Transpose4x4(uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  const uint32_t ab_low = __byte_perm(a, b, 0x5140);
  const uint32_t ab_high = __byte_perm(a, b, 0x7362);
  const uint32_t cd_low = __byte_perm(c, d, 0x5140);
  const uint32_t cd_high = __byte_perm(c, d, 0x7362);
  return {__byte_perm(ab_low, cd_low, 0x5410), __byte_perm(ab_low, cd_low, 0x7632),
          __byte_perm(ab_high, cd_high, 0x5410), __byte_perm(ab_high, cd_high, 0x7632)};
}

// Transposes each patch in registers, and trades patches across the tile's diagonal through shared
// memory, so that 16 threads store 128 contiguous bytes. The XOR keeps the banks apart.
template <typename Where>
FP8D_DEVICE void StoreTransposed(const uint2 (&rows)[kVec], const Source& source, Visit visit,
                                 Rows<uint8_t> out, Shared& shared) {
  const uint32_t x = threadIdx.x % kPatches;
  const uint32_t y = threadIdx.x / kPatches;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const auto word = [&](int r) { return half == 0 ? rows[r].x : rows[r].y; };
    const uint4 top = Transpose4x4(word(0), word(1), word(2), word(3));
    const uint4 bottom = Transpose4x4(word(4), word(5), word(6), word(7));
    uint2(*lines)[kPatches] = shared.transposed + x * kVec + half * 4;
    lines[0][x ^ y] = {top.x, bottom.x};
    lines[1][x ^ y] = {top.y, bottom.y};
    lines[2][x ^ y] = {top.z, bottom.z};
    lines[3][x ^ y] = {top.w, bottom.w};
  }
  __syncthreads();
  uint2 columns[kVec];
#pragma unroll
  for (int i = 0; i < kVec; ++i) columns[i] = shared.transposed[y * kVec + i][x ^ y];
  Where(source.cols, source.rows, visit.col() + y * kVec, visit.row() + x * kVec)
      .StoreBytes(out, columns);
}

template <bool kAligned, typename V>
FP8D_DEVICE void CastTile(const CastTask& task, const Target& target, Visit visit,
                          const Patch<kAligned>& where, const V (&patch)[kVec], float patch_amax,
                          Shared& shared) {
  const TileGroups groups(task, target, visit, shared);
  const Floats scales = groups.Scales(patch, patch_amax);
  const Format format = target.rule.format;
  uint2 bytes[kVec];
  const auto cast = [&](auto scale) {
    if (!target.is_dynamic()) {
      CountClipped(patch, patch_amax * Amax(&scales), scale, format, target.tally);
    }
    CastVecs(patch, scale, format, bytes);
  };
  if (groups.by_column()) {
    cast([&](int, int col) { return scales[col]; });
  } else {
    cast([&](int row, int) { return scales[row]; });
  }
  if (target.data) where.StoreBytes(target.data, bytes);
  if (target.transposed) {
    StoreTransposed<Patch<kAligned>>(bytes, task.job.source, visit, target.transposed, shared);
  }
}

}  // namespace fp8d::cuda::tiles

#endif  // FP8D_KERNELS_CUDA_TILES_CUH_
