// The tile kernel with all that a layer needs from one read of an operand: two casts, the wide
// values and the column sums, behind any producer in either direction.

#include "kernels/cuda/gradients.cuh"
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

using namespace tiles;  // NOLINT(google-build-using-namespace)

static_assert(ColumnSums::kBandRows == kTile);

// Adds up the patches' column sums, and stores them as the tile's part of its band.
FP8D_DEVICE void StoreBand(const Floats& patch_sums, ColumnSums sums, int64_t cols, Visit visit,
                           Shared& shared) {
  Share(patch_sums, shared.line_parts[threadIdx.x / kPatches] + threadIdx.x % kPatches * kVec);
  __syncthreads();
  if (const int64_t col = visit.col() + threadIdx.x; threadIdx.x < kTile && col < cols) {
    float sum = 0;
#pragma unroll
    for (const auto& part : shared.line_parts) sum += part[threadIdx.x];
    __stcs(sums.bands + visit.down * cols + col, sum);
  }
  __syncthreads();
}

// Hides the patch's value from the compiler. It would otherwise unpack 16-bit elements once, ahead
// of the loop over the targets, and spill them.
template <typename V>
FP8D_DEVICE void KeepPacked(V (&patch)[kVec]) {
#pragma unroll
  for (int i = 0; i < kVec * V::kWords; ++i) {
    asm volatile("" : "+r"(patch[i / V::kWords].words[i % V::kWords]));
  }
}

template <DType kType, bool kAligned, Producer kProducer>
__global__ void __launch_bounds__(kBlockThreads, (Values<kType, kProducer>::kSize == 4 ? 2 : 3))
    CastTraining(const __grid_constant__ Batch<CastTask> batch) {
  __shared__ Shared shared;
  const CastTask& task = batch.lone;
  if (!BeginCast(task, blockIdx.x)) return;
  const CastJob& job = task.job;
  const Source& source = job.source;
  const Visit visit = Schedule(task, blockIdx.x);
  const Patch<kAligned> where = PatchOf<kAligned>(source, visit);
  const CachePolicy policy = PolicyOf(task, visit);

  Values<kType, kProducer> patch[kVec];
  if constexpr (kProducer == Producer::kSwiGluBackward) {
    SwiGluGradient<kType>(source, where, policy, patch);
  } else if constexpr (kProducer == Producer::kRmsNormBackward) {
    Floats weight_sums;
    Floats bias_sums;
    NormGradient<kType>(source, where, policy, patch, weight_sums, bias_sums);
    if (!visit.measure && source.weight_gradient) {
      StoreBand(weight_sums, source.weight_gradient, source.cols, visit, shared);
    }
    if (!visit.measure && source.bias_gradient) {
      StoreBand(bias_sums, source.bias_gradient, source.cols, visit, shared);
    }
  } else {
    Evaluate<kType, kProducer>(source, where, policy, patch);
  }

  if (!visit.measure && job.wide) where.StoreWide(job.wide, job.wide_dtype, patch);
  if (!visit.measure && job.sums) {
    Floats sums{};
#pragma unroll
    for (const auto& row : patch) sums = Generate([&](int i) { return sums[i] + row[i]; });
    StoreBand(sums, job.sums, source.cols, visit, shared);
  }
  if (!job.target) return;

  if (task.strip_tiles != 0 && !visit.measure) AwaitStrip(task, visit);
  const float amax = Screen(patch, visit.measure ? nullptr : task.audit.nonfinite);
#pragma unroll 1
  for (int i = 0; i < (job.twin ? 2 : 1); ++i) {
    const Target& target = i == 0 ? job.target : job.twin;
    if (i != 0) __syncthreads();
    KeepPacked(patch);
    if (!visit.measure) {
      CastTile(task, target, visit, where, patch, amax, shared);
    } else if (NeedsMeasuring(target)) {
      TileGroups(task, target, visit, shared).Measure(patch, amax);
    }
  }
  if (visit.measure) CountAsMeasured(task, visit);
}

// A thread adds up the bands of one column, for each of the job's sums.
__global__ void __launch_bounds__(kBlockThreads)
    SumBands(const __grid_constant__ Batch<CastTask> batch) {
  const CastJob& job = batch.lone.job;
  const int64_t cols = job.source.cols;
  const int64_t col = int64_t{blockIdx.x} * blockDim.x + threadIdx.x;
  for (const ColumnSums sums : {job.sums, job.source.weight_gradient, job.source.bias_gradient}) {
    if (!sums || col >= cols) continue;
    float total = 0;
#pragma unroll 32
    for (uint32_t band = 0; band < batch.lone.tiles_down; ++band)
      total += __ldg(sums.bands + band * cols + col);
    sums.total[col] = total;
  }
}

}  // namespace

Functions TrainingTilesKernel(Variant variant) {
  using enum Producer;
  if (variant.producer == kLayerNormBackward) variant.producer = kRmsNormBackward;
  if (variant.producer == kActivationBackward) variant.producer = kActivation;
  return SwitchInput(variant, [&](auto dtype, auto aligned) {
    return Switch<kNone, kSwiGlu, kSwiGluBackward, kRmsNormBackward, kActivation, kRmsNorm>(
        CompiledAs(variant.producer), [](auto producer) {
          return Single(CastTraining<decltype(dtype)::value, decltype(aligned)::value, producer()>);
        });
  });
}

Functions ColumnSumsKernel() { return Single(SumBands); }

}  // namespace fp8d::cuda
