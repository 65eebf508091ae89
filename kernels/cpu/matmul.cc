#include "kernels/cpu/matmul.h"

#include <cblas.h>

#include <utility>

#include "kernels/cpu/convert.h"

namespace fp8d::cpu {

Multiplier::Multiplier(const Context& context)
    : context_(context),
      a_(std::make_unique_for_overwrite<float[]>(kPanel * kPanel)),
      b_(std::make_unique_for_overwrite<float[]>(kPanel * kPanel)),
      sums_(std::make_unique_for_overwrite<float[]>(kPanel * kPanel)) {
  openblas_set_num_threads(context.threads);
}

void Multiplier::Run(const MatmulJob& job) {
  // Widens a panel as it lies in memory, and returns whether it lies transposed.
  const auto widen = [&](ScaledMatrix matrix, int64_t row, int rows, int64_t col, int cols,
                         float* panel) {
    const bool transposed = matrix.col_stride != 1;
    if (transposed) {
      std::swap(matrix.row_stride, matrix.col_stride);
      std::swap(row, col);
      std::swap(rows, cols);
    }
    ParallelFor(context_, rows, int64_t{rows} * cols, [&](int64_t r) {
      ReadScaled(*context_.loops, matrix, row + r, col, cols, panel + r * cols);
    });
    return transposed;
  };
  for (int64_t row = 0; row < job.m; row += kPanel) {
    for (int64_t col = 0; col < job.n; col += kPanel) {
      const int m = PanelSize(job.m, row);
      const int n = PanelSize(job.n, col);
      const DType dtype = job.output_dtype;
      void* output = ElementAt(job.output.data, dtype, row * job.output.pitch + col);
      const bool adds = job.addend != nullptr;
      if (adds) widen({job.addend, dtype, job.output.pitch}, row, m, col, n, sums_.get());
      for (int64_t depth = 0; depth < job.k; depth += kPanel) {
        const int k = PanelSize(job.k, depth);
        const bool a_flipped = widen(job.a, row, m, depth, k, a_.get());
        const bool b_flipped = widen(job.b, col, n, depth, k, b_.get());
        cblas_sgemm(CblasRowMajor, a_flipped ? CblasTrans : CblasNoTrans,
                    b_flipped ? CblasNoTrans : CblasTrans, m, n, k, job.factor, a_.get(),
                    a_flipped ? m : k, b_.get(), b_flipped ? n : k, depth > 0 || adds ? 1 : 0,
                    sums_.get(), n);
      }
      Convert(context_,
              {.rows = m,
               .cols = n,
               .input = {.data = sums_.get(), .dtype = DType::kFp32, .row_stride = n},
               .bias = {job.bias != nullptr ? ElementAt(job.bias, dtype, col) : nullptr, dtype},
               .output = {output, job.output.pitch},
               .output_dtype = dtype});
    }
  }
}

}  // namespace fp8d::cpu
