// Casts by expert. A block takes a tile of 128 x 128, and each thread a patch of 8 x 8.
//
// Under one scale an expert there are two launches. The first finds the amaxes, and casts the
// experts that have a delayed scale. The second casts those that have none or whose scale did not
// fit, and closes the tallies.

#include <algorithm>

#include "kernels/cuda/grouped.h"
#include "kernels/cuda/grouped_source.cuh"

namespace fp8d::cuda {
namespace {

using tiles::kPatches;
using tiles::Shared;

// Enough to fill a GPU, and so few that a launch with nothing to do ends at once.
constexpr int64_t kLoopingBlocks = 1024;
// A token is read once for each of its experts. Gathering this many tiles across at a time keeps
// that part of all tokens in the L2.
constexpr uint32_t kGatherTiles = 4;

struct TileNumber {
  uint32_t band;
  uint32_t across;
};

FP8D_DEVICE TileNumber TileAt(const GroupedSource& source, uint32_t index) {
  auto width = static_cast<uint32_t>(source.tiles_across());
  uint32_t first = 0;
  if (source.producer == GroupedProducer::kGather) {
    const uint32_t panel_tiles = static_cast<uint32_t>(source.max_bands()) * kGatherTiles;
    first = index / panel_tiles * kGatherTiles;
    index %= panel_tiles;
    width = min(kGatherTiles, width - first);
  }
  return {index / width, first + index % width};
}

FP8D_DEVICE BandPatch PatchAt(const GroupedSource& source, uint32_t index) {
  const TileNumber tile = TileAt(source, index);
  return {source, tile.band, tile.across};
}

FP8D_DEVICE void StoreDirect(const GroupedCastJob& job, const BandPatch& patch,
                             const uint2 (&bytes)[kVec]) {
  if (job.data == nullptr) return;
  uint8_t* to = job.data + patch.Row(0) * job.source.cols + patch.col;
#pragma unroll
  for (int v = 0; v < kVec; ++v) {
    if (patch.Count(v) > 0) __stcs(reinterpret_cast<uint2*>(to + v * job.source.cols), bytes[v]);
  }
}

FP8D_DEVICE void StoreTransposed(const GroupedCastJob& job, const BandPatch& patch,
                                 const uint2 (&bytes)[kVec], Shared& shared) {
  if (job.transposed == nullptr) return;
  const int64_t cols = job.source.cols;
  tiles::StoreTransposed<tiles::Patch<true>>(
      bytes, {.rows = kBand, .cols = cols}, {.across = patch.across},
      {job.transposed + patch.band * cols * kBand, kBand}, shared);
}

// With a scale of 0 it only measures. Unless `tally` is null, it gets the amax and the counts.
template <typename Reader>
FP8D_DEVICE void CastTile(const GroupedCastJob& job, const BandPatch& patch, float scale,
                          Tally* tally, Shared& shared) {
  uint2 bytes[kVec];
  float amax = 0;
  const auto scales = [scale](int, int) { return scale; };
  Reader::Read(job.source, patch, [&](int v, typename Reader::Values vector) {
    typename Reader::Values values[] = {vector};
    const float found = Screen(values, tally);
    amax = fmaxf(amax, found);
    if (tally != nullptr) CountClipped(values, found * scale, scales, job.rule.format, tally);
    uint2 result[1];
    CastVecs(values, scales, job.rule.format, result);
    bytes[v] = result[0];
  });
  if (scale != 0) {
    StoreDirect(job, patch, bytes);
    StoreTransposed(job, patch, bytes, shared);
  }
  if (tally != nullptr) MergeAmax(amax, tally, shared.partials);
}

template <typename Reader>
__global__ void __launch_bounds__(kBlockThreads, Reader::kBlocksPerSm)
    CastByExpert(const __grid_constant__ GroupedCastJob job) {
  __shared__ Shared shared;
  const BandPatch patch = PatchAt(job.source, blockIdx.x);
  if (patch.rows.rows == 0) return;
  const int32_t expert = patch.rows.expert;
  Tally* tally = job.tallies + expert;
  __builtin_assume(tally != nullptr);
  CastTile<Reader>(job, patch, job.Delayed(expert).scale, tally, shared);
}

// The launch's first threads each take an expert. Other blocks read only the amaxes meanwhile.
FP8D_DEVICE void CloseTallies(const GroupedCastJob& job) {
  for (auto expert = static_cast<int32_t>(blockIdx.x * kBlockThreads + threadIdx.x);
       expert < job.source.routing.experts;
       expert += static_cast<int32_t>(gridDim.x * kBlockThreads)) {
    Tally& tally = job.tallies[expert];
    const float delayed = job.Delayed(expert).scale;
    const bool by_expert = job.scales == GroupedScales::kExpert;
    const bool recast = by_expert && job.NeedsRecast(expert);
    if (by_expert) {
      const float scale = recast ? ScaleFromAmax(tally.amax, job.rule) : delayed;
      job.scale_inv[expert] = InverseScale(scale);
      if (job.used != nullptr) job.used[expert] = {scale, tally.amax};
    }
    Totals* totals = job.totals ? &job.totals[expert] : nullptr;
    CloseTally({.totals = totals, .records = job.records}, tally, recast, delayed != 0);
    if (totals != nullptr) {
      AtomicAdd(&totals->elements, job.source.SegmentOf(expert).rows * job.source.cols);
    }
  }
}

FP8D_DEVICE bool IsAnyRecastDue(const GroupedCastJob& job) {
  bool is_due = false;
  for (auto e = static_cast<int32_t>(threadIdx.x); e < job.source.routing.experts;
       e += kBlockThreads) {
    is_due |= job.NeedsRecast(e) && job.source.SegmentOf(e).rows > 0;
  }
  return __syncthreads_or(is_due) != 0;
}

__global__ void OnlyCloseTallies(const __grid_constant__ GroupedCastJob job) { CloseTallies(job); }

template <typename Reader>
__global__ void __launch_bounds__(kBlockThreads, Reader::kBlocksPerSm)
    RecastByExpert(const __grid_constant__ GroupedCastJob job) {
  __shared__ Shared shared;
  CloseTallies(job);
  const GroupedSource& source = job.source;
  if (job.stored && !IsAnyRecastDue(job)) return;
  const auto tiles = static_cast<uint32_t>(source.max_bands() * source.tiles_across());
  // Each lane looks at one of the block's next tiles.
  for (uint32_t first = blockIdx.x; first < tiles; first += kWarp * gridDim.x) {
    const uint32_t own = first + threadIdx.x % kWarp * gridDim.x;
    const BandRows rows = own < tiles ? source.BandAt(TileAt(source, own).band) : BandRows{};
    uint32_t due = __ballot_sync(kAllLanes, rows.rows > 0 && job.NeedsRecast(rows.expert));
#pragma unroll 1
    for (; due != 0; due &= due - 1) {
      const BandPatch patch =
          PatchAt(source, first + (__ffs(static_cast<int>(due)) - 1) * gridDim.x);
      const float scale = ScaleFromAmax(job.tallies[patch.rows.expert].amax, job.rule);
      CastTile<Reader>(job, patch, scale, nullptr, shared);
      __syncthreads();
    }
  }
}

// The scales of the patch's eight rows, or columns, from its part of their amaxes.
template <bool kByColumn>
FP8D_DEVICE Floats StripScales(const GroupedCastJob& job, const BandPatch& patch,
                               const Floats& amaxes, Shared& shared) {
  const uint32_t x = threadIdx.x % kPatches;
  const uint32_t y = threadIdx.x / kPatches;
  const uint32_t first = (kByColumn ? x : y) * kVec;
  float* scales = shared.line_scales[kByColumn];
  tiles::Share(amaxes, shared.line_parts[kByColumn ? y : x] + first);
  __syncthreads();
  if (const auto line = static_cast<int>(threadIdx.x); line < kTile) {
    float amax = 0;
#pragma unroll
    for (const float* parts : shared.line_parts) amax = fmaxf(amax, parts[line]);
    scales[line] = ScaleFromAmax(amax, job.rule);
    WriteEntry(kByColumn ? job.transposed_scale_inv : job.scale_inv,
               job.ScaleIndex(0, patch.band, patch.across, line), InverseScale(scales[line]));
  }
  __syncthreads();
  return Generate([&](int i) { return scales[first + i]; });
}

template <typename Reader>
__global__ void __launch_bounds__(kBlockThreads, Reader::kBlocksPerSm == 4 ? 3 : 2)
    CastByBlock(const __grid_constant__ GroupedCastJob job) {
  using Values = typename Reader::Values;
  __shared__ Shared shared;
  const BandPatch patch = PatchAt(job.source, blockIdx.x);
  if (patch.rows.rows == 0) return;
  Values values[kVec];
  Reader::Read(job.source, patch, [&](int v, Values vector) { values[v] = vector; });
  const float amax = Screen(values, job.tallies + patch.rows.expert);

  const bool by_strip = job.scales == GroupedScales::kStrip;
  Floats scales;
  if (by_strip) {
    scales =
        StripScales<false>(job, patch, Generate([&](int v) { return Amax(values + v); }), shared);
  } else {
    const float scale = ScaleFromAmax(MaxMagnitude(amax, kBlockThreads, shared.partials), job.rule);
    if (threadIdx.x == 0) {
      job.scale_inv[job.ScaleIndex(0, patch.band, patch.across, 0)] = InverseScale(scale);
    }
    scales = Generate([scale](int) { return scale; });
  }
  uint2 bytes[kVec];
  CastVecsTo<Format::kE4M3>(values, [&](int v, int) { return scales[v]; }, bytes);
  StoreDirect(job, patch, bytes);
  if (by_strip && job.transposed != nullptr) {
    Values max{};
#pragma unroll
    for (int i = 0; i < kVec * Values::kWords; ++i) {
      uint32_t& word = max.words[i % Values::kWords];
      word = Values::template AbsMax<false>(word,
                                            values[i / Values::kWords].words[i % Values::kWords]);
    }
    scales = StripScales<true>(job, patch, Generate([&](int i) { return fabsf(max[i]); }), shared);
    CastVecsTo<Format::kE4M3>(values, [&](int, int i) { return scales[i]; }, bytes);
  }
  StoreTransposed(job, patch, bytes, shared);
}

__global__ void __launch_bounds__(kBlockThreads)
    TransposeStack(const __grid_constant__ GroupedCastJob job) {
  __shared__ Shared shared;
  const BandPatch patch = PatchAt(job.source, blockIdx.x);
  if (patch.rows.rows == 0) return;
  const auto* from = static_cast<const uint8_t*>(job.source.input) + patch.col;
  uint2 bytes[kVec] = {};
#pragma unroll
  for (int v = 0; v < kVec; ++v) {
    if (patch.Count(v) == 0) continue;
    bytes[v] = __ldcs(reinterpret_cast<const uint2*>(from + patch.Row(v) * job.source.cols));
  }
  StoreTransposed(job, patch, bytes, shared);
}

__device__ __noinline__ ErrorSums AddErrors(ErrorSums sums, Floats values, float scale,
                                            Format format) {
#pragma unroll
  for (int i = 0; i < kVec; ++i) sums.Add(values[i], scale, format);
  return sums;
}

template <typename T>
FP8D_DEVICE T SumOfWarp(T value) {
  for (int step = kWarp / 2; step > 0; step /= 2) value += __shfl_xor_sync(kAllLanes, value, step);
  return value;
}

template <typename Reader>
__global__ void __launch_bounds__(kBlockThreads)
    SampleTiles(const __grid_constant__ GroupedSampleJob job) {
  const GroupedCastJob& cast = job.cast;
  const auto expert = static_cast<int32_t>(blockIdx.x / job.tiles());
  const Segment segment = cast.source.SegmentOf(expert);
  if (segment.rows == 0) return;
  const BandPatch patch(cast.source, segment.first_band,
                        static_cast<uint32_t>(job.Across(blockIdx.x % job.tiles())));
  ErrorSums sums{};
  float amax = cast.tallies[expert].amax;
  Reader::Read(cast.source, patch, [&](int v, typename Reader::Values vector) {
    if (patch.Count(v) == 0) return;
    Floats values[] = {Generate([&](int i) { return vector[i]; })};
    amax = fmaxf(amax, Screen(values, nullptr));
    const int64_t entry =
        cast.ScaleIndex(expert, patch.band, patch.across, patch.row_in_band() + v);
    sums = AddErrors(sums, values[0], 1 / cast.scale_inv[entry], cast.rule.format);
  });
  sums = {SumOfWarp(sums.signal), SumOfWarp(sums.noise), SumOfWarp(sums.flushed),
          SumOfWarp(sums.count)};
  amax = FloatOf(__reduce_max_sync(kAllLanes, BitsOf(amax)));
  if (threadIdx.x % kWarp != 0) return;
  ErrorSums& total = job.errors[expert];
  atomicAdd(&total.signal, sums.signal);
  atomicAdd(&total.noise, sums.noise);
  AtomicAdd(&total.flushed, sums.flushed);
  AtomicAdd(&total.count, sums.count);
  AtomicMax(&job.amaxes[expert], amax);
}

__global__ void RecordAmaxes(const __grid_constant__ RecordAmaxesJob job) {
  AtomicMax(&job.totals[threadIdx.x].tally.amax, job.used[threadIdx.x].amax);
}

}  // namespace

cudaError_t LaunchGrouped(const GroupedCastJob& job, cudaStream_t stream) {
  const int64_t tiles = job.source.max_bands() * job.source.tiles_across();
  if (!IsWide(job.source.dtype)) {
    return LaunchKernel(TransposeStack, tiles, kBlockThreads, job, stream);
  }
  return SwitchReader(job.source, [&]<typename Reader>(Reader) {
    const bool by_expert = job.scales == GroupedScales::kExpert;
    const cudaError_t error = LaunchKernel(by_expert ? CastByExpert<Reader> : CastByBlock<Reader>,
                                           tiles, kBlockThreads, job, stream);
    if (error != cudaSuccess) return error;
    if (!by_expert) {
      return job.totals ? LaunchKernel(OnlyCloseTallies, 1, kBlockThreads, job, stream) : error;
    }
    GroupedCastJob again = job;
    again.source.weight_gradient_parts = nullptr;
    return LaunchKernel(RecastByExpert<Reader>,
                        job.stored ? std::min(tiles, kLoopingBlocks) : tiles, kBlockThreads, again,
                        stream);
  });
}

cudaError_t LaunchGrouped(const GroupedSampleJob& job, cudaStream_t stream) {
  GroupedSampleJob sample = job;
  GroupedSource& source = sample.cast.source;
  source.weight_gradient_parts = nullptr;
  return SwitchReader(source, [&]<typename Reader>(Reader) {
    return LaunchKernel(SampleTiles<Reader>, source.routing.experts * job.tiles(), kBlockThreads,
                        sample, stream);
  });
}

cudaError_t LaunchGrouped(const RecordAmaxesJob& job, cudaStream_t stream) {
  return LaunchKernel(RecordAmaxes, 1, job.experts, job, stream);
}

}  // namespace fp8d::cuda
