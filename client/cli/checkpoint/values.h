// Passes over values on the host. They judge the bytes that are stored, whoever cast them.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_VALUES_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_VALUES_H_

#include <cstddef>
#include <cstdint>

#include "fp8d/tensor.h"

namespace fp8d::cli {

// Elements in host memory, aligned to their size.
struct Values {
  Values Slice(int64_t first, int64_t length) const {
    return {dtype, data + first * client::ElementSize(dtype), length};
  }

  client::DType dtype;
  const std::byte* data;
  int64_t count;
};

// Each `run` values in turn are multiplied by the next of `factors`.
struct Scaled {
  Values values;
  const float* factors;
  int64_t run;
  // The values of the row that come before these.
  int64_t skipped = 0;
};

inline Scaled Unscaled(Values values) {
  static constexpr float kOne = 1;
  return {values, &kOne, values.count};
}

// How a copy differs from its source. The journal stores it byte for byte.
struct Loss {
  Loss& operator+=(const Loss& other);
  // Infinite if the copy is exact.
  double sqnr_db() const;

  // Sums of squares, over the values that are finite in both.
  double signal = 0;
  double noise = 0;
  // Zero only in the copy.
  uint64_t flushed = 0;
  // NaN or infinite in the copy, and of those the ones that are finite in the source.
  uint64_t nonfinite = 0;
  uint64_t spoiled = 0;
  // More than one step of the copy's type away from the source.
  uint64_t astray = 0;
};

// The largest finite magnitude of fp32, bf16 or fp16 values.
float Amax(Values values);

void ToFloats(Values values, float* to);
// `dtype` is fp32, bf16 or fp16.
void Widen(const Scaled& from, client::DType dtype, std::byte* to);
// `from` is a contiguous matrix of 2- or 4-byte elements, and `pitch` is in elements.
void Transpose(Values from, int64_t cols, std::byte* to, int64_t pitch);
Loss Compare(Values source, const Scaled& copy);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_VALUES_H_
