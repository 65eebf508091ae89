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

// A small tensor's time is the sum of one thread's waits. The two below make those overlap.

// A thread's one vector of each input, with all the loads started at once.
class LoadedVector : public WholeRowPart<1> {
 public:
  using Bf16s = Vec<DType::kBf16>;

  FP8D_DEVICE LoadedVector(const Source& source, uint32_t row, uint32_t col)
      : Footprint(0, 0, row, col), source_(source) {
    const auto load = [](const void* data, int64_t index, bool read_again) {
      return cuda::Load<DType::kBf16, true>(data, index, data != nullptr ? kVec : 0,
                                            CachePolicy::For(read_again));
    };
    input_ = load(source.input.data, Index(0, source.input.pitch), false);
    second_ = load(source.second.data, Index(0, source.second.pitch), false);
    weight_ = load(source.weight.data, col, true);
    bias_ = load(source.bias.data, col, true);
  }

  FP8D_DEVICE void Load(const Rows<const void>& matrix, CachePolicy, Bf16s (&vecs)[1]) const {
    if (&matrix != &source_.input && &matrix != &source_.second) __trap();
    vecs[0] = &matrix == &source_.input ? input_ : second_;
  }
  template <DType kType>
  FP8D_DEVICE Vec<kType> LoadColumns(const void* vector, int v) const {
    if constexpr (kType == DType::kBf16) {
      return vector == source_.weight.data ? weight_ : bias_;
    } else {
      return Footprint::LoadColumns<kType>(vector, v);
    }
  }

 private:
  const Source& source_;
  Bf16s input_;
  Bf16s second_;
  Bf16s weight_;
  Bf16s bias_;
};

// Brings each line of the task into the constant cache. The test only keeps the reads alive.
FP8D_DEVICE void Prefetch(const CastTask& task) {
  uint32_t any = 0;
#pragma unroll
  for (uint32_t i = 0; i < sizeof task / 4; i += 16) {
    any |= reinterpret_cast<const uint32_t*>(&task)[i] ^ i;
  }
  if (any == 0) __nanosleep(1);
}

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

  const uint32_t col = (threadIdx.x / kWarp * kCount * kWarp + threadIdx.x % kWarp) * kVec;
  if constexpr (kCount == 1) {
    const uint32_t row = task.second_pass ? task.blocks - 1 - blockIdx.x : blockIdx.x;
    const LoadedVector where(source, row, col);
    if (source.is_norm()) Prefetch(batch.lone);
    if (!BeginCast(task, blockIdx.x)) return;
    return rows::CastRowPart<kType, kProducer, kSink == Sink::kWide>(task, row, where, kMaxThreads,
                                                                     threadIdx.x);
  }
  if (!BeginCast(task, blockIdx.x)) return;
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
