// The mean and deviation of each row, for norms whose rows no block holds whole. A warp takes a
// row.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/source.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads)
    FindMoments(const __grid_constant__ Batch<CastTask> batch) {
  constexpr int kStep = kWarp * kThreadElements;
  uint32_t block;
  const CastTask& task = FindTask(batch, block);
  const Source source = task.job.source;
  const int64_t row = int64_t{block} * (kBlockThreads / kWarp) + threadIdx.x / kWarp;
  if (row >= source.rows) return;

  // Sums are taken around the mean of the first step, so that a large mean cancels nothing.
  const bool centered = source.producer == Producer::kLayerNorm;
  float origin = 0;
  float sum = 0;
  float squares = 0;
  for (int64_t col = 0; col < source.cols; col += kStep) {
    const Footprint<kVecsPerThread, false> where(source, row, col + threadIdx.x % kWarp * kVec,
                                                 kWarp * kVec);
    Floats values[kVecsPerThread];
    LoadSum<kType, kAligned>(source, where, CachePolicy::For(true), /*store=*/true, values);
    if (centered && col == 0) {
#pragma unroll
      for (int i = 0; i < kThreadElements; ++i) origin += values[i / kVec][i % kVec];
      origin = Sum::OverWarp(origin) / static_cast<float>(min(CountFrom(0, source.cols), kStep));
    }
#pragma unroll
    for (int i = 0; i < kThreadElements; ++i) {
      const bool exists = (kAligned ? 0 : i % kVec) < where.Count(i / kVec);
      const float x = exists ? values[i / kVec][i % kVec] - origin : 0;
      sum += x;
      squares += x * x;
    }
  }
  const auto cols = static_cast<float>(source.cols);
  const float shift = centered ? Sum::OverWarp(sum) / cols : 0;
  const float variance = Sum::OverWarp(squares) / cols - shift * shift;
  if (threadIdx.x % kWarp == 0) {
    task.moments[row] = {origin + shift, rsqrtf((variance < 0 ? 0 : variance) + source.eps)};
  }
}

}  // namespace

const void* MomentsKernel(Variant variant) {
  return SwitchInput(
      variant, [](auto dtype, auto aligned) { return Address(FindMoments<dtype(), aligned()>); });
}

}  // namespace fp8d::cuda
