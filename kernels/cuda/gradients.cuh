// Evaluates the backward producers on a patch: eight vectors, one under another.

#ifndef FP8D_KERNELS_CUDA_GRADIENTS_CUH_
#define FP8D_KERNELS_CUDA_GRADIENTS_CUH_

#include "kernels/cuda/source.cuh"

namespace fp8d::cuda {

// Also gives the patch's column sums for the gradients of the norm's weight and bias.
template <DType kType, typename Where>
FP8D_DEVICE void NormGradient(const Source& source, const Where& where, CachePolicy policy,
                              Floats (&values)[kVec], Floats& weight_sums, Floats& bias_sums) {
  Vec<kType> x[kVec];
  Vec<kType> gradient[kVec];
  where.Load(source.input, policy, x);
  where.Load(source.second, policy, gradient);
  Floats weight[1] = {Generate([](int) { return 1.0f; })};
  ApplyVector(source.weight, RowPart<Where::kIsAligned, 1>(1, source.cols, 0, where.col), weight,
              [](float, float w) { return w; });
  weight_sums = bias_sums = {};
#pragma unroll
  for (int v = 0; v < kVec; ++v) {
    // Rows outside the matrix load as zeros, and add nothing to the sums.
    const Moments m = source.moments[where.Count(v) > 0 ? where.Row(v) : 0];
    const Floats y = Generate([&](int i) { return (x[v][i] - m.mean) * m.rstd; });
    weight_sums = Generate([&](int i) { return weight_sums[i] + gradient[v][i] * y[i]; });
    bias_sums = Generate([&](int i) { return bias_sums[i] + gradient[v][i]; });
    values[v] = Generate([&](int i) {
      return (gradient[v][i] * weight[0][i] - m.g_mean - y[i] * m.gy_mean) * m.rstd;
    });
  }
  if (source.addend) {
    where.Load(source.addend, policy, x);
    Assign(values, [&](int v, int i) { return values[v][i] + x[v][i]; });
  }
  where.Mask(values);
}

FP8D_DEVICE float GateGradient(float gradient, float gate, float up) {
  const float sigmoid = Sigmoid(gate);
  return gradient * sigmoid * up * (1 + gate * (1 - sigmoid));
}

FP8D_DEVICE float UpGradient(float gradient, float gate) { return gradient * Sigmoid(gate) * gate; }

// One element, for rows whose halves do not meet on a vector's boundary.
template <DType kType>
__device__ __noinline__ float SwiGluGradientAt(Rows<const void> input, Rows<const void> gradient,
                                               int64_t half, int64_t row, int64_t col) {
  const auto at = [&](Rows<const void> matrix, int64_t c) {
    return Load<kType, false>(matrix.data, row * matrix.pitch + c, 1, CachePolicy::For(true))[0];
  };
  return col < half ? GateGradient(at(gradient, col), at(input, col), at(input, half + col))
                    : UpGradient(at(gradient, col - half), at(input, col - half));
}

template <DType kType, typename Where>
FP8D_DEVICE void SwiGluGradient(const Source& source, const Where& where, CachePolicy policy,
                                Floats (&values)[kVec]) {
  const int64_t half = source.cols / 2;
  if constexpr (!Where::kIsAligned) {
    Assign(values, [&](int v, int i) {
      return i < where.Count(v) ? SwiGluGradientAt<kType>(source.input, source.second, half,
                                                          where.Row(v), where.col + i)
                                : 0;
    });
  } else {
    const bool of_gate = where.col < half;
    const Where inputs(source.rows, half, where.row, of_gate ? where.col : where.col - half);
    // The tiles of the up half come soon after those of the gate half, and read the same two.
    const CachePolicy shared = of_gate ? CachePolicy::For(true) : policy;
    Vec<kType> gate[kVec];
    Vec<kType> gradient[kVec];
    inputs.Load(source.input, shared, gate);
    inputs.Load(source.second, shared, gradient);
    if (of_gate) {
      Vec<kType> up[kVec];
      inputs.Load(
          {static_cast<const char*>(source.input.data) + half * SizeOf(kType), source.input.pitch},
          policy, up);
      Assign(values,
             [&](int v, int i) { return GateGradient(gradient[v][i], gate[v][i], up[v][i]); });
    } else {
      Assign(values, [&](int v, int i) { return UpGradient(gradient[v][i], gate[v][i]); });
    }
  }
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_GRADIENTS_CUH_
