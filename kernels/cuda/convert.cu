// Dequantizes, converts and repacks.

#include "kernels/cuda/block.cuh"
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
      if (kType == DType::kE4M3) {
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(word) : "h"(pair));
      } else {
        asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(word) : "h"(pair));
      }
    }
    return Vec < IsFp8(kType) ? DType::kFp16 : kType > ::Unpack(word, i % 2 != 0);
  }
};

template <DType kFrom, DType kTo>
__global__ void __launch_bounds__(kBlockThreads)
    Convert(const __grid_constant__ Batch<ConvertTask> batch) {
  uint32_t block;
  const ConvertTask& task = FindTask(batch, block);
  const ConvertJob job = task.job;
  const ScaledMatrix& input = job.input;
  const bool aligned = task.aligned;
  const int64_t row_vectors = CeilDiv(job.cols, kVec);

  int64_t rows[kVecsPerThread];
  int64_t cols[kVecsPerThread];
  int counts[kVecsPerThread];
  Packed<kFrom> packed[kVecsPerThread] = {};
#pragma unroll
  for (int v = 0; v < kVecsPerThread; ++v) {
    const int64_t vector = (int64_t{block} * kVecsPerThread + v) * kBlockThreads + threadIdx.x;
    rows[v] = job.rows == 1 ? 0 : vector / row_vectors;
    cols[v] = (vector - rows[v] * row_vectors) * kVec;
    counts[v] = rows[v] < job.rows ? CountFrom(cols[v], job.cols) : 0;
    const auto* from = static_cast<const typename Packed<kFrom>::Element*>(input.data) +
                       rows[v] * input.row_stride + cols[v] * input.col_stride;
    if (!aligned) {
      packed[v] = Packed<kFrom>::Gather(from, input.col_stride, counts[v]);
    } else if (counts[v] > 0) {
      packed[v] = *reinterpret_cast<const Packed<kFrom>*>(from);
    }
  }

#pragma unroll
  for (int v = 0; v < kVecsPerThread; ++v) {
    if (counts[v] <= 0) break;
    Floats values;
    if (input.layout.group.col_shift == 0) {
      values = Generate([&](int i) {
        return i < counts[v] ? packed[v][i] * input.Factor(rows[v], cols[v] + i) : 0;
      });
    } else {
      const float factor = input.Factor(rows[v], cols[v]);
      values = Generate([&](int i) { return packed[v][i] * factor; });
    }
    if (job.bias) {
      const Floats bias = Load<false>(job.bias, cols[v], counts[v]);
      values = Generate([&](int i) { return __fadd_rn(values[i], bias[i]); });
    }
    const Vec<kTo> result = Generate<kTo>([&](int i) { return values[i]; });
    const int64_t index = rows[v] * job.output.pitch + cols[v];
    if (aligned) {
      Store<true>(job.output.data, index, kVec, result);
    } else {
      Store<false>(job.output.data, index, counts[v], result);
    }
  }
}

}  // namespace

const void* ConvertKernel(DType from, DType to) {
  using enum DType;
  return Switch<kFp32, kBf16, kFp16, kE4M3, kE5M2>(from, [&](auto from_type) {
    return Switch<kFp32, kBf16, kFp16>(
        to, [](auto to_type) { return Address(Convert<decltype(from_type)::value, to_type()>); });
  });
}

}  // namespace fp8d::cuda
