#ifndef FP8D_KERNELS_CPU_SOURCE_H_
#define FP8D_KERNELS_CPU_SOURCE_H_

#include <cstdint>

#include "kernels/cpu/context.h"
#include "kernels/jobs.h"

namespace fp8d::cpu {

// Evaluates a Source, a span at a time. Read() is thread-safe.
class SourceReader {
 public:
  SourceReader(const Context& context, const Source& source) : context_(context), source_(source) {}

  // For a norm in either direction, before all else: finds the moments and writes the residual sum.
  void FindMoments() const;

  // Writes up to kSpan values, from (row, col) on, to `values`.
  void Read(int64_t row, int64_t col, int64_t count, float* values) const;

  // The same, or the values where they lie, if the loops can read them there.
  SpanValues Peek(int64_t row, int64_t col, int64_t count, float* values) const;

  // Starts to fetch such values into the cache, unless a producer makes them.
  void Prefetch(int64_t row, int64_t col, int64_t count) const;

  void WriteTo(Rows<void> matrix, DType dtype) const;

  // Fills `sums` with the values' column sums, and the source's own gradients. Each is optional.
  void SumColumns(ColumnSums sums) const;

 private:
  struct Span {
    int64_t row;
    int64_t col;
    int64_t count;
  };

  void Widen(Rows<const void> matrix, Span span, float* to) const;
  void Widen(ColumnVector vector, Span span, float* to) const;
  // The x, y and g of Moments.
  void ReadX(Span span, float* x) const;
  void ReadY(Span span, float* y) const;
  void ReadG(Span span, float* g) const;
  void Produce(Span span, float* values) const;
  void ReadSwiGluBackward(Span span, float* values) const;
  void FindRowMoments(int64_t row) const;
  template <typename ReadSpan>
  void SumSpans(ColumnSums sums, ReadSpan read) const;

  Context context_;
  Source source_;
};

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_SOURCE_H_
