// A slow, plain statement of docs/numerics.md that shares no code with the kernels.

#ifndef FP8D_TESTS_KERNELS_REFERENCE_H_
#define FP8D_TESTS_KERNELS_REFERENCE_H_

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "kernels/types.h"

namespace fp8d::reference {

using Bytes = std::vector<uint8_t>;

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNan = std::numeric_limits<double>::quiet_NaN();

struct Encoding {
  int bits;
  int mantissa_bits;
  int bias;
  // The first magnitude that is not a finite number.
  uint32_t end;

  // Goes on past `end` as if the exponent had no limit.
  double Magnitude(uint32_t code) const {
    const int exponent = static_cast<int>(code >> mantissa_bits);
    const double fraction = std::ldexp(code & ((1U << mantissa_bits) - 1), -mantissa_bits);
    return exponent == 0 ? std::ldexp(fraction, 1 - bias)
                         : std::ldexp(1 + fraction, exponent - bias);
  }

  double Value(uint32_t code) const {
    const uint32_t magnitude = code & ((1U << (bits - 1)) - 1);
    const bool infinite = magnitude == end && (end & ((1U << mantissa_bits) - 1)) == 0;
    const double value = magnitude < end ? Magnitude(magnitude) : infinite ? kInfinity : kNan;
    return code >> (bits - 1) != 0 ? -value : value;
  }

  // The nearest magnitude, ties to even; `end` for all that round past the last finite one.
  uint32_t Round(double magnitude) const {
    if (magnitude >= Magnitude(end)) return end;
    const int exponent = std::max(magnitude == 0 ? -bias : std::ilogb(magnitude), 1 - bias);
    const double steps = std::nearbyint(std::ldexp(magnitude, mantissa_bits - exponent));
    return static_cast<uint32_t>(((exponent + bias - 1) << mantissa_bits) + steps);
  }

  uint32_t Sign(double value) const { return std::signbit(value) ? 1U << (bits - 1) : 0; }
};

inline Encoding EncodingOf(DType dtype) {
  if (dtype == DType::kFp32) return {32, 23, 127, 0x7F800000};
  if (dtype == DType::kBf16) return {16, 7, 127, 0x7F80};
  if (dtype == DType::kFp16) return {16, 10, 15, 0x7C00};
  return dtype == DType::kE4M3 ? Encoding{8, 3, 7, 0x7F} : Encoding{8, 2, 15, 0x7C};
}

inline double Get(const Bytes& bytes, DType dtype, int64_t index) {
  uint32_t code = 0;
  std::memcpy(&code, &bytes[index * SizeOf(dtype)], SizeOf(dtype));
  return EncodingOf(dtype).Value(code);
}

// Rounds to a wide type.
inline void Put(Bytes& bytes, DType dtype, int64_t index, double value) {
  const Encoding type = EncodingOf(dtype);
  const uint32_t code = std::isnan(value) ? (1U << (type.bits - 1)) - 1
                                          : type.Round(std::abs(value)) | type.Sign(value);
  std::memcpy(&bytes[index * SizeOf(dtype)], &code, SizeOf(dtype));
}

inline double Largest(Format format) { return format == Format::kE4M3 ? 448 : 57344; }

inline float Scale(float amax, Format format, bool pow2, int margin = 0) {
  const auto scale = static_cast<float>(Largest(format) / std::max<double>(amax, 1e-12));
  const float reduced = std::max(std::ldexp(scale, -margin), 0x1p-126f);
  return pow2 ? std::ldexp(1.0f, std::ilogb(reduced)) : reduced;
}

inline int MxExponent(float amax, Format format) {
  const auto bits = std::bit_cast<uint32_t>(amax * static_cast<float>(1 / Largest(format)));
  return static_cast<int>(bits >> 23) + ((bits & 0x7FFFFF) != 0);
}

struct Cast {
  uint8_t byte;
  bool clipped;
};

inline Cast CastOne(float value, float scale, Format format) {
  if (!std::isfinite(value)) return {0x7F, false};
  const Encoding type = EncodingOf(DTypeOf(format));
  const uint32_t rounded = type.Round(std::abs(value * scale));
  return {static_cast<uint8_t>(std::min(rounded, type.end - 1) | type.Sign(value)),
          rounded >= type.end};
}

}  // namespace fp8d::reference

#endif  // FP8D_TESTS_KERNELS_REFERENCE_H_
