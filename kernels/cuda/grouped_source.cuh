// Evaluates a GroupedSource on a tile. Each reader calls take(v, values) for the eight rows of this
// thread's patch, with zeros for what lies outside the matrix.

#ifndef FP8D_KERNELS_CUDA_GROUPED_SOURCE_CUH_
#define FP8D_KERNELS_CUDA_GROUPED_SOURCE_CUH_

#include "kernels/cuda/tiles.cuh"
#include "kernels/grouped.h"

namespace fp8d::cuda {

static_assert(kBand == kTile);

// A tile, and this thread's patch of it.
struct BandPatch {
  FP8D_DEVICE BandPatch(const GroupedSource& source, uint32_t band_number, uint32_t across_number)
      : band(band_number),
        across(across_number),
        rows(source.BandAt(band)),
        col(static_cast<int>(across * kTile + threadIdx.x % tiles::kPatches * kVec)),
        rows_left(col < source.cols ? rows.rows - row_in_band() : 0) {}

  static FP8D_DEVICE int row_in_band() {
    return static_cast<int>(threadIdx.x / tiles::kPatches * kVec);
  }
  FP8D_DEVICE int64_t Row(int v) const { return rows.first + row_in_band() + v; }
  FP8D_DEVICE int Count(int v) const { return v < rows_left ? kVec : 0; }
  FP8D_DEVICE Route RouteOf(const GroupedSource& source, int v) const {
    return v < rows_left ? source.routing.routes()[Row(v)] : Route{};
  }

  uint32_t band;
  uint32_t across;
  BandRows rows;
  int col;
  int rows_left;
};

// kStack and kGather.
template <DType kType>
struct CopyReader {
  using Values = Vec<kType>;
  static constexpr int kBlocksPerSm = kType == DType::kFp32 ? 2 : 4;

  template <typename Take>
  static FP8D_DEVICE void Read(const GroupedSource& source, const BandPatch& patch, Take take) {
    const CachePolicy policy = CachePolicy::For(!source.is_stack());
    Values values[kVec];
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      const int64_t row = source.is_stack() ? patch.Row(v) : patch.RouteOf(source, v).token;
      values[v] =
          Load<kType, true>(source.input, row * source.cols + patch.col, patch.Count(v), policy);
    }
#pragma unroll
    for (int v = 0; v < kVec; ++v) take(v, values[v]);
  }
};

// Not inlined: the exact GELU is long, and a patch has 64 elements.
static __device__ __noinline__ Gate AnyGate(Activation activation, float x) {
  return GateOf(activation, x);
}

template <bool kIsSilu>
FP8D_DEVICE Gate GateAt(Activation activation, float x) {
  return kIsSilu ? GateOf(Activation::kSilu, x) : AnyGate(activation, x);
}

template <bool kIsSilu>
struct GateReader {
  using Values = Floats;
  static constexpr int kBlocksPerSm = 2;

  template <typename Take>
  static FP8D_DEVICE void Read(const GroupedSource& source, const BandPatch& patch, Take take) {
    const CachePolicy policy = CachePolicy::For(false);
    Vec<DType::kBf16> gate[kVec];
    Vec<DType::kBf16> up[kVec];
    float weights[kVec];
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      const int64_t index = patch.Row(v) * 2 * source.cols + patch.col;
      gate[v] = Load<DType::kBf16, true>(source.input, index, patch.Count(v), policy);
      up[v] = Load<DType::kBf16, true>(source.input, index + source.cols, patch.Count(v), policy);
      weights[v] = patch.RouteOf(source, v).weight;
    }
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      take(v, Generate([&](int i) {
             const float x = gate[v][i];
             return weights[v] * up[v][i] * (x * GateAt<kIsSilu>(source.activation, x).value);
           }));
    }
  }
};

// The tiles of the `up` half come soon after those of the gate half, and find their two in the L2.
template <bool kIsSilu>
struct GateBackwardReader {
  using Values = Floats;
  static constexpr int kBlocksPerSm = 2;

  template <typename Take>
  static FP8D_DEVICE void Read(const GroupedSource& source, const BandPatch& patch, Take take) {
    const int64_t half = source.cols / 2;
    if (patch.across * kTile < half) {
      ReadHalf<true>(source, patch, half, take);
    } else {
      ReadHalf<false>(source, patch, half, take);
    }
  }

 private:
  // A tile that has columns of the gate may have some of `up` too.
  template <bool kHasGate, typename Take>
  static FP8D_DEVICE void ReadHalf(const GroupedSource& source, const BandPatch& patch,
                                   int64_t half, Take take) {
    // The rows that the registers hold at once.
    constexpr int kAhead = kHasGate ? 5 : kVec;
    const bool of_gate = kHasGate && patch.col < half;
    const int64_t col = of_gate ? patch.col : patch.col - half;
    const CachePolicy shared = CachePolicy::For(kHasGate);
    Vec<DType::kBf16> gate[kVec];
    Vec<DType::kBf16> gradient[kVec];
    Vec<DType::kBf16> up[kVec];
    float weights[kVec];
    const auto load = [&](int v) {
      const int64_t row = patch.Row(v) * half;
      gate[v] = Load<DType::kBf16, true>(source.input, 2 * row + col, patch.Count(v), shared);
      gradient[v] = Load<DType::kBf16, true>(source.gradient, row + col, patch.Count(v), shared);
      weights[v] = patch.RouteOf(source, v).weight;
      if constexpr (kHasGate) {
        up[v] = Load<DType::kBf16, true>(source.input, 2 * row + half + col,
                                         of_gate ? patch.Count(v) : 0, CachePolicy::For(false));
      }
    };
#pragma unroll
    for (int v = 0; v < kAhead; ++v) load(v);
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      float part = 0;
      take(v, Generate([&](int i) {
             const float x = gate[v][i];
             const Gate f = GateAt<kIsSilu>(source.activation, x);
             const float activated = x * f.value;
             if (!of_gate) return weights[v] * gradient[v][i] * activated;
             const float g_up = gradient[v][i] * up[v][i];
             part += g_up * activated;
             return weights[v] * g_up * (f.value + x * f.slope);
           }));
      if (v + kAhead < kVec) load(v + kAhead);
      if (!kHasGate || source.weight_gradient_parts == nullptr) continue;
      part = WarpSum(part, tiles::kPatches);
      const int64_t tile = patch.band * CeilDiv(half, kTile) + patch.across;
      if (threadIdx.x % tiles::kPatches == 0) {
        source.weight_gradient_parts[tile * kTile + patch.row_in_band() + v] = part;
      }
    }
  }
};

// Returns choose(a reader for the source).
template <typename Choose>
auto SwitchReader(const GroupedSource& source, Choose choose) {
  const bool is_silu = source.activation == Activation::kSilu;
  if (source.producer == GroupedProducer::kGate) {
    return is_silu ? choose(GateReader<true>()) : choose(GateReader<false>());
  }
  if (source.producer == GroupedProducer::kGateBackward) {
    return is_silu ? choose(GateBackwardReader<true>()) : choose(GateBackwardReader<false>());
  }
  if (source.dtype == DType::kFp32) return choose(CopyReader<DType::kFp32>());
  return source.dtype == DType::kFp16 ? choose(CopyReader<DType::kFp16>())
                                      : choose(CopyReader<DType::kBf16>());
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_GROUPED_SOURCE_CUH_
