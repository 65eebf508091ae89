// The Moments of each row, for norms whose rows no block holds whole. A warp takes a row.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/source.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

template <DType kType, bool kAligned, bool kBackward>
__global__ void __launch_bounds__(kBlockThreads, kBackward ? 2 : 3)
    FindMoments(const __grid_constant__ Batch<CastTask> batch) {
  constexpr int kStep = kWarp * kThreadElements;
  uint32_t block;
  const Source& source = FindTask<kBackward>(batch, block).job.source;
  // From the last row up, so that the L2 holds the first rows when the tile kernel starts on them.
  const int64_t row =
      source.rows - 1 - (int64_t{block} * (kBlockThreads / kWarp) + threadIdx.x / kWarp);
  if (row < 0) return;

  // Sums are taken around the mean of the first step, so that a large mean cancels nothing.
  const bool centered = source.is_centered();
  const CachePolicy policy = CachePolicy::For(true);
  float origin = 0;
  float x_sum = 0;
  float xx_sum = 0;
  float g_sum = 0;
  float gx_sum = 0;
  for (int64_t col = 0; col < source.cols; col += kStep) {
    const RowPart<kAligned> where(source.rows, source.cols, row, col + threadIdx.x % kWarp * kVec,
                                  kWarp * kVec);
    Floats x[kVecsPerThread];
    Floats g[kVecsPerThread] = {};
    if constexpr (kBackward) {
      Vec<kType> input[kVecsPerThread];
      Vec<kType> gradient[kVecsPerThread];
      where.Load(source.input, policy, input);
      where.Load(source.second, policy, gradient);
      Assign(x, [&](int v, int i) { return input[v][i]; });
      Assign(g, [&](int v, int i) { return gradient[v][i]; });
      ApplyVector(source.weight, where, g, [](float value, float w) { return value * w; });
      where.Mask(g);
    } else {
      LoadSum<kType>(source, where, policy, /*store=*/true, x);
    }
    if (centered && col == 0) {
      where.Mask(x);
#pragma unroll
      for (int i = 0; i < kThreadElements; ++i) origin += x[i / kVec][i % kVec];
      origin = WarpSum(origin) / static_cast<float>(min(CountFrom(0, source.cols), kStep));
    }
    Assign(x, [&](int v, int i) { return x[v][i] - origin; });
    where.Mask(x);
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i) {
      const float value = x[i / kVec][i % kVec];
      x_sum += value;
      xx_sum += value * value;
      if constexpr (kBackward) {
        g_sum += g[i / kVec][i % kVec];
        gx_sum += g[i / kVec][i % kVec] * value;
      }
    }
  }
  const auto mean = [&](float sum) { return WarpSum(sum) / static_cast<float>(source.cols); };
  const float shift = centered ? mean(x_sum) : 0;
  const float variance = mean(xx_sum) - shift * shift;
  Moments moments{origin + shift, rsqrtf((variance < 0 ? 0 : variance) + source.eps)};
  if constexpr (kBackward) {
    moments.g_mean = centered ? mean(g_sum) : 0;
    moments.gy_mean = (mean(gx_sum) - shift * moments.g_mean) * moments.rstd;
  }
  if (threadIdx.x % kWarp == 0) source.moments[row] = moments;
}

}  // namespace

Functions MomentsKernel(Variant variant) {
  const bool backward = Source{.producer = variant.producer}.is_norm_backward();
  return SwitchInput(variant, [&](auto dtype, auto aligned) {
    return Single(backward ? FindMoments<dtype(), aligned(), true>
                           : FindMoments<dtype(), aligned(), false>);
  });
}

}  // namespace fp8d::cuda
