#ifndef FP8D_KERNELS_CPU_SPANS_H_
#define FP8D_KERNELS_CPU_SPANS_H_

#include <cstdint>
#include <span>

#include "kernels/cpu/vectorized.h"
#include "kernels/numerics.h"

namespace fp8d::cpu {

// The most elements that a loop below takes; a span of floats then stays in the L1 cache.
inline constexpr int64_t kSpan = 2048;
// About what a thread measures and then casts, before it goes on to the next as many.
inline constexpr int64_t kCellElements = 1 << 15;

struct SpanTally {
  float amax = 0;
  uint32_t nonfinite = 0;
  uint32_t clipped = 0;
};

// Values in fp32 or in bf16, which loops can read where they lie.
struct SpanValues {
  SpanValues(const float* floats) : data(floats) {}  // NOLINT(google-explicit-constructor)
  SpanValues(const void* values, DType type) : data(values), dtype(type) {}

  SpanValues operator+(int64_t count) const {
    return {static_cast<const char*>(data) + count * SizeOf(dtype), dtype};
  }
  // For fp32.
  const float* floats() const { return static_cast<const float*>(data); }

  const void* data;
  DType dtype = DType::kFp32;
};

// The vectorized inner loops of every CPU kernel, built for one instruction set.
struct SpanLoops {
  InstructionSet set;
  const char* name;
  void (*widen)(const void* from, DType dtype, int64_t count, float* to);
  void (*narrow)(const float* from, int64_t count, DType dtype, void* to);
  SpanTally (*measure)(SpanValues values, int64_t count);
  // Raises amax[i] to |values[i]| where that is finite.
  void (*measure_each)(const float* values, int64_t count, float* amax);
  SpanTally (*cast)(SpanValues values, int64_t count, float scale, Format format, uint8_t* to);
  SpanTally (*cast_each)(const float* values, int64_t count, const float* scales, Format format,
                         uint8_t* to);
  // Casts each `run` values, 32 or 128, under the scale of their own amax. `count` is a multiple of
  // that. It writes each run's amax and scale, and returns how many values are nonfinite.
  uint32_t (*cast_runs)(SpanValues values, int64_t count, int64_t run, ScaleRule rule,
                        float* amaxes, float* scales, uint8_t* to);
};

// Those that this processor can run, from the portable ones to the fastest.
std::span<const SpanLoops> SupportedLoops();

// The address of the element at `index`.
inline const void* ElementAt(const void* data, DType dtype, int64_t index) {
  return static_cast<const char*>(data) + index * SizeOf(dtype);
}
inline void* ElementAt(void* data, DType dtype, int64_t index) {
  return static_cast<char*>(data) + index * SizeOf(dtype);
}

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_SPANS_H_
