#include "kernels/cpu/spans.h"

#include <algorithm>
#include <cstring>
#include <type_traits>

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

// An element is a float, or the bits of a bf16.
float ValueOf(float element) { return element; }
float ValueOf(uint16_t element) { return Bf16ToFloat(element); }

uint32_t MaxMagnitude(const float* values, int64_t count) {
  uint32_t max = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) max = std::max(max, BitsOf(values[i]) & kMagnitudeMask);
  return max;
}

uint32_t MaxMagnitude(const uint16_t* values, int64_t count) {
  int16_t max = 0;
#pragma GCC unroll 4
  for (int64_t i = 0; i < count; ++i) max = std::max(max, static_cast<int16_t>(values[i] & 0x7FFF));
  return BitsOf(ValueOf(static_cast<uint16_t>(max)));
}

template <typename Element>
SpanTally MeasureAll(const Element* values, int64_t count) {
  uint32_t amax = MaxMagnitude(values, count);
  uint32_t nonfinite = 0;
  if (amax >= kInfinityBits) {
    amax = 0;
    for (int64_t i = 0; i < count; ++i) {
      amax = std::max(amax, FiniteMagnitude(ValueOf(values[i])));
      nonfinite += !IsFinite(ValueOf(values[i]));
    }
  }
  return {.amax = FloatOf(amax), .nonfinite = nonfinite};
}

template <typename Function>
auto WithElements(SpanValues values, Function function) {
  return values.dtype == DType::kBf16 ? function(static_cast<const uint16_t*>(values.data))
                                      : function(static_cast<const float*>(values.data));
}

SpanTally Measure(SpanValues values, int64_t count) {
  return WithElements(values, [&](const auto* elements) { return MeasureAll(elements, count); });
}

void MeasureEach(const float* __restrict values, int64_t count, float* __restrict amax) {
  for (int64_t i = 0; i < count; ++i) {
    amax[i] = FloatOf(std::max(BitsOf(amax[i]), FiniteMagnitude(values[i])));
  }
}

// CastToFp8() of finite values, in a third of the instructions.
template <Format kFormat>
class FiniteEncoder {
 public:
  // A known bound would be compiled as a branch, which does not vectorize.
  FiniteEncoder() { asm("" : "+r"(max_)); }

  // The low byte is the code, and the rest is garbage. One ulp of `anchor` is one step of FP8 in
  // the value's binade, so the addition does the rounding, and leaves the steps in the low bits.
  uint32_t Magnitude(uint32_t magnitude, float scale) const {
    const int32_t scaled = std::min<int32_t>(BitsOf(FloatOf(magnitude) * scale), max_);
    const int32_t binade = std::max<int32_t>(scaled & kInfinityBits, kMinNormal);
    // An int32_t would overflow for a NaN, whose code the caller replaces.
    const uint32_t anchor = binade + (uint32_t{kDropped} << 23);
    return BitsOf(FloatOf(scaled) + FloatOf(anchor)) + (binade >> kDropped) -
           (kMinNormal >> kDropped);
  }

  uint8_t operator()(float value, float scale) const {
    return Magnitude(BitsOf(value) & kMagnitudeMask, scale) | (BitsOf(value) >> 24 & 0x80);
  }

  // Two bf16 values stay in one lane, so nothing is widened across lanes.
  uint16_t Pair(uint32_t pair, float scale) const {
    const uint32_t low = Magnitude(pair << 16 & kMagnitudeMask, scale) & 0xFF;
    const uint32_t high = Magnitude(pair & 0x7FFF0000, scale) << 8;
    return low | high | (pair >> 8 & 0x80) | (pair >> 16 & 0x8000);
  }

 private:
  static constexpr int32_t kDropped = 23 - InfoOf(kFormat).mantissa_bits;
  static constexpr int32_t kMinNormal = (128 - InfoOf(kFormat).bias) << 23;

  int32_t max_ = static_cast<int32_t>(BitsOf(MaxValue(kFormat)));
};

// In a span of bf16, the two values of a pair must have one scale.
template <Format kFormat, typename Element, typename Scales>
void CastFinite(const Element* __restrict values, int64_t count, Scales scale,
                uint8_t* __restrict to) {
  const FiniteEncoder<kFormat> encode;
  const int64_t pairs = std::is_same_v<Element, uint16_t> ? count / 2 : 0;
  for (int64_t i = 0; i < pairs; ++i) {
    uint32_t pair;
    std::memcpy(&pair, values + 2 * i, sizeof pair);
    const uint16_t bytes = encode.Pair(pair, scale(2 * i));
    std::memcpy(to + 2 * i, &bytes, sizeof bytes);
  }
  for (int64_t i = 2 * pairs; i < count; ++i) to[i] = encode(ValueOf(values[i]), scale(i));
}

// Memory would otherwise idle while values that have been measured are cast from the cache.
template <int kCount, typename Element>
void Prefetch(const Element* values) {
  for (size_t i = 0; i < kCount; i += 64 / sizeof(Element)) __builtin_prefetch(values + i, 0, 2);
}

template <typename Element>
void MarkNonfinite(const Element* values, int64_t count, uint8_t* to) {
  for (int64_t i = 0; i < count; ++i) {
    if (!IsFinite(ValueOf(values[i]))) to[i] = kNanByte;
  }
}

template <Format kFormat, typename Element, typename Scales>
SpanTally CastAs(const Element* values, int64_t count, Scales scale, float max_scale, uint8_t* to) {
  constexpr int kRun = 256;
  int64_t done = 0;
  for (; done + kRun <= count; done += kRun) {
    Prefetch<kRun>(values + done + kCellElements);
    CastFinite<kFormat>(values + done, kRun, [&](int64_t i) { return scale(done + i); }, to + done);
  }
  CastFinite<kFormat>(
      values + done, count - done, [&](int64_t i) { return scale(done + i); }, to + done);
  SpanTally tally = MeasureAll(values, count);
  if (tally.nonfinite > 0) MarkNonfinite(values, count, to);
  if (IsClipped(tally.amax, max_scale, kFormat)) {
    for (int64_t i = 0; i < count; ++i)
      tally.clipped += IsClipped(ValueOf(values[i]), scale(i), kFormat);
  }
  return tally;
}

template <typename Element, typename Scales>
SpanTally CastWith(const Element* values, int64_t count, Scales scale, float max_scale,
                   Format format, uint8_t* to) {
  return WithFormat(
      format, [&](auto known) { return CastAs<known()>(values, count, scale, max_scale, to); });
}

SpanTally Cast(SpanValues values, int64_t count, float scale, Format format, uint8_t* to) {
  return WithElements(values, [&](const auto* elements) {
    return CastWith(elements, count, [scale](int64_t) { return scale; }, scale, format, to);
  });
}

SpanTally CastEach(const float* values, int64_t count, const float* scales, Format format,
                   uint8_t* to) {
  const float max_scale = FloatOf(MaxMagnitude(scales, count));
  return CastWith(values, count, [scales](int64_t i) { return scales[i]; }, max_scale, format, to);
}

template <Format kFormat, int kRun, typename Element>
uint32_t CastRunsAs(const Element* values, int64_t runs, ScaleRule rule, float* __restrict amaxes,
                    float* __restrict scales, uint8_t* to) {
  uint32_t nonfinite = 0;
  for (int64_t i = 0; i < runs; ++i) {
    const SpanTally found = MeasureAll(values + i * kRun, kRun);
    amaxes[i] = found.amax;
    nonfinite += found.nonfinite;
  }
  for (int64_t i = 0; i < runs; ++i) scales[i] = ScaleFromAmax(amaxes[i], rule);
  // One run of 32 bf16 values would fill only half of the widest vectors, so two go together.
  const int64_t paired = kRun == 32 && std::is_same_v<Element, uint16_t> ? runs / 2 * 2 : 0;
  for (int64_t i = 0; i < paired; i += 2) {
    Prefetch<2 * kRun>(values + (runs + i) * kRun);
    const auto scale = [first = BitsOf(scales[i]), second = BitsOf(scales[i + 1])](int64_t at) {
      return FloatOf(Select(static_cast<int32_t>(at) < kRun, first, second));
    };
    CastFinite<kFormat>(values + i * kRun, int64_t{2} * kRun, scale, to + i * kRun);
  }
  for (int64_t i = paired; i < runs; ++i) {
    Prefetch<kRun>(values + (runs + i) * kRun);
    const auto scale = [own = scales[i]](int64_t) { return own; };
    CastFinite<kFormat>(values + i * kRun, kRun, scale, to + i * kRun);
  }
  if (nonfinite > 0) MarkNonfinite(values, runs * kRun, to);
  return nonfinite;
}

uint32_t CastRuns(SpanValues values, int64_t count, int64_t run, ScaleRule rule, float* amaxes,
                  float* scales, uint8_t* to) {
  return WithElements(values, [&](const auto* elements) {
    return WithFormat(rule.format, [&](auto known) {
      return run == 32 ? CastRunsAs<known(), 32>(elements, count / run, rule, amaxes, scales, to)
                       : CastRunsAs<known(), 128>(elements, count / run, rule, amaxes, scales, to);
    });
  });
}

template <template <auto> typename For>
SpanLoops Build(InstructionSet set, const char* name) {
  return {set,
          name,
          For<Widen>::Run,
          For<Narrow>::Run,
          For<Measure>::Run,
          For<MeasureEach>::Run,
          For<Cast>::Run,
          For<CastEach>::Run,
          For<CastRuns>::Run};
}

}  // namespace

std::span<const SpanLoops> SupportedLoops() {
  static const SpanLoops loops[] = {Build<Portable>(InstructionSet::kPortable, "portable"),
                                    Build<Avx2>(InstructionSet::kAvx2, "AVX2"),
                                    Build<Avx512>(InstructionSet::kAvx512, "AVX-512")};
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) return loops;
  return std::span(loops).first(__builtin_cpu_supports("avx2") ? 2 : 1);
}

}  // namespace fp8d::cpu
