// The arithmetic of docs/numerics.md, for host and device alike. It relies on IEEE rounding and
// on subnormals, so it must never be built with fast-math or flush-to-zero.
//
// The element conversions have no branches, which lets the CPU back end vectorize them.

#ifndef FP8D_KERNELS_NUMERICS_H_
#define FP8D_KERNELS_NUMERICS_H_

#include <cstdint>
#include <cstring>

#include "kernels/types.h"

namespace fp8d {

inline constexpr uint32_t kMagnitudeMask = 0x7FFFFFFF;
inline constexpr uint32_t kInfinityBits = 0x7F800000;
inline constexpr uint8_t kNanByte = 0x7F;
// Within these bounds a scale and its inverse are both normal numbers.
inline constexpr float kMinScale = 0x1p-126f;
inline constexpr float kMaxScale = 0x1p126f;
inline constexpr int kMaxMargin = 64;

FP8D_INLINE uint32_t BitsOf(float value) {
  uint32_t bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

FP8D_INLINE float FloatOf(uint32_t bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

FP8D_INLINE bool IsFinite(float value) { return (BitsOf(value) & kMagnitudeMask) < kInfinityBits; }
FP8D_INLINE bool IsValidScale(float scale) { return scale >= kMinScale && scale <= kMaxScale; }

// `yes` if `condition` holds and `no` otherwise, with both evaluated.
FP8D_INLINE uint32_t Select(bool condition, uint32_t yes, uint32_t no) {
  const uint32_t mask = -static_cast<uint32_t>(condition);
  return (yes & mask) | (no & ~mask);
}

FP8D_INLINE constexpr float MaxValue(Format format) { return InfoOf(format).max_value; }
FP8D_INLINE constexpr float MaxUnclipped(Format format) { return InfoOf(format).max_unclipped; }

// How an amax becomes a scale.
struct ScaleRule {
  Format format = Format::kE4M3;
  bool pow2 = false;
  // The MX rule; `pow2` and `margin` do not apply.
  bool e8m0 = false;
  uint8_t margin = 0;
};

FP8D_INLINE float FloorToPow2(float scale) { return FloatOf(BitsOf(scale) & kInfinityBits); }

// The biased exponent of amax / MaxValue(), rounded up.
FP8D_INLINE uint8_t E8m0FromAmax(float amax, Format format) {
  const float inverse_max =
      WithFormat(format, [](auto known) { return 1.0f / MaxValue(known.value); });
  return static_cast<uint8_t>((BitsOf(amax * inverse_max) + 0x7FFFFF) >> 23);
}

// The E8M0 byte that undoes a power-of-two scale.
FP8D_INLINE uint8_t E8m0FromScale(float scale) {
  return static_cast<uint8_t>(254 - (BitsOf(scale) >> 23));
}

// 2^(byte - 127); the byte 255 is NaN.
FP8D_INLINE float E8m0ToFloat(uint8_t byte) {
  return FloatOf(uint32_t{byte} << 23 | (byte == 0 || byte == 255 ? 0x400000 : 0));
}

FP8D_INLINE float ScaleFromAmax(float amax, ScaleRule rule) {
  if (rule.e8m0) return FloatOf((254U - E8m0FromAmax(amax, rule.format)) << 23);
  // The rule is fp32(F / max(amax, 1e-12)) in fp64. Above the floor, one fp32 division gives the
  // same bits, and 1e-12f is the last fp32 value below the floor.
  const float at_floor = WithFormat(
      rule.format, [](auto known) { return static_cast<float>(MaxValue(known.value) / 1e-12); });
  const float quotient = MaxValue(rule.format) / (amax > 1e-12f ? amax : 1.0f);
  float scale = (amax > 1e-12f ? quotient : at_floor) * FloatOf((127U - rule.margin) << 23);
  scale = scale < kMinScale ? kMinScale : scale;
  return rule.pow2 ? FloorToPow2(scale) : scale;
}

FP8D_INLINE float InverseScale(float scale) { return 1.0f / scale; }

// A floating-point type that is narrower than fp32 and has subnormals.
struct SmallFloat {
  uint32_t mantissa_bits;
  uint32_t bias;

  // Rounds the bits of an fp32 magnitude to nearest even. The result must be in range.
  FP8D_INLINE uint32_t Encode(uint32_t magnitude) const {
    const uint32_t dropped = 23 - mantissa_bits;
    const uint32_t rounded = magnitude + (1U << (dropped - 1)) - 1 + ((magnitude >> dropped) & 1);
    const uint32_t normal = (rounded >> dropped) - ((127 - bias) << mantissa_bits);
    // One ulp of `anchor` is the smallest subnormal, so the addition does the rounding.
    const uint32_t anchor = (128 - bias + dropped) << 23;
    const uint32_t subnormal = BitsOf(FloatOf(magnitude) + FloatOf(anchor)) - anchor;
    return Select(static_cast<int32_t>(magnitude) < static_cast<int32_t>((128 - bias) << 23),
                  subnormal, normal);
  }

  // The bits of the fp32 value of a finite magnitude.
  FP8D_INLINE uint32_t Decode(uint32_t magnitude) const {
    const uint32_t normal = (magnitude << (23 - mantissa_bits)) + ((127 - bias) << 23);
    const uint32_t min_normal = (128 - bias) << 23;
    const uint32_t subnormal = BitsOf(FloatOf(normal + (1U << 23)) - FloatOf(min_normal));
    return Select(magnitude >> mantissa_bits == 0, subnormal, normal);
  }
};

FP8D_INLINE SmallFloat SmallFloatOf(Format format) {
  return {InfoOf(format).mantissa_bits, InfoOf(format).bias};
}

// The FP8 byte of `value * scale`. On the GPU, cvt.rn.satfinite gives the same bytes.
FP8D_INLINE uint8_t CastToFp8(float value, float scale, Format format) {
  const SmallFloat type = SmallFloatOf(format);
  const uint32_t bits = BitsOf(value * scale);
  const uint32_t magnitude = bits & kMagnitudeMask;
  const uint32_t max = BitsOf(MaxValue(format));
  const uint32_t byte = type.Encode(magnitude < max ? magnitude : max) | (bits >> 31 << 7);
  return static_cast<uint8_t>(Select(IsFinite(value), byte, kNanByte));
}

FP8D_INLINE bool IsClipped(float value, float scale, Format format) {
  return (BitsOf(value * scale) & kMagnitudeMask) > BitsOf(MaxUnclipped(format)) && IsFinite(value);
}

FP8D_INLINE float Bf16ToFloat(uint16_t bits) { return FloatOf(uint32_t{bits} << 16); }

FP8D_INLINE float Fp16ToFloat(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  return FloatOf((uint32_t{bits} >> 15 << 31) |
                 Select(magnitude >= 0x7C00, magnitude << 13 | kInfinityBits,
                        SmallFloat{10, 15}.Decode(magnitude)));
}

FP8D_INLINE float Fp8ToFloat(uint8_t byte, Format format) {
  const SmallFloat type = SmallFloatOf(format);
  const uint32_t magnitude = byte & 0x7FU;
  const uint32_t finite = type.Decode(magnitude);
  const uint32_t special = InfoOf(format).has_infinity
                               ? magnitude << (23 - type.mantissa_bits) | kInfinityBits
                               : kMagnitudeMask;
  return FloatOf((uint32_t{byte} >> 7 << 31) |
                 Select(finite > BitsOf(MaxValue(format)), special, finite));
}

// Narrowing gives every NaN the bits that the GPU gives it: all ones but the sign.
FP8D_INLINE uint16_t FloatToBf16(float value) {
  const uint32_t bits = BitsOf(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  return static_cast<uint16_t>(Select((bits & kMagnitudeMask) > kInfinityBits, 0x7FFF, rounded));
}

FP8D_INLINE uint16_t FloatToFp16(float value) {
  const uint32_t magnitude = BitsOf(value) & kMagnitudeMask;
  const uint32_t overflow = BitsOf(65536.0f);  // Encodes as infinity.
  const uint32_t rounded = SmallFloat{10, 15}.Encode(magnitude < overflow ? magnitude : overflow);
  return static_cast<uint16_t>(
      Select(magnitude > kInfinityBits, 0x7FFF, rounded | (BitsOf(value) >> 31 << 15)));
}

}  // namespace fp8d

#endif  // FP8D_KERNELS_NUMERICS_H_
