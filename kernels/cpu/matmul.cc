#include "kernels/cpu/matmul.h"

#include <cblas.h>

#include <algorithm>

#include "kernels/cpu/convert.h"

namespace fp8d::cpu {
namespace {

// The side of a panel. Widening then costs about 1% of the product.
constexpr int64_t kPanel = kSpan;

int PanelSize(int64_t size, int64_t start) {
  return static_cast<int>(std::min(kPanel, size - start));
}

}  // namespace

Multiplier::Multiplier(const Context& context)
    : context_(context),
      a_(std::make_unique_for_overwrite<float[]>(kPanel * kPanel)),
      b_(std::make_unique_for_overwrite<float[]>(kPanel * kPanel)),
      sums_(std::make_unique_for_overwrite<float[]>(kPanel * kPanel)) {
  openblas_set_num_threads(context.threads);
}

void Multiplier::Run(const MatmulJob& job) {
  const auto widen = [&](const ScaledMatrix& matrix, int64_t row, int rows, int64_t col, int cols,
                         float* panel) {
    ParallelFor(context_, rows, int64_t{rows} * cols, [&](int64_t r) {
      ReadScaled(*context_.loops, matrix, row + r, col, cols, panel + r * cols);
    });
  };
  for (int64_t row = 0; row < job.m; row += kPanel) {
    for (int64_t col = 0; col < job.n; col += kPanel) {
      const int m = PanelSize(job.m, row);
      const int n = PanelSize(job.n, col);
      for (int64_t depth = 0; depth < job.k; depth += kPanel) {
        const int k = PanelSize(job.k, depth);
        widen(job.a, row, m, depth, k, a_.get());
        widen(job.b, col, n, depth, k, b_.get());
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, a_.get(), k, b_.get(), k,
                    depth == 0 ? 0 : 1, sums_.get(), n);
      }
      const DType dtype = job.output_dtype;
      Convert(context_,
              {.rows = m,
               .cols = n,
               .input = {.data = sums_.get(), .dtype = DType::kFp32, .row_stride = n},
               .bias = {job.bias != nullptr ? ElementAt(job.bias, dtype, col) : nullptr, dtype},
               .output = {ElementAt(job.output.data, dtype, row * job.output.pitch + col),
                          job.output.pitch},
               .output_dtype = dtype});
    }
  }
}

}  // namespace fp8d::cpu
