// Evaluates a Source in registers.

#ifndef FP8D_KERNELS_CUDA_SOURCE_CUH_
#define FP8D_KERNELS_CUDA_SOURCE_CUH_

#include "kernels/cuda/vec.cuh"

namespace fp8d::cuda {

// A thread's kCount vectors: the first is at (row, col), and each is a step from the one before.
// They run down a column of vectors if kDown, and otherwise along a row.
template <int kVectors, bool kDown>
struct Footprint {
  static constexpr int kCount = kVectors;
  static constexpr bool kSharesColumns = kDown;

  int64_t row;
  int64_t col;
  int col_step;
  // From (row, col) to the matrix's edges.
  int rows_left;
  int cols_left;

  FP8D_DEVICE Footprint(const Source& source, int64_t first_row, int64_t first_col, int step = 0)
      : row(first_row),
        col(first_col),
        col_step(step),
        rows_left(CountFrom(first_row, source.rows)),
        cols_left(CountFrom(first_col, source.cols)) {}

  FP8D_DEVICE int64_t Row(int v) const { return kDown ? row + v : row; }
  FP8D_DEVICE int64_t Col(int v) const { return kDown ? col : col + v * col_step; }
  FP8D_DEVICE int64_t Index(int v, int64_t pitch) const {
    return row * pitch + col + (kDown ? v * pitch : v * col_step);
  }
  // The elements of vector v that exist; it may be negative, or over 8.
  FP8D_DEVICE int Count(int v) const {
    return (kDown ? v : 0) < rows_left ? cols_left - (kDown ? 0 : v * col_step) : 0;
  }
};

template <DType kType, bool kAligned, typename Where>
FP8D_DEVICE void LoadAll(Rows<const void> matrix, const Where& where, CachePolicy policy,
                         Vec<kType> (&vecs)[Where::kCount]) {
#pragma unroll
  for (int v = 0; v < Where::kCount; ++v) {
    vecs[v] =
        Load<kType, kAligned>(matrix.data, where.Index(v, matrix.pitch), where.Count(v), policy);
  }
}

// Loads both of a source's matrices, and combines them element by element.
template <DType kType, bool kAligned, typename Where, typename Combine>
FP8D_DEVICE void LoadBoth(const Source& source, const Where& where, CachePolicy policy,
                          Floats (&values)[Where::kCount], Combine combine) {
  Vec<kType> a[Where::kCount];
  Vec<kType> b[Where::kCount];
  LoadAll<kType, kAligned>(source.input, where, policy, a);
  LoadAll<kType, kAligned>(source.second, where, policy, b);
#pragma unroll
  for (int v = 0; v < Where::kCount; ++v) {
    values[v] = Generate([&](int i) { return combine(a[v][i], b[v][i]); });
  }
}

// A norm's input plus its residual. The sum is stored if `store` and the source wants it.
template <DType kType, bool kAligned, typename Where>
FP8D_DEVICE void LoadSum(const Source& source, const Where& where, CachePolicy policy, bool store,
                         Floats (&values)[Where::kCount]) {
  if (!source.second) {
    Vec<kType> input[Where::kCount];
    LoadAll<kType, kAligned>(source.input, where, policy, input);
#pragma unroll
    for (int v = 0; v < Where::kCount; ++v)
      values[v] = Generate([&](int i) { return input[v][i]; });
    return;
  }
  LoadBoth<kType, kAligned>(source, where, policy, values, [](float a, float b) { return a + b; });
  const Rows<void> sum = source.sum;
  if (!store || !sum) return;
#pragma unroll
  for (int v = 0; v < Where::kCount; ++v) {
    Store<kAligned>(sum.data, where.Index(v, sum.pitch), where.Count(v),
                    Generate<kType>([&](int i) { return values[v][i]; }));
  }
}

// values = combine(values, vector), column by column.
template <bool kAligned, typename Where, typename Combine>
FP8D_DEVICE void ApplyVector(ColumnVector vector, const Where& where,
                             Floats (&values)[Where::kCount], Combine combine) {
  if (!vector) return;
  Floats columns;
#pragma unroll
  for (int v = 0; v < Where::kCount; ++v) {
    if (v == 0 || !Where::kSharesColumns) {
      columns = Load<kAligned>(vector, where.Col(v), where.Count(v));
    }
    values[v] = Generate([&](int i) { return combine(values[v][i], columns[i]); });
  }
}

// Applies a norm's weight and bias, and zeroes what lies outside the matrix.
template <bool kAligned, typename Where>
FP8D_DEVICE void ApplyAffine(const Source& source, const Where& where,
                             Floats (&values)[Where::kCount]) {
  ApplyVector<kAligned>(source.weight, where, values, [](float x, float w) { return x * w; });
  ApplyVector<kAligned>(source.bias, where, values, [](float x, float b) { return x + b; });
  if (where.Count(Where::kCount - 1) >= kVec) return;
#pragma unroll
  for (int v = 0; v < Where::kCount; ++v) values[v].Truncate(where.Count(v));
}

// The fast exponential and division are within a few ulps, far below an FP8 step.
FP8D_DEVICE float Sigmoid(float x) { return __fdividef(1.0f, 1.0f + __expf(-x)); }

// A plain source stays in its own type; a producer gives fp32.
template <DType kType, Producer kProducer>
using Values = Vec<kProducer == Producer::kNone ? kType : DType::kFp32>;

// The values of a source, with 0 outside the matrix. A norm needs its rows' `moments`.
template <DType kType, bool kAligned, Producer kProducer, typename Where>
FP8D_DEVICE void Evaluate(const Source& source, const Moments* moments, const Where& where,
                          CachePolicy policy, Values<kType, kProducer> (&values)[Where::kCount]) {
  if constexpr (kProducer == Producer::kNone) {
    LoadAll<kType, kAligned>(source.input, where, policy, values);
  } else if constexpr (kProducer == Producer::kSwiGlu) {
    LoadBoth<kType, kAligned>(source, where, policy, values,
                              [](float gate, float up) { return gate * Sigmoid(gate) * up; });
  } else {
    LoadSum<kType, kAligned>(source, where, policy, /*store=*/false, values);
#pragma unroll
    for (int v = 0; v < Where::kCount; ++v) {
      const Moments row = where.Count(v) > 0 ? moments[where.Row(v)] : Moments{};
      values[v] = Generate([&](int i) { return (values[v][i] - row.mean) * row.rstd; });
    }
    ApplyAffine<kAligned>(source, where, values);
  }
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_SOURCE_CUH_
