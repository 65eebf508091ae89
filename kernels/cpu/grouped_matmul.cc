// The grouped products, expert by expert.

#include <cblas.h>

#include "kernels/cpu/convert.h"
#include "kernels/cpu/matmul.h"

namespace fp8d::cpu {
namespace {

// One expert's operand of [rows, depth]. Its tile (i, j) starts at row 128 i and depth 128 j.
struct ExpertOperand {
  const uint8_t* data;
  DType dtype;
  // From one row, and from one tile's depth, to the next.
  int64_t row_stride;
  int64_t tile_stride;
  // The same for the scales, where the first counts tiles.
  const float* scale_inv;
  int64_t scales_down = 0;
  int64_t scales_across = 0;
  bool by_strip = false;

  // Reads the first `count` values of `row` in the tile at `depth`.
  void Read(const SpanLoops& loops, int64_t row, int64_t depth, int64_t count, float* to) const {
    const int64_t j = depth / kBand;
    const float* scale =
        scale_inv + row / kBand * scales_down + j * scales_across + (by_strip ? row % kBand : 0);
    ReadScaled(
        loops,
        {.data = data + row * row_stride + j * tile_stride, .dtype = dtype, .scale_inv = scale}, 0,
        0, count, to);
  }
};

// An expert's part of a matrix that is `cols` wide, and how it is scaled.
struct ExpertMatrix {
  int32_t expert;
  int64_t first_band;
  int64_t first_row;
  int64_t cols;
  GroupedScales scales;

  ExpertOperand AsOperand(const uint8_t* data, Format format, const float* scale_inv,
                          bool transposed) const {
    ExpertOperand operand{data + first_row * cols, DTypeOf(format), cols, kBand,
                          scale_inv + expert};
    if (transposed) {
      operand.data = data + first_band * kBand * cols;
      operand.row_stride = kBand;
      operand.tile_stride = kBand * cols;
    }
    if (scales == GroupedScales::kExpert) return operand;
    operand.by_strip = scales == GroupedScales::kStrip;
    operand.scales_across = operand.by_strip ? kBand : 1;
    operand.scales_down = CeilDiv(cols, kBand) * operand.scales_across;
    operand.scale_inv = scale_inv + first_band * operand.scales_down;
    if (transposed) std::swap(operand.scales_down, operand.scales_across);
    return operand;
  }
};

// output[m, n] = a[m, k] * b[n, k]^T, where the output starts at the element `first`.
struct ExpertProduct {
  ExpertOperand a;
  ExpertOperand b;
  int64_t m;
  int64_t n;
  int64_t k;
  int64_t first;
};

ExpertProduct ProductOf(const GroupedMatmulJob& job, int32_t expert) {
  const Segment segment = job.routing.segments()[expert];
  const int64_t first_row = int64_t{segment.first_band} * kBand;
  const auto by_row = [&](int64_t cols) {
    return ExpertMatrix{expert, segment.first_band, first_row, cols,
                        job.blockwise ? GroupedScales::kStrip : GroupedScales::kExpert};
  };
  const ExpertMatrix weight{expert, expert * CeilDiv(job.n, kBand), expert * job.n, job.k,
                            job.blockwise ? GroupedScales::kTile : GroupedScales::kExpert};
  const auto a = [&](const ExpertMatrix& matrix, bool transposed) {
    return matrix.AsOperand(job.a, job.a_format, job.a_scale_inv, transposed);
  };
  const auto b = [&](const ExpertMatrix& matrix, bool transposed) {
    return matrix.AsOperand(job.b, Format::kE4M3, job.b_scale_inv, transposed);
  };
  if (job.product == GroupedProduct::kOutput) {
    return {a(by_row(job.k), false), b(weight, false), segment.rows, job.n, job.k,
            first_row * job.n};
  }
  if (job.product == GroupedProduct::kGradInput) {
    return {a(by_row(job.n), false), b(weight, true), segment.rows, job.k, job.n,
            first_row * job.k};
  }
  return {a(by_row(job.n), true), b(by_row(job.k), true), job.n, job.k,
          segment.rows,           expert * job.n * job.k};
}

}  // namespace

void Multiplier::Run(const GroupedMatmulJob& job) {
  const auto widen = [&](const ExpertOperand& operand, int64_t row, int rows, int64_t depth, int k,
                         float* panel) {
    ParallelFor(context_, rows, int64_t{rows} * k, [&](int64_t r) {
      for (int i = 0; i < k; i += kBand) {
        operand.Read(*context_.loops, row + r, depth + i, std::min(kBand, k - i),
                     panel + r * k + i);
      }
    });
  };
  for (int32_t expert = 0; expert < job.routing.experts; ++expert) {
    const ExpertProduct product = ProductOf(job, expert);
    for (int64_t row = 0; row < product.m; row += kPanel) {
      for (int64_t col = 0; col < product.n; col += kPanel) {
        const int m = PanelSize(product.m, row);
        const int n = PanelSize(product.n, col);
        if (product.k == 0) std::fill_n(sums_.get(), m * n, 0);
        for (int64_t depth = 0; depth < product.k; depth += kPanel) {
          const int k = PanelSize(product.k, depth);
          widen(product.a, row, m, depth, k, a_.get());
          widen(product.b, col, n, depth, k, b_.get());
          cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, m, n, k, 1, a_.get(), k, b_.get(), k,
                      depth > 0 ? 1 : 0, sums_.get(), n);
        }
        const int64_t first = product.first + row * product.n + col;
        Convert(context_, {.rows = m,
                           .cols = n,
                           .input = {.data = sums_.get(), .dtype = DType::kFp32, .row_stride = n},
                           .output = {ElementAt(job.output, job.output_dtype, first), product.n},
                           .output_dtype = job.output_dtype});
      }
    }
  }
}

}  // namespace fp8d::cpu
