#include "client/cli/checkpoint/values.h"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <cstring>
#include <limits>

#include "kernels/numerics.h"

// Compiles a loop twice, and picks one when the program loads. Clang would fail to emit the inline
// functions that such clones call.
#ifdef __clang__
#define FP8D_VECTORIZED
#else
#define FP8D_VECTORIZED [[gnu::target_clones("avx2", "default")]]
#endif

namespace fp8d::cli {
namespace {

// Three spans of floats stay in the L1 cache.
constexpr int64_t kSpan = 1024;

template <typename Bits>
[[gnu::always_inline]] inline Bits LargestBelow(Bits infinity, const std::byte* data,
                                                int64_t count) {
  const auto* bits = reinterpret_cast<const Bits*>(data);
  Bits largest = 0;
  for (int64_t i = 0; i < count; ++i) {
    const auto magnitude = static_cast<Bits>(bits[i] & std::numeric_limits<Bits>::max());
    const auto finite = static_cast<Bits>(magnitude & -static_cast<Bits>(magnitude < infinity));
    largest = largest > finite ? largest : finite;
  }
  return largest;
}

// Up to kSpan values of a Scaled, each beside its factor.
struct Span {
  [[gnu::always_inline]] Span(const Scaled& from, int64_t first)
      : count(std::min(kSpan, from.values.count - first)) {
    ToFloats(from.values.Slice(first, count), values);
    const int64_t col = from.skipped + first;
    for (int64_t i = 0, group = col / from.run; i < count; ++group) {
      const int64_t end = std::min(count, (group + 1) * from.run - col);
      for (const float factor = from.factors[group]; i < end; ++i) factors[i] = factor;
    }
  }

  int64_t count;
  alignas(32) float values[kSpan];
  alignas(32) float factors[kSpan];
};

// The distance between neighbours: at most this share of a normal value, and fixed below those.
struct Step {
  float At(float value, float factor) const {
    return std::abs(value) * relative + std::abs(factor) * subnormal;
  }

  float relative;
  float subnormal;
};

Step StepOf(client::DType dtype) {
  switch (dtype) {
    case client::DType::kE4M3:
      return {0x1p-3F, 0x1p-9F};
    case client::DType::kE5M2:
      return {0x1p-2F, 0x1p-16F};
    case client::DType::kFp32:
    case client::DType::kBf16:
    case client::DType::kFp16:
      return {0x1p-7F, 0x1p-24F};  // The coarser of bf16 and fp16 in each.
    case client::DType::kE8M0:
      break;
  }
  std::abort();
}

Loss CompareWithCare(const float* originals, const Span& copy, Step step) {
  Loss loss;
  for (int64_t i = 0; i < copy.count; ++i) {
    const float original = originals[i];
    const float value = copy.values[i] * copy.factors[i];
    if (!IsFinite(value)) {
      ++loss.nonfinite;
      loss.spoiled += IsFinite(original);
    } else if (IsFinite(original)) {
      const double error = double{value} - original;
      loss.signal += double{original} * original;
      loss.noise += error * error;
      loss.flushed += value == 0 && original != 0;
      loss.astray += std::abs(error) > step.At(original, copy.factors[i]);
    }
  }
  return loss;
}

FP8D_VECTORIZED Loss CompareSpan(Values source, const Scaled& scaled, int64_t first) {
  const Span copy(scaled, first);
  alignas(32) float originals[kSpan];
  ToFloats(source.Slice(first, copy.count), originals);
  const Step step = StepOf(scaled.values.dtype);
  float signal = 0;
  float noise = 0;
  uint32_t flushed = 0;
  uint32_t astray = 0;
#pragma omp simd reduction(+ : signal, noise, flushed, astray)
  for (int64_t i = 0; i < copy.count; ++i) {
    const float value = copy.values[i] * copy.factors[i];
    const float error = value - originals[i];
    signal += originals[i] * originals[i];
    noise += error * error;
    flushed += static_cast<uint32_t>(value == 0) & static_cast<uint32_t>(error != 0);
    astray += std::abs(error) > step.At(originals[i], copy.factors[i]);
  }
  // Rarely a value is not finite, or the squares leave fp32's range.
  if (!IsFinite(signal + noise) || signal < 1e-20F) return CompareWithCare(originals, copy, step);
  return {.signal = signal, .noise = noise, .flushed = flushed, .astray = astray};
}

FP8D_VECTORIZED void WidenSpan(const Scaled& from, int64_t first, client::DType dtype,
                               std::byte* to) {
  const Span span(from, first);
  const auto value = [&](int64_t i) { return span.values[i] * span.factors[i]; };
  auto* halves = reinterpret_cast<uint16_t*>(to);
  switch (dtype) {
    case client::DType::kFp32:
      for (int64_t i = 0; i < span.count; ++i) reinterpret_cast<float*>(to)[i] = value(i);
      break;
    case client::DType::kBf16:
      for (int64_t i = 0; i < span.count; ++i) halves[i] = FloatToBf16(value(i));
      break;
    case client::DType::kFp16:
      for (int64_t i = 0; i < span.count; ++i) halves[i] = FloatToFp16(value(i));
      break;
    default:
      std::abort();
  }
}

using Halves [[gnu::vector_size(16)]] = uint16_t;
constexpr int64_t kSide = 8;

// Interleaving each row of the upper half with one of the lower, three times, transposes a square.
void TransposeSquare(const uint16_t* from, int64_t cols, uint16_t* to, int64_t pitch) {
  Halves rows[kSide];
  for (int64_t i = 0; i < kSide; ++i) std::memcpy(&rows[i], from + i * cols, sizeof(Halves));
  for (int round = 0; round < 3; ++round) {
    Halves mixed[kSide];
    for (int64_t i = 0; i < kSide / 2; ++i) {
      const Halves upper = rows[i];
      const Halves lower = rows[i + kSide / 2];
      mixed[2 * i] = __builtin_shufflevector(upper, lower, 0, 8, 1, 9, 2, 10, 3, 11);
      mixed[2 * i + 1] = __builtin_shufflevector(upper, lower, 4, 12, 5, 13, 6, 14, 7, 15);
    }
    std::memcpy(rows, mixed, sizeof(rows));
  }
  for (int64_t i = 0; i < kSide; ++i) std::memcpy(to + i * pitch, &rows[i], sizeof(Halves));
}

template <typename Bits>
void TransposeBits(Values matrix, int64_t cols, std::byte* bytes, int64_t pitch) {
  const auto* from = reinterpret_cast<const Bits*>(matrix.data);
  auto* __restrict to = reinterpret_cast<Bits*>(bytes);
  const int64_t rows = matrix.count / cols;
  for (int64_t col = 0; col < cols; col += kSide) {
    const int64_t end = std::min(cols, col + kSide);
    int64_t done = 0;
    if constexpr (sizeof(Bits) == 2) {
      for (; end - col == kSide && done + kSide <= rows; done += kSide) {
        TransposeSquare(from + done * cols + col, cols, to + col * pitch + done, pitch);
      }
    }
    for (int64_t line = col; line < end; ++line) {
      for (int64_t row = done; row < rows; ++row) to[line * pitch + row] = from[row * cols + line];
    }
  }
}

}  // namespace

Loss& Loss::operator+=(const Loss& other) {
  signal += other.signal;
  noise += other.noise;
  flushed += other.flushed;
  nonfinite += other.nonfinite;
  spoiled += other.spoiled;
  astray += other.astray;
  return *this;
}

double Loss::sqnr_db() const {
  return noise == 0 ? std::numeric_limits<double>::infinity() : 10 * std::log10(signal / noise);
}

FP8D_VECTORIZED float Amax(Values values) {
  const auto [dtype, data, count] = values;
  switch (dtype) {
    case client::DType::kFp32:
      return FloatOf(LargestBelow<int32_t>(kInfinityBits, data, count));
    case client::DType::kBf16:
      return Bf16ToFloat(LargestBelow<int16_t>(0x7F80, data, count));
    case client::DType::kFp16:
      return Fp16ToFloat(LargestBelow<int16_t>(0x7C00, data, count));
    default:
      std::abort();
  }
}

FP8D_VECTORIZED void ToFloats(Values values, float* __restrict to) {
  const auto* bytes = reinterpret_cast<const uint8_t*>(values.data);
  const auto* halves = reinterpret_cast<const uint16_t*>(values.data);
  const int64_t count = values.count;
  switch (values.dtype) {
    case client::DType::kFp32:
      std::memcpy(to, bytes, count * sizeof(float));
      break;
    case client::DType::kBf16:
      for (int64_t i = 0; i < count; ++i) to[i] = Bf16ToFloat(halves[i]);
      break;
    case client::DType::kFp16:
      for (int64_t i = 0; i < count; ++i) to[i] = Fp16ToFloat(halves[i]);
      break;
    case client::DType::kE4M3:
      for (int64_t i = 0; i < count; ++i) to[i] = Fp8ToFloat(bytes[i], Format::kE4M3);
      break;
    case client::DType::kE5M2:
      for (int64_t i = 0; i < count; ++i) to[i] = Fp8ToFloat(bytes[i], Format::kE5M2);
      break;
    case client::DType::kE8M0:
      for (int64_t i = 0; i < count; ++i) to[i] = E8m0ToFloat(bytes[i]);
      break;
  }
}

void Widen(const Scaled& from, client::DType dtype, std::byte* to) {
  for (int64_t i = 0; i < from.values.count; i += kSpan) {
    WidenSpan(from, i, dtype, to + i * client::ElementSize(dtype));
  }
}

void Transpose(Values from, int64_t cols, std::byte* to, int64_t pitch) {
  switch (client::ElementSize(from.dtype)) {
    case 2:
      return TransposeBits<uint16_t>(from, cols, to, pitch);
    case 4:
      return TransposeBits<uint32_t>(from, cols, to, pitch);
    default:
      std::abort();
  }
}

Loss Compare(Values source, const Scaled& copy) {
  Loss loss;
  for (int64_t i = 0; i < source.count; i += kSpan) loss += CompareSpan(source, copy, i);
  return loss;
}

}  // namespace fp8d::cli
