#include "kernels/cpu/source.h"

#include <algorithm>
#include <cmath>

namespace fp8d::cpu {

void SourceReader::Widen(Rows<const void> matrix, int64_t row, int64_t col, int64_t count,
                         float* to) const {
  context_.loops->widen(ElementAt(matrix.data, source_.dtype, row * matrix.pitch + col),
                        source_.dtype, count, to);
}

void SourceReader::ReadSum(int64_t row, int64_t col, int64_t count, float* values) const {
  Widen(source_.input, row, col, count, values);
  if (!source_.second) return;
  float residual[kSpan];
  Widen(source_.second, row, col, count, residual);
  for (int64_t i = 0; i < count; ++i) values[i] += residual[i];
}

Moments SourceReader::MomentsOf(int64_t row) const {
  // Sums are taken around the row's first value, so that a large mean cancels nothing.
  double origin = 0;
  double sum = 0;
  double squares = 0;
  const bool centered = source_.producer == Producer::kLayerNorm;
  float values[kSpan];
  for (int64_t col = 0; col < source_.cols; col += kSpan) {
    const int64_t count = std::min(kSpan, source_.cols - col);
    ReadSum(row, col, count, values);
    if (centered && col == 0) origin = values[0];
#pragma omp simd reduction(+ : sum, squares)
    for (int64_t i = 0; i < count; ++i) {
      sum += values[i] - origin;
      squares += (values[i] - origin) * (values[i] - origin);
    }
    if (source_.sum) {
      context_.loops->narrow(
          values, count, source_.dtype,
          ElementAt(source_.sum.data, source_.dtype, row * source_.sum.pitch + col));
    }
  }
  const auto cols = static_cast<double>(source_.cols);
  const double shift = centered ? sum / cols : 0;
  return {static_cast<float>(origin + shift),
          static_cast<float>(1 / std::sqrt(squares / cols - shift * shift + source_.eps))};
}

void SourceReader::FindMoments() const {
  ParallelFor(context_, source_.rows, source_.rows * source_.cols,
              [&](int64_t row) { moments_[row] = MomentsOf(row); });
}

void SourceReader::Read(int64_t row, int64_t col, int64_t count, float* values) const {
  float other[kSpan];
  const auto widen_vector = [&](ColumnVector vector) {
    context_.loops->widen(ElementAt(vector.data, vector.dtype, col), vector.dtype, count, other);
  };
  switch (source_.producer) {
    case Producer::kNone:
      return Widen(source_.input, row, col, count, values);
    case Producer::kSwiGlu:
      Widen(source_.input, row, col, count, values);
      Widen(source_.second, row, col, count, other);
      for (int64_t i = 0; i < count; ++i) {
        values[i] = values[i] / (1 + std::exp(-values[i])) * other[i];
      }
      return;
    case Producer::kLayerNorm:
    case Producer::kRmsNorm:
      ReadSum(row, col, count, values);
      const auto [mean, rstd] = moments_[row];
      for (int64_t i = 0; i < count; ++i) values[i] = (values[i] - mean) * rstd;
      if (source_.weight) {
        widen_vector(source_.weight);
        for (int64_t i = 0; i < count; ++i) values[i] *= other[i];
      }
      if (source_.bias) {
        widen_vector(source_.bias);
        for (int64_t i = 0; i < count; ++i) values[i] += other[i];
      }
      return;
  }
}

}  // namespace fp8d::cpu
