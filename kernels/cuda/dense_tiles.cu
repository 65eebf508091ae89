// The tile kernel for what tensor-scaled training does most: bf16 tasks that are whole tiles wide.
// The scale is known beforehand, so each row of a patch becomes bytes at once and more blocks fit
// on an SM. SwiGLU's two gradients come from one read, whether they are one task or two.

#include "kernels/cuda/gradients.cuh"
#include "kernels/cuda/tiles.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

using namespace tiles;  // NOLINT(google-build-using-namespace)
using Bf16s = Vec<DType::kBf16>;

// It stands for two tasks here: the gradients of the gate and of `up`.
constexpr Producer kGradientPair = Producer::kActivationBackward;

constexpr int BlocksPerSm(Producer producer) {
  if (producer == Producer::kNone) return 4;
  return producer == Producer::kSwiGlu || producer == Producer::kRmsNorm ? 3 : 2;
}

// A tile is first cast quickly, as if it were whole and every value fitted, since the checks'
// instructions would set the pace. A tile that proves otherwise is then cast with care.
template <bool kQuick>
using DensePatch = Footprint<kVec, true, true, kQuick>;

// Only its rows can lie outside the matrix. Those load as zeros.
template <bool kQuick>
FP8D_DEVICE DensePatch<kQuick> PatchAt(const Source& source, Visit visit) {
  DensePatch<kQuick> patch(source.rows, source.cols, visit.row() + threadIdx.x / kPatches * kVec,
                           visit.col() + threadIdx.x % kPatches * kVec);
  patch.cols_left = kVec;
  return patch;
}

// A thread's share of one target.
template <Format kFormat, bool kMeasure, bool kQuick>
class PatchCaster {
 public:
  // Unless `active`, it writes nothing.
  FP8D_DEVICE PatchCaster(const CastTask& task, bool active, bool writes_scale)
      : task_(task),
        target_(task.job.target),
        active_(active),
        scale_(kMeasure ? 1 : TensorScale(target_, active && writes_scale)) {}

  template <typename V>
  FP8D_DEVICE void Cast(int row, V vector) {
    V values[] = {vector};
    const auto scales = [this](int, int) { return scale_; };
    const float amax =
        kQuick ? Amax<true>(values) : Screen(values, kMeasure ? nullptr : task_.audit.nonfinite);
    amax_ = fabsf(FloatOf(Floats::AbsMax<true>(BitsOf(amax_), BitsOf(amax))));
    if constexpr (!kMeasure) {
      if (!kQuick) CountClipped(values, amax * scale_, scales, kFormat, target_.tally);
      uint2 result[1];
      CastVecsTo<kFormat>(values, scales, result);
      bytes_[row] = result[0];
    }
  }

  FP8D_DEVICE bool NeedsCare() const {
    return kMeasure ? !IsFinite(amax_) : !(amax_ * scale_ <= MaxUnclipped(kFormat));
  }

  FP8D_DEVICE void Store(Visit visit, Shared& shared) const {
    const Source& source = task_.job.source;
    if (kMeasure || !active_) return;
    if (target_.data) PatchAt<kQuick>(source, visit).StoreBytes(target_.data, bytes_);
    if (target_.transposed) {
      StoreTransposed<DensePatch<kQuick>>(bytes_, source, visit, target_.transposed, shared);
    }
  }

  FP8D_DEVICE void Merge(float (&partials)[kWarp]) const {
    if (active_ && !task_.second_pass) MergeAmax(amax_, target_.tally, partials);
  }

 private:
  const CastTask& task_;
  const Target& target_;
  const bool active_;
  const float scale_;
  float amax_ = 0;
  uint2 bytes_[kVec];
};

FP8D_DEVICE Visit VisitOf(const CastTask& task, uint32_t block) {
  const uint32_t tile = task.second_pass ? task.blocks - 1 - block : block;
  return {.down = tile / task.tiles_across, .across = tile % task.tiles_across};
}

// These two return false if a quick cast must be made again.

// `of_up` is `of_gate` where the two gradients are the halves of one matrix. SwiGLU's own values
// are the task after `of_up`.
template <Producer kProducer, Format kFormat, bool kMeasure, bool kQuick,
          Extra kExtra = Extra::kNone>
FP8D_DEVICE bool CastGradientTiles(const CastTask& of_gate, bool gate_active, const CastTask& of_up,
                                   bool up_active, uint32_t block, Shared& shared) {
  __shared__ float partials[3][kWarp];
  constexpr bool kWithValues = kExtra == Extra::kValues;
  constexpr bool kHalves = kProducer == Producer::kSwiGluBackward;
  const Source& source = of_gate.job.source;
  Visit visit = VisitOf(of_gate, block);
  const DensePatch<kQuick> where = PatchAt<kQuick>(source, visit);
  const CachePolicy policy = CachePolicy::For(false);
  const Rows<const void> second_half = {
      static_cast<const uint16_t*>(source.input.data) + source.cols / 2, source.input.pitch};
  Bf16s gate[kVec];
  Bf16s gradient[kVec];
  Bf16s up[kVec];
  const auto load = [&](int v) {
    const auto from = [&](Rows<const void> matrix) {
      return Load<DType::kBf16, true>(matrix.data, where.Index(v, matrix.pitch), where.Count(v),
                                      policy);
    };
    gate[v] = from(source.input);
    gradient[v] = from(source.second);
    up[v] = from(kHalves ? second_half : source.third);
  };
  // The rows that the registers hold at once.
  constexpr int kAhead = kExtra == Extra::kNone ? kVec : 5;
#pragma unroll
  for (int v = 0; v < kAhead; ++v) load(v);

  const bool leader = block == 0 && threadIdx.x == 0;
  PatchCaster<kFormat, kMeasure, kQuick> first(of_gate, gate_active, leader);
  PatchCaster<kFormat, kMeasure, kQuick> second(of_up, up_active, leader);
  PatchCaster<Format::kE4M3, !kWithValues, kQuick> third((&of_up)[kWithValues], kWithValues,
                                                         leader);
#pragma unroll
  for (int v = 0; v < kVec; ++v) {
    const Bf16s& g = gradient[v];
    const auto cast = [&](auto& caster, [[maybe_unused]] const CastTask& task,
                          const Floats& values) {
      if constexpr (kExtra == Extra::kWide) {
        const Rows<void> wide = task.job.wide;
        Store(wide.data, where.Index(v, wide.pitch), where.Count(v), true,
              Generate<DType::kBf16>([&](int i) { return values[i]; }));
      }
      caster.Cast(v, values);
    };
    cast(first, of_gate, Generate([&](int i) { return GateGradient(g[i], gate[v][i], up[v][i]); }));
    cast(second, of_up, Generate([&](int i) { return UpGradient(g[i], gate[v][i]); }));
    if constexpr (kWithValues) {
      third.Cast(v, Generate([&](int i) { return SwiGlu(gate[v][i], up[v][i]); }));
    }
    if (v + kAhead < kVec) load(v + kAhead);
  }
  first.Store(visit, shared);
  __syncthreads();
  if (kHalves) visit.across += of_gate.tiles_across;
  second.Store(visit, shared);
  if constexpr (kWithValues) {
    __syncthreads();
    third.Store(visit, shared);
  }
  if (kQuick && __syncthreads_or(first.NeedsCare() || second.NeedsCare() || third.NeedsCare())) {
    return false;
  }
  first.Merge(partials[0]);
  second.Merge(partials[1]);
  third.Merge(partials[2]);
  return true;
}

template <Producer kProducer, Format kFormat, bool kMeasure, bool kQuick>
FP8D_DEVICE bool CastForwardTile(const CastTask& task, uint32_t block, Shared& shared) {
  const Source& source = task.job.source;
  const Visit visit = VisitOf(task, block);
  const DensePatch<kQuick> where = PatchAt<kQuick>(source, visit);
  const CachePolicy policy = CachePolicy::For(false);
  Bf16s input[kVec];
  where.Load(source.input, policy, input);
  PatchCaster<kFormat, kMeasure, kQuick> caster(task, true, block == 0 && threadIdx.x == 0);

  if constexpr (kProducer == Producer::kSwiGlu) {
    Bf16s up[kVec];
    where.Load(source.second, policy, up);
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      caster.Cast(v, Generate([&](int i) { return SwiGlu(input[v][i], up[v][i]); }));
    }
  } else if constexpr (kProducer == Producer::kRmsNorm) {
    const auto columns = [&](ColumnVector vector, float absent) {
      return vector ? where.template LoadColumns<DType::kBf16>(vector.data, 0)
                    : Generate<DType::kBf16>([&](int) { return absent; });
    };
    const Bf16s weight = columns(source.weight, 1);
    const Bf16s bias = columns(source.bias, -0.0f);
    float2 moments[kVec];
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      const Moments* row = source.moments + (where.Count(v) > 0 ? where.Row(v) : 0);
      moments[v] = __ldg(reinterpret_cast<const float2*>(row));
    }
#pragma unroll
    for (int v = 0; v < kVec; ++v) {
      const float2 row = moments[v];
      caster.Cast(v, Generate([&](int i) {
                    const float y = (input[v][i] - row.x) * row.y;
                    return where.Count(v) > 0 ? __fmaf_rn(y, weight[i], bias[i]) : 0;
                  }));
    }
  } else {
#pragma unroll
    for (int v = 0; v < kVec; ++v) caster.Cast(v, input[v]);
  }
  caster.Store(visit, shared);
  if (kQuick && __syncthreads_or(caster.NeedsCare())) return false;
  caster.Merge(shared.partials);
  return true;
}

// Calls cast(quick, block, shared) for this block's tile. In the guard's launch, few blocks share
// all the tiles.
template <Pass kPass, typename Cast>
FP8D_DEVICE void ForOwnTiles(const CastTask& task, uint32_t block, Cast cast) {
  __shared__ Shared shared;
  if constexpr (kPass != Pass::kRecast) {
    const bool is_whole = VisitOf(task, block).row() + kTile <= task.job.source.rows;
    if (is_whole && cast(std::true_type(), block, shared)) [[likely]] {
      return;
    }
    cast(std::false_type(), block, shared);
  } else {
#pragma unroll 1
    for (; block < task.blocks; block += gridDim.x) {
      cast(std::false_type(), block, shared);
      __syncthreads();
    }
  }
}

template <Producer kProducer, Format kFormat, Pass kPass>
FP8D_DEVICE void RunTask(const CastTask& task, uint32_t first_block) {
  constexpr bool kMeasure = kPass == Pass::kMeasure;
  if (!BeginCast(task, first_block)) return;
  ForOwnTiles<kPass>(task, first_block, [&](auto quick, uint32_t block, Shared& shared) {
    if constexpr (kProducer == Producer::kSwiGluBackward) {
      return CastGradientTiles<kProducer, kFormat, kMeasure, decltype(quick)::value>(
          task, true, task, true, block, shared);
    } else {
      return CastForwardTile<kProducer, kFormat, kMeasure, decltype(quick)::value>(task, block,
                                                                                   shared);
    }
  });
}

template <Producer kProducer, Format kFormat, Pass kPass>
__global__ void __launch_bounds__(kBlockThreads, BlocksPerSm(kProducer))
    CastDenseTiles(const __grid_constant__ Batch<CastTask> batch) {
  RunTask<kProducer, kFormat, kPass>(batch.lone, blockIdx.x);
}

template <Format kFormat, Pass kPass>
__global__ void __launch_bounds__(kBlockThreads, BlocksPerSm(Producer::kNone))
    CastSiblingTiles(const __grid_constant__ Batch<SiblingTask> batch) {
  const CastTask* task = batch.lone.each;
  uint32_t block = blockIdx.x;
  if constexpr (kPass == Pass::kRecast) {
#pragma unroll 1
    for (int i = 0; i < batch.lone.count; ++i) {
      RunTask<Producer::kNone, kFormat, kPass>(task[i], block);
    }
  } else {
    for (; block >= task->blocks; ++task) block -= task->blocks;
    RunTask<Producer::kNone, kFormat, kPass>(*task, block);
  }
}

template <Pass kPass, Extra kExtra = Extra::kNone>
__global__ void __launch_bounds__(kBlockThreads, BlocksPerSm(kGradientPair))
    CastSwiGluGradients(const __grid_constant__ Batch<SiblingTask> batch) {
  const CastTask& gate = batch.lone.each[0];
  const CastTask& up = batch.lone.each[1];
  const bool gate_active = BeginCast(gate, blockIdx.x);
  const bool up_active = BeginCast(up, blockIdx.x);
  if (!gate_active && !up_active) return;
  if (kExtra == Extra::kValues) BeginCast(batch.lone.each[2], blockIdx.x);
  ForOwnTiles<kPass>(gate, blockIdx.x, [&](auto quick, uint32_t block, Shared& shared) {
    return CastGradientTiles<kGradientPair, Format::kE5M2, kPass == Pass::kMeasure,
                             decltype(quick)::value, kExtra>(gate, gate_active, up, up_active,
                                                             block, shared);
  });
}

// Returns choose(format, pass). Measuring needs no format.
template <typename Choose>
Functions SwitchPass(Format format, Pass pass, Choose choose) {
  return Switch<Pass::kMeasure, Pass::kCast, Pass::kRecast>(pass, [&](auto known) {
    if constexpr (known() == Pass::kMeasure) {
      return choose(std::integral_constant<Format, Format::kE4M3>(), known);
    } else {
      const Functions functions = WithFormat(format, [&](auto fp8) { return choose(fp8, known); });
      return pass == Pass::kRecast ? Looping(functions) : functions;
    }
  });
}

}  // namespace

Functions DenseTilesKernel(Producer producer, Format format, Pass pass) {
  using enum Producer;
  return Switch<kNone, kSwiGlu, kSwiGluBackward, kRmsNorm>(CompiledAs(producer), [&](auto known) {
    return SwitchPass(format, pass, [](auto fp8, auto step) {
      return Single(CastDenseTiles<decltype(known)::value, fp8(), step()>);
    });
  });
}

Functions SiblingTilesKernel(Format format, Pass pass) {
  return SwitchPass(format, pass,
                    [](auto fp8, auto step) { return Single(CastSiblingTiles<fp8(), step()>); });
}

Functions SwiGluGradientsKernel(Pass pass) {
  return SwitchPass(Format::kE5M2, pass,
                    [](auto, auto step) { return Single(CastSwiGluGradients<step()>); });
}

Functions SwiGluGradientsKernel(Extra extra) {
  return Switch<Extra::kValues, Extra::kWide>(
      extra, [](auto known) { return Single(CastSwiGluGradients<Pass::kCast, known()>); });
}

}  // namespace fp8d::cuda
