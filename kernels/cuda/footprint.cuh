// Where a thread's vectors lie in a matrix, and their way from and to memory.

#ifndef FP8D_KERNELS_CUDA_FOOTPRINT_CUH_
#define FP8D_KERNELS_CUDA_FOOTPRINT_CUH_

#include "kernels/cuda/vec.cuh"

namespace fp8d::cuda {

// kVectors vectors, the first at (row, col). They lie one under another if kDown, and otherwise
// `col_step` apart along a row. With kWhole, all are known to lie within the matrix.
template <int kVectors, bool kDown, bool kAligned, bool kWhole = false>
struct Footprint {
  static constexpr int kCount = kVectors;
  static constexpr bool kIsAligned = kAligned;

  int64_t row;
  int64_t col;
  int col_step;
  // From (row, col) to the matrix's edges.
  int rows_left;
  int cols_left;

  FP8D_DEVICE Footprint(int64_t rows, int64_t cols, int64_t first_row, int64_t first_col,
                        int step = 0)
      : row(first_row),
        col(first_col),
        col_step(step),
        rows_left(CountFrom(first_row, rows)),
        cols_left(CountFrom(first_col, cols)) {}

  FP8D_DEVICE int64_t Row(int v) const { return kDown ? row + v : row; }
  FP8D_DEVICE int64_t Col(int v) const { return kDown ? col : col + v * col_step; }
  FP8D_DEVICE int64_t Index(int v, int64_t pitch) const {
    return row * pitch + col + (kDown ? v * pitch : v * col_step);
  }
  // The elements from vector v to the end of its row. It may be far below 0, or above 8.
  FP8D_DEVICE int Count(int v) const {
    if (kWhole) return kVec;
    return (kDown ? v : 0) < rows_left ? cols_left - (kDown ? 0 : v * col_step) : -kTile;
  }
  FP8D_DEVICE bool HasRow() const { return kWhole || rows_left > 0; }
  FP8D_DEVICE bool IsWhole() const { return Count(kCount - 1) >= kVec; }

  // What lies outside the matrix is garbage until Mask().
  template <DType kType>
  FP8D_DEVICE void Load(Rows<const void> matrix, CachePolicy policy,
                        Vec<kType> (&vecs)[kCount]) const {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      vecs[v] = cuda::Load<kType, kAligned>(matrix.data, Index(v, matrix.pitch), Count(v), policy);
    }
  }

  // The part of a per-column vector that lies over vector v.
  template <DType kType>
  FP8D_DEVICE Vec<kType> LoadColumns(const void* vector, int v) const {
    return cuda::Load<kType, kAligned>(vector, Col(v), Count(kDown ? 0 : v),
                                       CachePolicy::For(true));
  }

  template <DType kType>
  FP8D_DEVICE void Mask(Vec<kType> (&vecs)[kCount]) const {
    if (IsWhole()) return;
#pragma unroll
    for (int v = 0; v < kCount; ++v) vecs[v].Truncate(Count(v));
  }

  // Rounds to kType.
  template <DType kType, typename V>
  FP8D_DEVICE void StoreWide(Rows<void> matrix, const V (&values)[kCount]) const {
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      Store(matrix.data, Index(v, matrix.pitch), Count(v), kAligned,
            Generate<kType>([&](int i) { return values[v][i]; }));
    }
  }

  template <typename V>
  FP8D_DEVICE void StoreWide(Rows<void> matrix, DType dtype, const V (&values)[kCount]) const {
    if (dtype == DType::kBf16) return StoreWide<DType::kBf16>(matrix, values);
    if (dtype == DType::kFp16) return StoreWide<DType::kFp16>(matrix, values);
    StoreWide<DType::kFp32>(matrix, values);
  }

  // Unless kAligned, the whole warp must call it, as for StoreFp8Run().
  FP8D_DEVICE void StoreBytes(Rows<uint8_t> matrix, const uint2 (&bytes)[kCount]) const {
    if (kAligned && IsWhole()) {
#pragma unroll
      for (int v = 0; v < kCount; ++v)
        StoreFp8(matrix.data + Index(v, matrix.pitch), kVec, bytes[v]);
      return;
    }
#pragma unroll
    for (int v = 0; v < kCount; ++v) {
      (kAligned ? StoreFp8 : StoreFp8Run)(matrix.data + Index(v, matrix.pitch), Count(v), bytes[v]);
    }
  }
};

template <bool kAligned, int kVectors = kVecsPerThread>
using RowPart = Footprint<kVectors, false, kAligned>;

template <int kVectors>
using WholeRowPart = Footprint<kVectors, false, true, true>;

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_FOOTPRINT_CUH_
