// The other jobs before their memory has addresses; cast_plan.h has the casts.

#ifndef FP8D_CORE_STEPS_H_
#define FP8D_CORE_STEPS_H_

#include <functional>
#include <vector>

#include "core/matrix.h"
#include "kernels/grouped.h"
#include "kernels/jobs.h"

namespace fp8d {

struct ZeroJob {
  Rows<uint8_t> memory;
  size_t bytes;
  int64_t rows;
};

// The first `bytes` of each row. The pitch is in bytes too.
struct ZeroStep {
  PlacedRows to;
  size_t bytes;
  int64_t rows = 1;

  ZeroJob Resolve(Addresses at) const { return {to.Resolve<uint8_t>(at), bytes, rows}; }
};

struct ConvertStep {
  Input from;
  Place factor;
  Input bias;
  PlacedRows to;
  DType dtype;
  // Of `factor`.
  ScaleLayout layout;

  ConvertJob Resolve(Addresses at) const {
    return {.rows = from.rows,
            .cols = from.cols,
            .input = {at.Of(from.place), from.dtype, from.row_stride, from.col_stride,
                      at.Of<float>(factor), nullptr, layout},
            .bias = {at.Of(bias.place), bias.dtype},
            .output = to.Resolve<void>(at),
            .output_dtype = dtype};
  }
};

struct RepackStep {
  Input from;
  PlacedRows to;
  bool transpose;

  RepackJob Resolve(Addresses at) const {
    return {from.rows, from.cols, PlacedRows::Of(from).Resolve<const uint8_t>(at),
            to.Resolve<uint8_t>(at), transpose};
  }
};

// factor * a * b^T + bias.
struct Product {
  Operand a;
  Operand b;
  Input bias;
  bool fast_accumulation = false;
  float factor = 1;

  // Only block scales need the rows of `a` padded.
  int64_t padded_rows() const {
    return a.layout.group.spans_cols() ? a.matrix.rows : a.padded_rows;
  }
};

struct MatmulStep {
  // Its bias is padded, and of type `dtype`.
  Product product;
  PlacedRows to;
  DType dtype;
  // Optional, and laid out as `to` is.
  Place addend;

  MatmulJob Resolve(Addresses at) const {
    const auto resolve = [&](const Operand& operand) {
      const Input& matrix = operand.matrix;
      return ScaledMatrix{.data = at.Of(matrix.place),
                          .dtype = matrix.dtype,
                          .row_stride = matrix.row_stride,
                          .col_stride = matrix.col_stride,
                          .scale_inv = at.Of<float>(operand.scale_inv),
                          .layout = operand.layout};
    };
    return {.m = product.padded_rows(),
            .n = product.b.padded_rows,
            .k = product.b.padded_depth,
            .a = resolve(product.a),
            .b = resolve(product.b),
            .bias = at.Of(product.bias.place),
            .output = to.Resolve<void>(at),
            .output_dtype = dtype,
            .fast_accumulation = product.fast_accumulation && IsFp8(product.a.matrix.dtype),
            .addend = at.Of(addend),
            .factor = product.factor};
  }
};

// grouped_steps.h makes these.
struct GroupedStep {
  std::function<GroupedJob(Addresses)> resolve;
  std::vector<Place> matrices;

  GroupedJob Resolve(Addresses at) const { return resolve(at); }
};

}  // namespace fp8d

#endif  // FP8D_CORE_STEPS_H_
