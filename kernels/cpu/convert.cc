#include "kernels/cpu/convert.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "kernels/cpu/transpose.h"

namespace fp8d::cpu {

void ReadScaled(const SpanLoops& loops, const ScaledMatrix& matrix, int64_t row, int64_t col,
                int64_t count, float* values) {
  const void* from =
      ElementAt(matrix.data, matrix.dtype, row * matrix.row_stride + col * matrix.col_stride);
  if (matrix.col_stride == 1) {
    loops.widen(from, matrix.dtype, count, values);
  } else {
    float gathered[kSpan] = {};
    for (int64_t i = 0; i < count; ++i) {
      std::memcpy(ElementAt(gathered, matrix.dtype, i),
                  ElementAt(from, matrix.dtype, i * matrix.col_stride), SizeOf(matrix.dtype));
    }
    loops.widen(gathered, matrix.dtype, count, values);
  }
  const int shift = matrix.layout.group.col_shift;
  Vectorized(loops.set, [&] {
    for (int64_t i = 0; i < count;) {
      const float factor = matrix.Factor(row, col + i);
      const int64_t end = std::min(count, ((((col + i) >> shift) + 1) << shift) - col);
      for (; i < end; ++i) values[i] *= factor;
    }
  });
}

void Convert(const Context& context, const ConvertJob& job) {
  const int64_t across = CeilDiv(job.cols, kSpan);
  ParallelFor(context, job.rows * across, job.rows * job.cols, [&](int64_t span) {
    const int64_t row = span / across;
    const int64_t col = span % across * kSpan;
    const int64_t count = std::min(kSpan, job.cols - col);
    float values[kSpan];
    ReadScaled(*context.loops, job.input, row, col, count, values);
    if (job.bias) {
      float bias[kSpan];
      context.loops->widen(ElementAt(job.bias.data, job.bias.dtype, col), job.bias.dtype, count,
                           bias);
      for (int64_t i = 0; i < count; ++i) values[i] += bias[i];
    }
    context.loops->narrow(
        values, count, job.output_dtype,
        ElementAt(job.output.data, job.output_dtype, row * job.output.pitch + col));
  });
}

void Repack(const Context& context, const RepackJob& job) {
  const auto [from, to] = std::pair(job.input, job.output);
  ParallelFor(context, CeilDiv(job.rows, kTransposedRows), job.rows * job.cols, [&](int64_t band) {
    const int64_t first = band * kTransposedRows;
    const int64_t rows = std::min(kTransposedRows, job.rows - first);
    if (job.transpose) {
      return Transpose({from.data + first * from.pitch, from.pitch}, rows, job.cols,
                       {to.data + first, to.pitch});
    }
    for (int64_t row = first; row < first + rows; ++row) {
      std::copy_n(from.data + row * from.pitch, job.cols, to.data + row * to.pitch);
    }
  });
}

}  // namespace fp8d::cpu
