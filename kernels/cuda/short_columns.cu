// Groups of 128 x 1 for a small, lone bf16 task. A block takes 32 of them, and a thread one vector,
// so that many SMs share the work and each thread has little.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/footprint.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

constexpr int kRowThreads = kWarp / kVec;
constexpr int kWarps = kTile * kRowThreads / kWarp;

__global__ void __launch_bounds__(kWarps* kWarp)
    CastShortColumns(const __grid_constant__ Batch<CastTask> batch) {
  using Bf16s = Vec<DType::kBf16>;
  __shared__ alignas(16) uint16_t partials[kWarps][kWarp];
  const CastTask& task = batch.lone;
  const Target& target = task.job.target;
  const uint32_t lane = threadIdx.x % kWarp;
  const uint32_t first_row = blockIdx.x / task.tiles_across * kTile;
  const uint32_t first_col = blockIdx.x % task.tiles_across * kWarp;
  const uint32_t own_col = lane % kRowThreads * kVec;
  const WholeRowPart<1> where(0, 0, first_row + threadIdx.x / kRowThreads, first_col + own_col);
  Bf16s values[1];
  where.Load(task.job.source.input, CachePolicy::For(false), values);
  if (!BeginCast(task, blockIdx.x)) return;
  Screen(values, task.audit.nonfinite);

  Bf16s max;
#pragma unroll
  for (int i = 0; i < Bf16s::kWords; ++i) {
    uint32_t& word = max.words[i] = Bf16s::AbsMax<false>(0, values[0].words[i]);
#pragma unroll
    for (int step = kRowThreads; step < kWarp; step *= 2) {
      word = Bf16s::AbsMax<false>(word, __shfl_xor_sync(kAllLanes, word, step));
    }
  }
  if (lane < kRowThreads) memcpy(&partials[threadIdx.x / kWarp][own_col], &max, sizeof max);
  __syncthreads();

  // Each lane finds one column's scale.
  float amax = 0;
#pragma unroll
  for (const auto& partial : partials) amax = fmaxf(amax, fabsf(Bf16ToFloat(partial[lane])));
  const float scale = GroupScale(target, target.layout.Index(first_row, first_col + lane), amax,
                                 threadIdx.x < kWarp);
  const Floats scales = Generate([&](int i) { return __shfl_sync(kAllLanes, scale, own_col + i); });
  uint2 bytes[1];
  CastVecs(values, [&](int, int i) { return scales[i]; }, target.rule.format, bytes);
  where.StoreBytes(target.data, bytes);
}

}  // namespace

Functions ShortColumnsKernel() { return Single(CastShortColumns); }

}  // namespace fp8d::cuda
