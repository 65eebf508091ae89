// Dequantizes, converts and repacks.

#include "kernels/cuda/block.cuh"
#include "kernels/cuda/source.cuh"
#include "kernels/cuda/variants.cuh"

namespace fp8d::cuda {
namespace {

// Eight elements of any type, as they lie in memory.
template <DType kType>
struct alignas(kVec* SizeOf(kType) < 16 ? 8 : 16) Packed {
  using Element = std::conditional_t<SizeOf(kType) == 1, uint8_t,
                                     std::conditional_t<SizeOf(kType) == 2, uint16_t, uint32_t>>;
  static constexpr int kPerWord = 4 / SizeOf(kType);

  uint32_t words[kVec / kPerWord];

  static FP8D_DEVICE Packed Load(const Element* from) {
    if constexpr (IsFp8(kType)) {
      const uint2 bytes = __ldcs(reinterpret_cast<const uint2*>(from));
      return {{bytes.x, bytes.y}};
    } else {
      return *reinterpret_cast<const Packed*>(from);
    }
  }

  static FP8D_DEVICE Packed Gather(const Element* from, int64_t stride, int count) {
    Packed packed{};
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      if (i >= count) break;
      packed.words[i / kPerWord] |= uint32_t{from[i * stride]} << (i % kPerWord * 32 / kPerWord);
    }
    return packed;
  }

  FP8D_DEVICE float operator[](int i) const {
    uint32_t word = words[i / kPerWord];
    if constexpr (IsFp8(kType)) {
      const auto pair = static_cast<uint16_t>(word >> (i / 2 % 2 * 16));
      if constexpr (kType == DType::kE4M3) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
      } else {
        static_assert(kType == DType::kE5M2);
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(word) : "h"(pair));
      }
    }
    return Vec < IsFp8(kType) ? DType::kFp16 : kType > ::Unpack(word, i % 2 != 0);
  }
};

// Stores a whole warp's aligned vectors, which lie side by side.
template <DType kType>
FP8D_DEVICE void StoreWhole(void* data, int64_t index, const Vec<kType>& vec) {
  if constexpr (kType == DType::kFp32) {
    // Neighbours trade halves, so that each instruction fills whole 32-byte sectors.
    const bool odd = threadIdx.x % 2 != 0;
    uint32_t first[4];
    uint32_t second[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? vec.words[i] : vec.words[i + 4], 1);
      first[i] = odd ? traded : vec.words[i];
      second[i] = odd ? vec.words[i + 4] : traded;
    }
    uint4* to = reinterpret_cast<uint4*>(static_cast<float*>(data) + index) - odd;
    __stcs(to, {first[0], first[1], first[2], first[3]});
    __stcs(to + 2, {second[0], second[1], second[2], second[3]});
  } else {
    Store(data, index, kVec, /*aligned=*/true, vec);
  }
}

// A warp takes a chunk of a row.
template <DType kFrom, DType kTo, bool kLone>
__global__ void __launch_bounds__(kBlockThreads, 4)
    Convert(const __grid_constant__ Batch<ConvertTask> batch) {
  constexpr int kCount = kVecsPerThread;
  uint32_t block;
  const ConvertTask& task = FindTask<kLone>(batch, block);
  const ConvertJob& job = task.job;
  const ScaledMatrix& input = job.input;
  const int64_t chunk = int64_t{block} * (kBlockThreads / kWarp) + threadIdx.x / kWarp;
  const int64_t row = job.rows == 1 ? 0 : chunk / task.chunks;
  const RowPart<false, kCount> where(
      job.rows, job.cols, row,
      (chunk - row * task.chunks) * (kWarp * kCount * kVec) + threadIdx.x % kWarp * kVec,
      kWarp * kVec);
  const bool whole = __all_sync(kAllLanes, task.aligned && where.IsWhole());
  if (where.Count(0) <= 0) return;

  const auto* from =
      static_cast<const typename Packed<kFrom>::Element*>(input.data) + row * input.row_stride;

  Packed<kFrom> packed[kCount];
  if (whole) {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      packed[v] = Packed<kFrom>::Load(from + where.Col(v));
    }
  } else {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      packed[v] = Packed<kFrom>::Gather(from + where.Col(v) * input.col_stride, input.col_stride,
                                        where.Count(v));
    }
  }

  Floats values[kCount];
  const auto factor = [&](int v, int i) {
    return input.Factor(row, i < where.Count(v) ? where.Col(v) + i : where.col);
  };
  if (input.layout.group.spans_cols()) {
    const float shared = input.Factor(row, 0);
    Assign(values, [&](int v, int i) { return __fmul_rn(packed[v][i], shared); });
  } else if (input.layout.group.col_shift != 0) {
    Assign(values, [&](int v, int i) { return __fmul_rn(packed[v][i], factor(v, 0)); });
  } else {
    Assign(values, [&](int v, int i) { return __fmul_rn(packed[v][i], factor(v, i)); });
  }
  ApplyVector(job.bias, where, values, [](float x, float bias) { return x + bias; });
  if (whole) {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      StoreWhole(job.output.data, where.Index(v, job.output.pitch),
                 Generate<kTo>([&](int i) { return values[v][i]; }));
    }
  } else {
    where.template StoreWide<kTo>(job.output, values);
  }
}

// For one aligned row of whole blocks, with one scale and no bias. Small blocks, whose threads take
// one vector each, are at least as fast as the kernel above at any size.
template <DType kFrom, DType kTo>
__global__ void DequantizeFlat(const __grid_constant__ Batch<ConvertTask> batch) {
  const ConvertJob& job = batch.lone.job;
  const int64_t index = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * kVec;
  const auto packed = Packed<kFrom>::Load(static_cast<const uint8_t*>(job.input.data) + index);
  const float factor = __ldg(job.input.scale_inv);
  StoreWhole(job.output.data, index,
             Generate<kTo>([&](int i) { return __fmul_rn(packed[i], factor); }));
}

}  // namespace

Functions SmallDequantizeKernel(DType from, DType to) {
  using enum DType;
  return Switch<kE4M3, kE5M2>(from, [&](auto from_type) {
    return Switch<kFp32, kBf16, kFp16>(to, [&](auto to_type) {
      return Single(DequantizeFlat<decltype(from_type)::value, to_type()>);
    });
  });
}

Functions ConvertKernel(DType from, DType to) {
  using enum DType;
  return Switch<kFp32, kBf16, kFp16, kE4M3, kE5M2>(from, [&](auto from_type) {
    return Switch<kFp32, kBf16, kFp16>(to, [&](auto to_type) {
      constexpr DType kFrom = decltype(from_type)::value;
      return Twins(Convert<kFrom, to_type(), false>, Convert<kFrom, to_type(), IsFp8(kFrom)>);
    });
  });
}

}  // namespace fp8d::cuda
