// The activations of an MLP and their derivatives, for host and device alike.

#ifndef FP8D_KERNELS_ACTIVATION_H_
#define FP8D_KERNELS_ACTIVATION_H_

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numbers>

#include "kernels/numerics.h"
#include "kernels/types.h"

namespace fp8d {

enum class Activation : uint8_t { kSilu, kGelu, kGeluTanh };

// Each activation is x * gate(x).
struct Gate {
  float value;
  float slope;
};

// e^x within 2 ulps, for a CPU: unlike libm's, it vectorizes. It stays at e^-80 below that.
inline float BranchlessExp(float x) {
  const uint32_t sign = BitsOf(x) & ~kMagnitudeMask;
  const uint32_t magnitude = BitsOf(x) & kMagnitudeMask;
  const uint32_t bound = Select(sign != 0, BitsOf(80.0f), BitsOf(89.0f));  // e^89 overflows.
  x = FloatOf(sign | Select((magnitude > bound) & (magnitude <= kInfinityBits), bound, magnitude));
  // x is n ln 2 + r. One ulp of the anchor is 1, so the addition rounds n into the low bits.
  constexpr float kAnchor = 0x1.8p23f;
  const float anchored = x * std::numbers::log2e_v<float> + kAnchor;
  const float n = anchored - kAnchor;
  // The first part of ln 2 is short enough for an exact product.
  constexpr float kLn2High = 355.0f / 512;
  const float r = x - n * kLn2High - n * static_cast<float>(std::numbers::ln2 - kLn2High);
  float series = 1.0f / 5040;
  for (const float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = series * r + term;
  }
  // In two factors, since 2^128 is no float.
  return series * FloatOf((BitsOf(anchored) + 126) << 23) * 2;
}

FP8D_INLINE float Sigmoid(float x) {
#ifdef __CUDA_ARCH__
  // Two special-function instructions, within a few ulps: far below an FP8 step.
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * -1.44269504f));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + result));
  return result;
#else
  return 1 / (1 + BranchlessExp(-x));
#endif
}

FP8D_INLINE Gate GateOf(Activation activation, float x) {
  if (activation == Activation::kGelu) {
    constexpr float kSqrtHalf = 0.70710678f;
    constexpr float kDensityAtZero = 0.39894228f;
    return {0.5f * erfcf(-x * kSqrtHalf), kDensityAtZero * expf(-0.5f * x * x)};
  }
  // (1 + tanh(u)) / 2 is sigmoid(2u). The bound keeps a huge x from making 0 * infinity.
  const bool is_silu = activation == Activation::kSilu;
  const float linear = is_silu ? 1 : 1.59576912f;
  const float cubic = is_silu ? 0 : 0.07135482f * fminf(x * x, 1e4f);
  const float value = Sigmoid(x * (linear + cubic));
  return {value, value * (1 - value) * (linear + 3 * cubic)};
}

FP8D_INLINE float Activate(Activation activation, bool derivative, float x) {
  const Gate gate = GateOf(activation, x);
  return derivative ? gate.value + x * gate.slope : x * gate.value;
}

}  // namespace fp8d

#endif  // FP8D_KERNELS_ACTIVATION_H_
