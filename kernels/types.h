#ifndef FP8D_KERNELS_TYPES_H_
#define FP8D_KERNELS_TYPES_H_

#include <cstdint>
#include <cstdlib>
#include <string_view>
#include <type_traits>
#include <utility>

#ifdef __CUDACC__
#define FP8D_INLINE __host__ __device__ __forceinline__
#else
#define FP8D_INLINE inline
#endif

namespace fp8d {

enum class DType : uint8_t { kFp32, kBf16, kFp16, kE4M3, kE5M2, kE8M0 };
enum class Format : uint8_t { kE4M3, kE5M2 };

// Nothing here takes a value for the last one left. A new type or format does not compile until
// every switch has its case, and values from outside are checked where they come in.

FP8D_INLINE constexpr int SizeOf(DType dtype) {
  switch (dtype) {
    case DType::kFp32:
      return 4;
    case DType::kBf16:
    case DType::kFp16:
      return 2;
    case DType::kE4M3:
    case DType::kE5M2:
    case DType::kE8M0:
      return 1;
  }
  __builtin_unreachable();
}

// All that the arithmetic knows of a format.
struct FormatInfo {
  DType dtype;
  uint32_t mantissa_bits;
  uint32_t bias;
  // If not, the top exponent holds numbers, and only a magnitude of all ones is NaN.
  bool has_infinity;
  float max_value;
  // The largest magnitude that rounds to `max_value` or less. A tie goes to the even neighbour.
  float max_unclipped;
};

// Returns function(std::integral_constant<Format, format>()), for code that is compiled once for
// each format. The function need only exist where it is called: on the host, or on the device.
#ifdef __CUDACC__
#pragma nv_exec_check_disable
#endif
template <typename Function>
FP8D_INLINE constexpr auto WithFormat(Format format, Function function) {
  switch (format) {
    case Format::kE4M3:
      return function(std::integral_constant<Format, Format::kE4M3>());
    case Format::kE5M2:
      return function(std::integral_constant<Format, Format::kE5M2>());
  }
  __builtin_unreachable();
}

// In the order of Format.
inline constexpr FormatInfo kFormatInfos[] = {
    {DType::kE4M3, 3, 7, false, 448.0f, 464.0f},
    {DType::kE5M2, 2, 15, true, 57344.0f, 0x1.dffffep15f},
};

// A format's row. Device code cannot index the table at run time.
FP8D_INLINE constexpr FormatInfo InfoOf(Format format) {
  return WithFormat(format, [](auto known) {
    constexpr FormatInfo kInfo = kFormatInfos[static_cast<int>(decltype(known)::value)];
    return kInfo;
  });
}

FP8D_INLINE constexpr DType DTypeOf(Format format) { return InfoOf(format).dtype; }

// True for the types that casts read and products write.
FP8D_INLINE constexpr bool IsWide(DType dtype) { return SizeOf(dtype) > 1; }
FP8D_INLINE constexpr bool IsFp8(DType dtype) { return !IsWide(dtype) && dtype != DType::kE8M0; }

constexpr Format FormatOf(DType fp8) {
  for (const FormatInfo& info : kFormatInfos) {
    if (info.dtype == fp8) return static_cast<Format>(&info - kFormatInfos);
  }
  std::abort();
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

// The groups that the kernels have.
inline constexpr std::pair<Group, std::string_view> kGroups[] = {
    {kTensorGroup, "tensor"}, {kRowGroup, "row"},     {kColumnGroup, "column"},
    {k1x128Group, "1x128"},   {k128x1Group, "128x1"}, {k128x128Group, "128x128"},
    {kMxGroup, "mx"},
};

constexpr std::string_view Name(Group group) {
  for (const auto& [known, name] : kGroups) {
    if (known == group) return name;
  }
  return "unknown";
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
