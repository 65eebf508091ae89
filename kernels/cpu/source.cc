#include "kernels/cpu/source.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace fp8d::cpu {
namespace {

void ActivateAll(Activation activation, bool derivative, int64_t count, float* values) {
  const auto loop = [&](Activation known, bool known_derivative) {
    for (int64_t i = 0; i < count; ++i) values[i] = Activate(known, known_derivative, values[i]);
  };
  // With constants, SiLU's loops vectorize. The others call libm.
  if (activation != Activation::kSilu) return loop(activation, derivative);
  derivative ? loop(Activation::kSilu, true) : loop(Activation::kSilu, false);
}

// Adds term(i) for each i below `count`, in the same order under every instruction set.
template <typename Term>
double Sum(int64_t count, Term term) {
  constexpr int kLanes = 16;
  double lanes[kLanes] = {};
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) {
#pragma omp simd
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] += term(i + lane);
  }
  for (; i < count; ++i) lanes[0] += term(i);
  return std::accumulate(lanes, lanes + kLanes, 0.0);
}

}  // namespace

void SourceReader::Widen(Rows<const void> matrix, Span span, float* to) const {
  context_.loops->widen(ElementAt(matrix.data, source_.dtype, span.row * matrix.pitch + span.col),
                        source_.dtype, span.count, to);
}

void SourceReader::Widen(ColumnVector vector, Span span, float* to) const {
  context_.loops->widen(ElementAt(vector.data, vector.dtype, span.col), vector.dtype, span.count,
                        to);
}

void SourceReader::ReadX(Span span, float* x) const {
  Widen(source_.input, span, x);
  if (!source_.is_norm() || !source_.second) return;
  float residual[kSpan];
  Widen(source_.second, span, residual);
  for (int64_t i = 0; i < span.count; ++i) x[i] += residual[i];
}

void SourceReader::ReadY(Span span, float* y) const {
  ReadX(span, y);
  const Moments moments = source_.moments[span.row];
  for (int64_t i = 0; i < span.count; ++i) y[i] = (y[i] - moments.mean) * moments.rstd;
}

void SourceReader::ReadG(Span span, float* g) const {
  Widen(source_.second, span, g);
  if (!source_.weight) return;
  float weight[kSpan];
  Widen(source_.weight, span, weight);
  for (int64_t i = 0; i < span.count; ++i) g[i] *= weight[i];
}

void SourceReader::FindRowMoments(int64_t row) const {
  // Sums are taken around the row's first value, so that a large mean cancels nothing.
  double origin = 0;
  double x_sum = 0;
  double xx_sum = 0;
  double g_sum = 0;
  double gx_sum = 0;
  float x[kSpan];
  float g[kSpan];
  for (int64_t col = 0; col < source_.cols; col += kSpan) {
    const Span span{row, col, std::min(kSpan, source_.cols - col)};
    ReadX(span, x);
    if (source_.is_centered() && col == 0) origin = x[0];
    const auto moved = [&](int64_t i) { return x[i] - origin; };
    xx_sum += Sum(span.count, [&](int64_t i) { return moved(i) * moved(i); });
    if (source_.is_centered()) x_sum += Sum(span.count, moved);
    if (source_.is_norm_backward()) {
      ReadG(span, g);
      gx_sum += Sum(span.count, [&](int64_t i) { return g[i] * moved(i); });
      if (source_.is_centered()) g_sum += Sum(span.count, [&](int64_t i) { return g[i]; });
    }
    if (const Rows<void> sum = source_.sum) {
      context_.loops->narrow(x, span.count, source_.dtype,
                             ElementAt(sum.data, source_.dtype, row * sum.pitch + col));
    }
  }
  const auto cols = static_cast<double>(source_.cols);
  const double shift = source_.is_centered() ? x_sum / cols : 0;
  const double rstd = 1 / std::sqrt(xx_sum / cols - shift * shift + source_.eps);
  source_.moments[row] = {static_cast<float>(origin + shift), static_cast<float>(rstd),
                          static_cast<float>(source_.is_centered() ? g_sum / cols : 0),
                          static_cast<float>((gx_sum - shift * g_sum) * rstd / cols)};
}

void SourceReader::FindMoments() const {
  ParallelFor(context_, source_.rows, source_.rows * source_.cols,
              [&](int64_t row) { Vectorized(context_.loops->set, [&] { FindRowMoments(row); }); });
}

void SourceReader::ReadSwiGluBackward(Span span, float* values) const {
  const int64_t half = source_.cols / 2;
  float gate[kSpan];
  float up[kSpan];
  while (span.count > 0) {
    const bool of_gate = span.col < half;
    const int64_t col = of_gate ? span.col : span.col - half;
    const int64_t count = std::min(span.count, half - col);
    Widen(source_.second, {span.row, col, count}, values);
    Widen(source_.input, {span.row, col, count}, gate);
    Widen(source_.input, {span.row, half + col, count}, up);
    for (int64_t i = 0; i < count; ++i) {
      const float sigmoid = Sigmoid(gate[i]);
      values[i] *= sigmoid * (of_gate ? up[i] * (1 + gate[i] * (1 - sigmoid)) : gate[i]);
    }
    values += count;
    span = {span.row, span.col + count, span.count - count};
  }
}

SpanValues SourceReader::Peek(int64_t row, int64_t col, int64_t count, float* values) const {
  if (source_.producer == Producer::kNone && source_.dtype != DType::kFp16) {
    return SpanValues(source_.input.data, source_.dtype) + (row * source_.input.pitch + col);
  }
  Read(row, col, count, values);
  return values;
}

void SourceReader::Prefetch(int64_t row, int64_t col, int64_t count) const {
  if (source_.producer != Producer::kNone) return;
  const auto* bytes = static_cast<const char*>(
      ElementAt(source_.input.data, source_.dtype, row * source_.input.pitch + col));
  const int64_t size = count * SizeOf(source_.dtype);
  for (int64_t i = 0; i < size; i += 64) __builtin_prefetch(bytes + i, 0, 2);
}

void SourceReader::Read(int64_t row, int64_t col, int64_t count, float* values) const {
  const Span span{row, col, count};
  if (source_.producer == Producer::kNone) return Widen(source_.input, span, values);
  Vectorized(context_.loops->set, [&] { Produce(span, values); });
}

void SourceReader::Produce(Span span, float* values) const {
  const int64_t count = span.count;
  float other[kSpan];
  const auto add = [&](const auto& term) {
    if (!term) return;
    Widen(term, span, other);
    for (int64_t i = 0; i < count; ++i) values[i] += other[i];
  };
  const auto multiply = [&](const auto& factor) {
    if (!factor) return;
    Widen(factor, span, other);
    for (int64_t i = 0; i < count; ++i) values[i] *= other[i];
  };
  switch (source_.producer) {
    case Producer::kNone:
      return;
    case Producer::kSwiGlu:
      Widen(source_.input, span, values);
      Widen(source_.second, span, other);
      for (int64_t i = 0; i < count; ++i) values[i] *= Sigmoid(values[i]) * other[i];
      return;
    case Producer::kSwiGluBackward:
      return ReadSwiGluBackward(span, values);
    case Producer::kActivation:
    case Producer::kActivationBackward:
      Widen(source_.input, span, values);
      ActivateAll(source_.activation, source_.producer != Producer::kActivation, count, values);
      multiply(source_.second);
      return multiply(source_.third);
    case Producer::kLayerNorm:
    case Producer::kRmsNorm:
      ReadY(span, values);
      multiply(source_.weight);
      return add(source_.bias);
    case Producer::kLayerNormBackward:
    case Producer::kRmsNormBackward:
      ReadG(span, values);
      ReadY(span, other);
      const Moments m = source_.moments[span.row];
      for (int64_t i = 0; i < count; ++i) {
        values[i] = (values[i] - m.g_mean - other[i] * m.gy_mean) * m.rstd;
      }
      return add(source_.addend);
  }
}

void SourceReader::WriteTo(Rows<void> matrix, DType dtype) const {
  ParallelFor(context_, source_.rows, source_.rows * source_.cols, [&](int64_t row) {
    float values[kSpan];
    for (int64_t col = 0; col < source_.cols; col += kSpan) {
      const int64_t count = std::min(kSpan, source_.cols - col);
      Read(row, col, count, values);
      context_.loops->narrow(values, count, dtype,
                             ElementAt(matrix.data, dtype, row * matrix.pitch + col));
    }
  });
}

// A thread takes whole columns, so the order of each sum is fixed without the bands' scratch
// memory.
template <typename ReadSpan>
void SourceReader::SumSpans(ColumnSums sums, ReadSpan read) const {
  if (!sums) return;
  constexpr int64_t kWidth = 256;
  ParallelFor(context_, CeilDiv(source_.cols, kWidth), source_.rows * source_.cols, [&](int64_t i) {
    const int64_t count = std::min(kWidth, source_.cols - i * kWidth);
    double totals[kWidth] = {};
    float values[kWidth];
    for (int64_t row = 0; row < source_.rows; ++row) {
      read(Span{row, i * kWidth, count}, values);
      for (int64_t c = 0; c < count; ++c) totals[c] += values[c];
    }
    std::copy_n(totals, count, sums.total + i * kWidth);
  });
}

void SourceReader::SumColumns(ColumnSums sums) const {
  SumSpans(sums, [&](Span span, float* values) { Read(span.row, span.col, span.count, values); });
  SumSpans(source_.bias_gradient, [&](Span span, float* g) { Widen(source_.second, span, g); });
  SumSpans(source_.weight_gradient, [&](Span span, float* values) {
    float y[kSpan];
    ReadY(span, y);
    Widen(source_.second, span, values);
    for (int64_t i = 0; i < span.count; ++i) values[i] *= y[i];
  });
}

}  // namespace fp8d::cpu
