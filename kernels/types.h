#ifndef FP8D_KERNELS_TYPES_H_
#define FP8D_KERNELS_TYPES_H_

#include <cstdint>
#include <string_view>

#ifdef __CUDACC__
#define FP8D_INLINE __host__ __device__ __forceinline__
#else
#define FP8D_INLINE inline
#endif

namespace fp8d {

enum class DType : uint8_t { kFp32, kBf16, kFp16, kE4M3, kE5M2, kE8M0 };
enum class Format : uint8_t { kE4M3, kE5M2 };

FP8D_INLINE constexpr int SizeOf(DType dtype) {
  if (dtype == DType::kFp32) return 4;
  return dtype == DType::kBf16 || dtype == DType::kFp16 ? 2 : 1;
}

// True for the types that casts read and products write.
FP8D_INLINE constexpr bool IsWide(DType dtype) { return SizeOf(dtype) > 1; }
FP8D_INLINE constexpr bool IsFp8(DType dtype) {
  return dtype == DType::kE4M3 || dtype == DType::kE5M2;
}
FP8D_INLINE constexpr DType DTypeOf(Format format) {
  return format == Format::kE4M3 ? DType::kE4M3 : DType::kE5M2;
}
FP8D_INLINE constexpr Format FormatOf(DType fp8) {
  return fp8 == DType::kE4M3 ? Format::kE4M3 : Format::kE5M2;
}

constexpr std::string_view Name(DType dtype) {
  constexpr std::string_view kNames[] = {"fp32", "bf16", "fp16", "e4m3", "e5m2", "e8m0"};
  return kNames[static_cast<int>(dtype)];
}
constexpr std::string_view Name(Format format) { return Name(DTypeOf(format)); }

FP8D_INLINE constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
FP8D_INLINE constexpr int64_t RoundUp(int64_t a, int64_t b) { return CeilDiv(a, b) * b; }

// The elements that share a scale: 2^row_shift rows by 2^col_shift columns.
struct Group {
  // Shifts every index to 0, so the group spans that dimension.
  static constexpr uint8_t kAll = 62;

  uint8_t row_shift = kAll;
  uint8_t col_shift = kAll;

  FP8D_INLINE constexpr bool spans_rows() const { return row_shift == kAll; }
  FP8D_INLINE constexpr bool spans_cols() const { return col_shift == kAll; }
  FP8D_INLINE constexpr bool is_tensor() const { return spans_rows() && spans_cols(); }
  FP8D_INLINE constexpr int64_t CountDown(int64_t rows) const {
    return spans_rows() ? 1 : CeilDiv(rows, int64_t{1} << row_shift);
  }
  FP8D_INLINE constexpr int64_t CountAcross(int64_t cols) const {
    return spans_cols() ? 1 : CeilDiv(cols, int64_t{1} << col_shift);
  }
  FP8D_INLINE constexpr int64_t Count(int64_t rows, int64_t cols) const {
    return CountDown(rows) * CountAcross(cols);
  }
  constexpr Group Transposed() const { return {col_shift, row_shift}; }
  constexpr bool operator==(const Group&) const = default;
};

inline constexpr Group kTensorGroup{};
inline constexpr Group kRowGroup{0, Group::kAll};
inline constexpr Group kColumnGroup{Group::kAll, 0};
inline constexpr Group k1x128Group{0, 7};
inline constexpr Group k128x1Group{7, 0};
inline constexpr Group k128x128Group{7, 7};
inline constexpr Group kMxGroup{0, 5};

constexpr std::string_view Name(Group group) {
  if (group == kTensorGroup) return "tensor";
  if (group == kRowGroup) return "row";
  if (group == kColumnGroup) return "column";
  if (group == k1x128Group) return "1x128";
  if (group == k128x1Group) return "128x1";
  return group == k128x128Group ? "128x128" : "mx";
}

// Where each group's entry lies in a table of scales.
struct ScaleLayout {
  Group group;
  int64_t down_stride = 0;
  int64_t across_stride = 0;

  static constexpr ScaleLayout RowMajor(Group group, int64_t cols) {
    return {group, group.CountAcross(cols), 1};
  }
  // The entry for the element at (row, col).
  FP8D_INLINE constexpr int64_t Index(int64_t row, int64_t col) const {
    return (row >> group.row_shift) * down_stride + (col >> group.col_shift) * across_stride;
  }
  // The same table, indexed by the transposed matrix's rows and columns.
  constexpr ScaleLayout Transposed() const {
    return {group.Transposed(), across_stride, down_stride};
  }
};

}  // namespace fp8d

#endif  // FP8D_KERNELS_TYPES_H_
