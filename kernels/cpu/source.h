#ifndef FP8D_KERNELS_CPU_SOURCE_H_
#define FP8D_KERNELS_CPU_SOURCE_H_

#include <cstdint>

#include "kernels/cpu/spans.h"
#include "kernels/jobs.h"

namespace fp8d::cpu {

// Evaluates a Source, a span at a time. Read() is thread-safe.
class SourceReader {
 public:
  // A norm keeps its rows' moments in `moments`.
  SourceReader(const Context& context, const Source& source, Moments* moments)
      : context_(context), source_(source), moments_(moments) {}

  // For a norm, before any Read(): finds the moments and writes the residual sum.
  void FindMoments() const;

  // Writes up to kSpan values, from (row, col) on, to `values`.
  void Read(int64_t row, int64_t col, int64_t count, float* values) const;

 private:
  void Widen(Rows<const void> matrix, int64_t row, int64_t col, int64_t count, float* to) const;
  void ReadSum(int64_t row, int64_t col, int64_t count, float* values) const;
  Moments MomentsOf(int64_t row) const;

  Context context_;
  Source source_;
  Moments* moments_;
};

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_SOURCE_H_
