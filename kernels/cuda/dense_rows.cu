// The rows kernel for a lone bf16 or fp32 task whose rows fill whole warps, a row a block. With no
// edges to mind and its options fixed at compile time, a norm takes half the instructions, and a
// small tensor is not held up by fetching code that it jumps over.

#include "kernels/cuda/rows.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

enum class Sink { kTensor, kRow, k1x128, kMx, kWide };
// In the order of Sink.
constexpr Group kSinkGroups[] = {kTensorGroup, kRowGroup, k1x128Group, kMxGroup, kTensorGroup};

template <DType kType, Producer kProducer, Sink kSink, int kCount, bool kLoops = false>
__global__ void __launch_bounds__(kMaxThreads)
    CastDenseRows(const __grid_constant__ Batch<CastTask> batch) {
  // The copy costs nothing, and these assignments tell the compiler what the host has checked.
  CastTask task = batch.lone;
  Source& source = task.job.source;
  Target& target = task.job.target;
  source.producer = kProducer;
  source.weight.dtype = source.bias.dtype = task.job.wide_dtype = kType;
  constexpr Group kGroup = kSinkGroups[static_cast<int>(kSink)];
  target.layout.group = kGroup;
  target.group_scales = nullptr;
  target.rule.e8m0 = kSink == Sink::kMx;
  if (kSink != Sink::kMx) target.e8m0 = nullptr;
  if (kSink != Sink::kTensor) {
    target.tensor_scale = 0;
    target.stored = nullptr;
    task.audit.recast = Recast::kNever;
    task.measure = task.second_pass = false;
  }
  if (kSink == Sink::kWide) {
    target.tally = nullptr;
  } else {
    __builtin_assume(target.tally != nullptr);
  }

#if X & 2
  if (kCount == 1) {
    uint32_t x = 0;
#pragma unroll
    for (int i = 0; i < sizeof(CastTask) / 4; i += 16) x |= reinterpret_cast<const uint32_t*>(&batch.lone)[i] ^ i;
    if (x == 0) return;
  }
#endif
#if X & 4
  if (kCount == 1 && threadIdx.x < 32) {
    if (reinterpret_cast<const uint32_t*>(&batch.lone)[min(threadIdx.x * 16, (uint32_t)sizeof(CastTask) / 4 - 1)] == 0x12345678) __nanosleep(1);
  }
#endif
  if (!BeginCast(task, blockIdx.x)) return;
  const uint32_t col = (threadIdx.x / kWarp * kCount * kWarp + threadIdx.x % kWarp) * kVec;
#if X & 1
  if (kCount == 1 && source.is_norm()) {
    // A small tensor would wait for these alone, after its rows' sums.
    for (const ColumnVector vector : {source.weight, source.bias}) {
      if (vector) asm volatile("prefetch.global.L1 [%0];" ::"l"(static_cast<const char*>(vector.data) + col * SizeOf(kType)));
    }
  }
#endif
#pragma unroll 1
  for (uint32_t block = blockIdx.x; !kLoops || block < task.blocks; block += gridDim.x) {
    const uint32_t row = task.second_pass ? task.blocks - 1 - block : block;
    const WholeRowPart<kCount> where(0, 0, row, col, kWarp * kVec);
    rows::CastRowPart<kType, kProducer, kSink == Sink::kWide>(task, row, where, kMaxThreads,
                                                              threadIdx.x);
    if (!kLoops) return;
    __syncthreads();
  }
}

template <Producer kProducer, Sink... kSinks>
Functions Choose(DType dtype, Sink sink, bool small) {
  return Switch<kSinks...>(sink, [&](auto known) {
    using enum DType;
    if (dtype == kFp32)
      return small ? Functions{} : Single(CastDenseRows<kFp32, kProducer, known(), kVecsPerThread>);
    return Single(small ? CastDenseRows<kBf16, kProducer, known(), 1>
                        : CastDenseRows<kBf16, kProducer, known(), kVecsPerThread>);
  });
}

}  // namespace

Functions DenseRowsKernel(const CastJob& job, bool small, Pass pass) {
  using enum Producer;
  using enum Sink;
  const Group group = job.target.layout.group;
  if (job.source.producer == kNone) {
    for (const Sink sink : {kRow, k1x128, kMx}) {
      if (kSinkGroups[static_cast<int>(sink)] != group) continue;
      return Choose<kNone, kRow, k1x128, kMx>(job.source.dtype, sink, small);
    }
    return {};
  }
  if (job.target && !group.spans_cols()) return {};
  const Sink sink = !job.target ? kWide : (group.is_tensor() ? kTensor : kRow);
  return Switch<kRmsNorm, kLayerNorm, kSwiGlu>(job.source.producer, [&](auto producer) {
    if (pass == Pass::kRecast && sink == kTensor && !small && job.source.dtype == DType::kBf16) {
      return Looping(
          Single(CastDenseRows<DType::kBf16, producer(), kTensor, kVecsPerThread, true>));
    }
    return Choose<producer(), kTensor, kRow, kWide>(job.source.dtype, sink, small);
  });
}

}  // namespace fp8d::cuda
