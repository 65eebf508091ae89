// Amax and tensor-scaled casts of contiguous tensors.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/footprint.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

template <DType kType, bool kAligned, bool kMeasure, bool kLone>
__global__ void __launch_bounds__(kBlockThreads)
    CastFlat(const __grid_constant__ Batch<FlatTask> batch) {
  __shared__ float partials[kWarp];
  uint32_t block;
  const FlatTask& task = FindTask<kLone>(batch, block);
  const Target target{.rule = task.rule,
                      .tensor_scale = task.tensor_scale,
                      .scale = task.scale,
                      .scale_inv = task.scale_inv,
                      .tally = task.tally};
  const bool second_pass = !kMeasure && task.second_pass;
  if (second_pass) block = task.blocks - 1 - block;

  const RowPart<kAligned> where(
      1, task.count, 0, int64_t{block} * (kBlockThreads * kThreadElements) + threadIdx.x * kVec,
      kBlockThreads * kVec);
  uint8_t* const out = task.data;
  Tally* const tally = target.tally;
  const bool cast_follows = kMeasure && out != nullptr;
  Vec<kType> values[kVecsPerThread];
  where.Load({task.input, 0}, CachePolicy::For(false), values);

  if constexpr (kMeasure) {
    where.Mask(values);
    MergeAmax(Screen(values, cast_follows ? nullptr : tally), tally, partials);
  } else {
    const Format format = target.rule.format;
    const float scale = TensorScale(target, block == 0 && threadIdx.x == 0);
    const auto scales = [scale](int, int) { return scale; };
    where.Mask(values);
    const float amax = Screen(values, tally);
    CountClipped(values, amax * scale, scales, format, tally);
    uint2 bytes[kVecsPerThread];
    CastVecs(values, scales, format, bytes);
    where.StoreBytes({out, 0}, bytes);
    if (!second_pass) MergeAmax(amax, tally, partials);
  }
}

}  // namespace

Functions FlatKernel(Variant variant, bool measure) {
  return SwitchInput(variant, [&](auto dtype, auto aligned) {
    return measure ? Twins(CastFlat<dtype(), aligned(), true, false>,
                           CastFlat<dtype(), aligned(), true, true>)
                   : Twins(CastFlat<dtype(), aligned(), false, false>,
                           CastFlat<dtype(), aligned(), false, true>);
  });
}

}  // namespace fp8d::cuda
