// What the threads of a block do together: find their task, and reduce.

#ifndef FP8D_KERNELS_CUDA_BLOCK_CUH_
#define FP8D_KERNELS_CUDA_BLOCK_CUH_

#include "kernels/cuda/fp8.cuh"

namespace fp8d::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// This block's task. `block` receives the block's number within it.
template <typename Task>
FP8D_DEVICE const Task& FindTask(const Batch<Task>& batch, uint32_t& block) {
  block = blockIdx.x;
#ifndef FP8D_LONE
  if (batch.tasks == nullptr) return batch.lone;
  int first = 0;
  for (int last = batch.count - 1; first < last;) {
    const int middle = (first + last) / 2;
    if (blockIdx.x < __ldg(batch.ends + middle)) {
      last = middle;
    } else {
      first = middle + 1;
      block = blockIdx.x - __ldg(batch.ends + middle);
    }
  }
  return batch.tasks[first];
#else
  return batch.lone;
#endif
}

struct Max {
  FP8D_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
  // For magnitudes only.
  static FP8D_DEVICE float OverWarp(float value) {
    return FloatOf(__reduce_max_sync(kAllLanes, BitsOf(value)));
  }
};

struct Sum {
  FP8D_DEVICE float operator()(float a, float b) const { return a + b; }
  static FP8D_DEVICE float OverWarp(float value) {
#pragma unroll
    for (int step = kWarp / 2; step > 0; step /= 2)
      value += __shfl_xor_sync(kAllLanes, value, step);
    return value;
  }
};

// Reduces over each run of `threads` threads and gives all of them the result. `threads` is a power
// of two, or the whole block. Every thread of the block calls it, with `partials` that no
// other thread may still be reading.
template <typename Op>
FP8D_DEVICE float Reduce(float value, int threads, float (&partials)[kWarp]) {
  if (threads < kWarp) {
    for (int step = threads / 2; step > 0; step /= 2) {
      value = Op()(value, __shfl_xor_sync(kAllLanes, value, step));
    }
    return value;
  }
  value = Op::OverWarp(value);
  if (threads == kWarp) return value;
  const uint32_t lane = threadIdx.x % kWarp;
  const uint32_t warp = threadIdx.x / kWarp;
  const uint32_t warps = threads / kWarp;
  if (lane == 0) partials[warp] = value;
  __syncthreads();
  const uint32_t first = threads == static_cast<int>(blockDim.x) ? 0 : warp & ~(warps - 1);
  return Op::OverWarp(lane < warps ? partials[first + lane] : 0.0f);
}

// Raises a tensor's amax to the block's, with one atomic. Every thread of the block calls it.
FP8D_DEVICE void MergeAmax(float thread_amax, Tally* tally, float (&partials)[kWarp]) {
  const float amax = Reduce<Max>(thread_amax, static_cast<int>(blockDim.x), partials);
  if (threadIdx.x == 0) AtomicMax(&tally->amax, amax);
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_BLOCK_CUH_
