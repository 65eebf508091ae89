// Row-major casts whose groups lie along rows: tensor, row, 1x128 and mx, with any producer.
//
// A run of threads holds a row in its registers, so a norm or a row's amax costs no second read.
// Where nothing needs the whole row, a wide one is cut into chunks that blocks take on their own.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/source.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

using RowPart = Footprint<kVecsPerThread, false>;

template <typename Term>
FP8D_DEVICE float SumOf(const Floats (&values)[kVecsPerThread], Term term) {
  float sums[2] = {};
#pragma unroll
  for (int i = 0; i < kThreadElements; ++i) sums[i % 2] += term(values[i / kVec][i % kVec]);
  return sums[0] + sums[1];
}

template <bool kAligned>
FP8D_DEVICE void Normalize(const Source& source, const RowPart& where, int row_threads,
                           Floats (&values)[kVecsPerThread]) {
  __shared__ float partials[2][kWarp];
  const auto cols = static_cast<float>(static_cast<int>(source.cols));
  if (source.producer == Producer::kLayerNorm) {
    const float mean =
        Reduce<Sum>(SumOf(values, [](float x) { return x; }), row_threads, partials[0]) / cols;
#pragma unroll
    for (Floats& vec : values) vec = Generate([&](int i) { return vec[i] - mean; });
    if (where.Count(kVecsPerThread - 1) < kVec) {
#pragma unroll
      for (int v = 0; v < kVecsPerThread; ++v) values[v].Truncate(where.Count(v));
    }
  }
  const float squares =
      Reduce<Sum>(SumOf(values, [](float x) { return x * x; }), row_threads, partials[1]);
  const float rstd = rsqrtf(squares / cols + source.eps);
#pragma unroll
  for (Floats& vec : values) vec = Generate([&](int i) { return vec[i] * rstd; });
  ApplyAffine<kAligned>(source, where, values);
}

// The scales of groups that 4 or 16 neighbouring threads hold, a vector each. The threads of a
// group share the work: each of its first four finds the scale of one of their four vectors.
template <typename V>
FP8D_DEVICE void SegmentScales(const Target& target, const RowPart& where,
                               const V (&values)[kVecsPerThread], float (&scales)[kVecsPerThread]) {
  static_assert(kVecsPerThread == 4);
  const int threads = (1 << target.layout.group.col_shift) / kVec;
  const int member = static_cast<int>(threadIdx.x) & (threads - 1);
  const auto trade = [&](float even, float odd, int step) {
    const bool is_odd = (member & step) != 0;
    return fmaxf(is_odd ? odd : even, __shfl_xor_sync(kAllLanes, is_odd ? even : odd, step));
  };
  float amax = trade(trade(Amax(values), Amax(values + 1), 1),
                     trade(Amax(values + 2), Amax(values + 3), 1), 2);
  for (int step = 4; step < threads; step *= 2) {
    amax = fmaxf(amax, __shfl_xor_sync(kAllLanes, amax, step));
  }
  const int own = member % 4;
  const bool exists = where.rows_left > 0 && where.Count(own) + member * kVec > 0;
  const float scale =
      exists ? GroupScale(target, target.layout.Index(where.row, where.Col(own)), amax, member < 4)
             : 1.0f;
#pragma unroll
  for (int v = 0; v < kVecsPerThread; ++v) scales[v] = __shfl_sync(kAllLanes, scale, v, 4);
}

template <DType kType, bool kAligned, Producer kProducer>
__global__ void __launch_bounds__(kMaxThreads)
    CastRows(const __grid_constant__ Batch<CastTask> batch) {
  __shared__ float partials[kWarp];
  uint32_t block;
  const CastTask& task = FindTask(batch, block);
  const Source& source = task.job.source;
  const Target& target = task.job.target;
  if (task.second_pass) block = task.blocks - 1 - block;

  const int shift = task.row_threads_log2;
  const int row_threads = min(1 << shift, static_cast<int>(blockDim.x));
  const uint32_t member = threadIdx.x & ((1U << shift) - 1);
  const uint32_t band = task.chunks == 1 ? block : block / task.chunks;
  const RowPart where(
      source, int64_t{band} * max(blockDim.x >> shift, 1U) + (threadIdx.x >> shift),
      int64_t{block - band * task.chunks} * (row_threads * kThreadElements) + member * kVec,
      row_threads * kVec);

  const bool measure = task.measure;
  const bool cast_follows = measure && target.has_payload();
  const CachePolicy policy = CachePolicy::For(cast_follows);
  Values<kType, kProducer> values[kVecsPerThread];
  if constexpr (kProducer == Producer::kRmsNorm) {
    LoadSum<kType, kAligned>(source, where, policy, /*store=*/!cast_follows, values);
    Normalize<kAligned>(source, where, row_threads, values);
  } else {
    Evaluate<kType, kAligned, kProducer>(source, nullptr, where, policy, values);
  }

  Tally* const tally = target.tally;
  const float amax = Screen(values, cast_follows ? nullptr : tally);
  if (measure) return MergeAmax(amax, tally, partials);

  const Group group = target.layout.group;
  float scales[kVecsPerThread];
  if (group.spans_cols()) {
    float scale = 1;
    if (group.spans_rows()) {
      scale = TensorScale(target, block == 0 && threadIdx.x == 0);
    } else if (const float row_amax = Reduce<Max>(amax, row_threads, partials);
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
    const float max_scale = fmaxf(fmaxf(scales[0], scales[1]), fmaxf(scales[2], scales[3]));
    CountClipped(values, amax * max_scale, scale, format, tally);
  }
  uint2 bytes[kVecsPerThread];
  CastVecs(values, scale, format, bytes);
  const Rows<uint8_t> out = target.data;
#pragma unroll
  for (int v = 0; v < kVecsPerThread; ++v) {
    StoreFp8<kAligned>(out.data + where.Index(v, out.pitch), where.Count(v), bytes[v]);
  }
  if (group.is_tensor() && !task.second_pass) MergeAmax(amax, tally, partials);
}

}  // namespace

const void* RowsKernel(Variant variant) {
  return SwitchVariant(variant, [](auto dtype, auto aligned, auto producer) {
    return Address(CastRows<dtype(), aligned(), producer()>);
  });
}

}  // namespace fp8d::cuda
