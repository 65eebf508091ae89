// Row-major casts whose groups lie along rows: tensor, row, 1x128 and mx, with any forward
// producer. A lone task with no target stores the producer's wide values instead.
//
// A run of threads holds a row in its registers, so a norm or a row's amax costs no second read.
// Where nothing needs the whole row, a wide one is cut into chunks that warps take on their own.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/source.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

// The sum of a row's values, and of their squares.
template <int kCount>
FP8D_DEVICE float2 RowSums(const Floats (&values)[kCount], bool centered, int row_threads,
                           float2 (&partials)[kWarp]) {
  float2 sums{};
#pragma unroll
  for (int i = 0; i < kCount * kVec; ++i) {
    sums.y += values[i / kVec][i % kVec] * values[i / kVec][i % kVec];
  }
  if (centered) {
#pragma unroll
    for (int i = 0; i < kCount * kVec; ++i) sums.x += values[i / kVec][i % kVec];
  }
  return SumPairs(sums, row_threads, partials);
}

template <typename Where, int kCount>
FP8D_DEVICE void Normalize(const Source& source, const Where& where, int row_threads,
                           Floats (&values)[kCount]) {
  __shared__ float2 partials[2][kWarp];
  const float share = __frcp_rn(static_cast<float>(static_cast<int>(source.cols)));
  where.Mask(values);
  float2 sums = RowSums(values, source.producer == Producer::kLayerNorm, row_threads, partials[0]);
  float mean = sums.x * share;
  // E[x^2] - E[x]^2 takes one reduction, but cancels where the mean dwarfs the deviation. Such
  // rows are centred and summed again.
  if (__any_sync(kAllLanes, mean * mean > 0.75f * sums.y * share)) [[unlikely]] {
    Assign(values, [&](int v, int i) { return values[v][i] - mean; });
    where.Mask(values);
    sums = RowSums(values, true, row_threads, partials[1]);
    mean = sums.x * share;
  }
  const float rstd = rsqrtf(sums.y * share - mean * mean + source.eps);
  const float shift = -mean * rstd;
  Assign(values, [&](int v, int i) { return __fmaf_rn(values[v][i], rstd, shift); });
}

// The scales of groups that 4 or 16 neighbouring threads hold, a vector each. The threads of a
// group share the work: each of the first kCount finds the scale of one of their kCount vectors.
template <typename V, typename Where, int kCount>
FP8D_DEVICE void SegmentScales(const Target& target, const Where& where, const V (&values)[kCount],
                               float (&scales)[kCount]) {
  static_assert(kCount == 1 || kCount == 4);
  const int threads = (1 << target.layout.group.col_shift) / kVec;
  const int member = static_cast<int>(threadIdx.x) & (threads - 1);
  const auto trade = [&](float even, float odd, int step) {
    const bool is_odd = (member & step) != 0;
    return fmaxf(is_odd ? odd : even, __shfl_xor_sync(kAllLanes, is_odd ? even : odd, step));
  };
  float amax = Amax(values);
  if constexpr (kCount == 4) {
    amax = trade(trade(amax, Amax(values + 1), 1), trade(Amax(values + 2), Amax(values + 3), 1), 2);
  }
  for (int step = kCount; step < threads; step *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, step));
  }
  const int own = member % kCount;
  const bool exists = where.Count(own) + member * kVec > 0;
  const float scale = exists ? GroupScale(target, target.layout.Index(where.row, where.Col(own)),
                                          amax, member < kCount)
                             : 1.0f;
#pragma unroll
  for (int v = 0; v < kCount; ++v)
    scales[v] = kCount == 1 ? scale : __shfl_sync(kAllLanes, scale, v, kCount);
}

template <DType kType, bool kAligned, Producer kProducer, bool kLone, int kCount = kVecsPerThread>
__global__ void __launch_bounds__(kMaxThreads)
    CastRows(const __grid_constant__ Batch<CastTask> batch) {
  __shared__ float partials[kWarp];
  uint32_t block;
  const CastTask& task = FindTask<kLone>(batch, block);
  const Source& source = task.job.source;
  const Target& target = task.job.target;
  if (task.second_pass) block = task.blocks - 1 - block;

  const int shift = task.row_threads_log2;
  const int row_threads = min(1 << shift, static_cast<int>(blockDim.x));
  const uint32_t member = threadIdx.x & ((1U << shift) - 1);
  const uint32_t run = block * max(blockDim.x >> shift, 1U) + (threadIdx.x >> shift);
  const uint32_t row = task.chunks == 1 ? run : run / task.chunks;
  const RowPart<kAligned, kCount> where(
      source.rows, source.cols, row,
      int64_t{run - row * task.chunks} * (row_threads * kCount * kVec) + member * kVec,
      row_threads * kVec);

  const bool measure = task.measure;
  const bool cast_follows = measure && target.has_payload();
  const CachePolicy policy = CachePolicy::For(cast_follows && block >= task.keep_from);
  Values<kType, kProducer> values[kCount];
  if constexpr (kProducer == Producer::kRmsNorm) {
    LoadSum<kType>(source, where, policy, /*store=*/!cast_follows, values);
    Normalize(source, where, row_threads, values);
    ApplyAffine<kType>(source, where, values);
    where.Mask(values);
  } else {
    Evaluate<kType, kProducer>(source, where, policy, values);
  }

  if constexpr (kProducer != Producer::kNone && kLone) {
    if (!target) return where.StoreWide(task.job.wide, task.job.wide_dtype, values);
  }

  Tally* const tally = target.tally;
  const float amax = Screen(values, cast_follows ? nullptr : tally);
  if (measure) return MergeAmax(amax, tally, partials);

  const Group group = target.layout.group;
  float scales[kCount];
  if (group.spans_cols()) {
    float scale = 1;
    if (group.spans_rows()) {
      scale = TensorScale(target, block == 0 && threadIdx.x == 0);
    } else if (const float row_amax = MaxMagnitude(amax, row_threads, partials);
               where.rows_left > 0) {
      scale = GroupScale(target, where.row * target.layout.down_stride, row_amax, member == 0);
    }
#pragma unroll
    for (float& each : scales) each = scale;
  } else {
    SegmentScales(target, where, values, scales);
  }

  const Format format = target.rule.format;
  const auto scale = [&](int v, int) { return scales[v]; };
  if (!target.is_dynamic()) {
    float max_scale = 0;
#pragma unroll
    for (const float each : scales) max_scale = fmaxf(max_scale, each);
    CountClipped(values, amax * max_scale, scale, format, tally);
  }
  uint2 bytes[kCount];
  CastVecs(values, scale, format, bytes);
  where.StoreBytes(target.data, bytes);
  if (group.is_tensor() && !task.second_pass) MergeAmax(amax, tally, partials);
}

}  // namespace

Functions RowsKernel(Variant variant) {
  return SwitchVariant(variant, [](auto dtype, auto aligned, auto producer) {
    return Twins(CastRows<dtype(), aligned(), producer(), false>,
                 CastRows<dtype(), aligned(), producer(), true>);
  });
}

Functions SmallRowsKernel(Variant variant) {
  return SwitchVariant(variant, [](auto dtype, auto, auto producer) {
    return Single(CastRows<dtype(), true, producer(), true, 1>);
  });
}

}  // namespace fp8d::cuda
