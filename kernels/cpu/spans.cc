#include "kernels/cpu/spans.h"

#include <algorithm>

#include "kernels/numerics.h"

namespace fp8d::cpu {
namespace {

template <typename From, typename To, typename Function>
void Map(const void* from, int64_t count, void* to, Function function) {
  const From* __restrict in = static_cast<const From*>(from);
  To* __restrict out = static_cast<To*>(to);
  for (int64_t i = 0; i < count; ++i) out[i] = function(in[i]);
}

void Widen(const void* from, DType dtype, int64_t count, float* to) {
  switch (dtype) {
    case DType::kFp32:
      return Map<float, float>(from, count, to, [](float x) { return x; });
    case DType::kBf16:
      return Map<uint16_t, float>(from, count, to, [](uint16_t x) { return Bf16ToFloat(x); });
    case DType::kFp16:
      return Map<uint16_t, float>(from, count, to, [](uint16_t x) { return Fp16ToFloat(x); });
    case DType::kE4M3:
      return Map<uint8_t, float>(from, count, to,
                                 [](uint8_t x) { return Fp8ToFloat(x, Format::kE4M3); });
    case DType::kE5M2:
      return Map<uint8_t, float>(from, count, to,
                                 [](uint8_t x) { return Fp8ToFloat(x, Format::kE5M2); });
    case DType::kE8M0:
      return Map<uint8_t, float>(from, count, to, [](uint8_t x) { return E8m0ToFloat(x); });
  }
}

void Narrow(const float* from, int64_t count, DType dtype, void* to) {
  if (dtype == DType::kBf16) {
    Map<float, uint16_t>(from, count, to, [](float x) { return FloatToBf16(x); });
  } else if (dtype == DType::kFp16) {
    Map<float, uint16_t>(from, count, to, [](float x) { return FloatToFp16(x); });
  } else {
    Map<float, uint32_t>(from, count, to, [](float x) {
      return Select((BitsOf(x) & kMagnitudeMask) > kInfinityBits, kMagnitudeMask, BitsOf(x));
    });
  }
}

// Magnitudes order as their bits do, and an integer maximum vectorizes.
uint32_t FiniteMagnitude(float value) {
  return Select(IsFinite(value), BitsOf(value) & kMagnitudeMask, 0);
}

uint32_t MaxMagnitude(const float* values, int64_t count) {
  uint32_t max = 0;
  for (int64_t i = 0; i < count; ++i) max = std::max(max, BitsOf(values[i]) & kMagnitudeMask);
  return max;
}

SpanTally Measure(const float* values, int64_t count) {
  uint32_t amax = MaxMagnitude(values, count);
  uint32_t nonfinite = 0;
  if (amax >= kInfinityBits) {
    amax = 0;
    for (int64_t i = 0; i < count; ++i) {
      amax = std::max(amax, FiniteMagnitude(values[i]));
      nonfinite += !IsFinite(values[i]);
    }
  }
  return {.amax = FloatOf(amax), .nonfinite = nonfinite};
}

void MeasureEach(const float* __restrict values, int64_t count, float* __restrict amax) {
  for (int64_t i = 0; i < count; ++i) {
    amax[i] = FloatOf(std::max(BitsOf(amax[i]), FiniteMagnitude(values[i])));
  }
}

template <Format kFormat, typename Scales>
SpanTally CastAs(const float* __restrict values, int64_t count, Scales scale, float max_scale,
                 uint8_t* __restrict to) {
  for (int64_t i = 0; i < count; ++i) to[i] = CastToFp8(values[i], scale(i), kFormat);
  SpanTally tally = Measure(values, count);
  if (IsClipped(tally.amax, max_scale, kFormat)) {
    for (int64_t i = 0; i < count; ++i) tally.clipped += IsClipped(values[i], scale(i), kFormat);
  }
  return tally;
}

template <typename Scales>
SpanTally CastWith(const float* values, int64_t count, Scales scale, float max_scale, Format format,
                   uint8_t* to) {
  return format == Format::kE4M3 ? CastAs<Format::kE4M3>(values, count, scale, max_scale, to)
                                 : CastAs<Format::kE5M2>(values, count, scale, max_scale, to);
}

SpanTally Cast(const float* values, int64_t count, float scale, Format format, uint8_t* to) {
  return CastWith(values, count, [scale](int64_t) { return scale; }, scale, format, to);
}

SpanTally CastEach(const float* values, int64_t count, const float* scales, Format format,
                   uint8_t* to) {
  const float max_scale = FloatOf(MaxMagnitude(scales, count));
  return CastWith(values, count, [scales](int64_t i) { return scales[i]; }, max_scale, format, to);
}

// Each compiles a loop, with all that it calls, for one instruction set.
template <auto kLoop>
struct Portable {
  template <typename... Args>
  [[gnu::flatten]] static auto Run(Args... args) {
    return kLoop(args...);
  }
};

template <auto kLoop>
struct Avx2 {
  template <typename... Args>
  [[gnu::flatten, gnu::target("avx2")]] static auto Run(Args... args) {
    return kLoop(args...);
  }
};

template <template <auto> typename For>
SpanLoops Build(const char* name) {
  return {
      name,           For<Widen>::Run,   For<Narrow>::Run, For<Measure>::Run, For<MeasureEach>::Run,
      For<Cast>::Run, For<CastEach>::Run};
}

}  // namespace

const SpanLoops& PortableLoops() {
  static const SpanLoops loops = Build<Portable>("portable");
  return loops;
}

const SpanLoops& FastestLoops() {
  static const SpanLoops avx2 = Build<Avx2>("AVX2");
  return __builtin_cpu_supports("avx2") ? avx2 : PortableLoops();
}

}  // namespace fp8d::cpu
