// Amax and tensor-scaled casts of contiguous tensors.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/footprint.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

FP8D_DEVICE Target TargetOf(const FlatTask& task) {
  return {.rule = task.rule,
          .tensor_scale = task.tensor_scale,
          .stored = task.stored,
          .scale = task.scale,
          .scale_inv = task.scale_inv,
          .tally = task.tally};
}

template <DType kType, bool kAligned, bool kMeasure>
FP8D_DEVICE void CastFlatBlock(const FlatTask& task, uint32_t block) {
  __shared__ float partials[kWarp];
  const Target target = TargetOf(task);
  const bool second_pass = !kMeasure && task.second_pass;
  if (second_pass) block = task.blocks - 1 - block;

  const RowPart<kAligned> where(
      1, task.count, 0, int64_t{block} * (kBlockThreads * kThreadElements) + threadIdx.x * kVec,
      kBlockThreads * kVec);
  uint8_t* const out = task.data;
  Tally* const tally = target.tally;
  Vec<kType> values[kVecsPerThread];
  where.Load({task.input, 0}, CachePolicy::For(false), values);

  if constexpr (kMeasure) {
    where.Mask(values);
    MergeAmax(Screen(values, task.audit.nonfinite), tally, partials);
  } else {
    const Format format = target.rule.format;
    const float scale = TensorScale(target, block == 0 && threadIdx.x == 0);
    const auto scales = [scale](int, int) { return scale; };
    where.Mask(values);
    const float amax = Screen(values, task.audit.nonfinite);
    CountClipped(values, amax * scale, scales, format, tally);
    uint2 bytes[kVecsPerThread];
    CastVecs(values, scales, format, bytes);
    where.StoreBytes({out, 0}, bytes);
    if (!second_pass) MergeAmax(amax, tally, partials);
  }
}

template <DType kType, bool kAligned, bool kMeasure, bool kLone>
__global__ void __launch_bounds__(kBlockThreads)
    CastFlat(const __grid_constant__ Batch<FlatTask> batch) {
  uint32_t block;
  const FlatTask& task = FindTask<kLone>(batch, block);
  if (kMeasure || BeginCast(task.audit, TargetOf(task), task.count, block)) {
    CastFlatBlock<kType, kAligned, kMeasure>(task, block);
  }
}

template <DType kType, bool kAligned>
__global__ void __launch_bounds__(kBlockThreads)
    CastFlatLooping(const __grid_constant__ Batch<FlatTask> batch) {
  const FlatTask& task = batch.lone;
  if (!BeginCast(task.audit, TargetOf(task), task.count, blockIdx.x)) return;
  for (uint32_t block = blockIdx.x; block < task.blocks; block += gridDim.x) {
    CastFlatBlock<kType, kAligned, false>(task, block);
    __syncthreads();  // The next round uses the same shared memory.
  }
}

}  // namespace

Functions FlatKernel(Variant variant, Pass pass) {
  return SwitchInput(variant, [&](auto dtype, auto aligned) {
    if (pass == Pass::kMeasure) {
      return Twins(CastFlat<dtype(), aligned(), true, false>,
                   CastFlat<dtype(), aligned(), true, true>);
    }
    constexpr auto kBatch = CastFlat<dtype(), aligned(), false, false>;
    return pass == Pass::kCast ? Twins(kBatch, CastFlat<dtype(), aligned(), false, true>)
                               : Looping(Twins(kBatch, CastFlatLooping<dtype(), aligned()>));
  });
}

// A full GPU would first read megabytes and then write them, using one direction of the bus at a
// time. These few blocks keep both directions busy.
Functions FlatBusKernel(Variant variant) {
  return SwitchInput(variant, [](auto dtype, auto aligned) {
    return Looping(
        Twins(CastFlat<dtype(), aligned(), false, false>, CastFlatLooping<dtype(), aligned()>),
        /*max_blocks=*/32);
  });
}

}  // namespace fp8d::cuda
