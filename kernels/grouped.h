// The jobs of a mixture of experts. Each token chooses `top_k` experts, and each choice becomes a
// row. Rows are sorted by expert, and every expert starts on a new band of 128 rows. How many an
// expert has is known only on the device, so memory is sized for the most bands that there can be.
//
// Matrices are contiguous and 16-byte aligned, and their widths are multiples of kMatmulAlignment.
// A tile is 128 columns of a band. A matrix's transpose is stored band by band, as
// [bands][cols][128] with zeros for the rows that a band lacks, so that each tile is in one piece.

#ifndef FP8D_KERNELS_GROUPED_H_
#define FP8D_KERNELS_GROUPED_H_

#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <variant>

#include "kernels/jobs.h"

namespace fp8d {

inline constexpr int kBand = 128;
inline constexpr int kMaxExperts = 1024;
// Rows, with their padding, are counted in 32 bits.
inline constexpr int64_t kMaxChoices = int64_t{1} << 30;

// One T for each expert, `stride` bytes apart; null for none.
template <typename T>
struct ByExpert {
  T* first = nullptr;
  int64_t stride = sizeof(T);

  FP8D_INLINE explicit operator bool() const { return first != nullptr; }
  FP8D_INLINE T& operator[](int64_t expert) const {
    using Byte = std::conditional_t<std::is_const_v<T>, const char, char>;
    return *reinterpret_cast<T*>(reinterpret_cast<Byte*>(first) + expert * stride);
  }
};

// An expert's rows.
struct alignas(8) Segment {
  int32_t first_band;
  int32_t rows;

  FP8D_INLINE int32_t bands() const { return (rows + kBand - 1) / kBand; }
};

struct alignas(8) Band {
  int32_t expert;
  // 0 for the bands after the last expert's.
  int32_t rows;
};

// What a row is.
struct alignas(8) Route {
  int32_t token;
  float weight;
};

// In place of a choice's row. The number `experts` says that the expert is on another rank, as in
// transformers, and adds nothing. Any other number that is no expert's makes its token NaN.
inline constexpr int32_t kNoRow = -1;
inline constexpr int32_t kBadChoice = -2;

// The tables that a RouteJob writes and the other jobs read. No caller supplies an offset.
struct Routing {
  // Each at least 1.
  int64_t tokens = 0;
  int32_t top_k = 0;
  int32_t experts = 0;
  // bytes() bytes.
  void* tables = nullptr;

  FP8D_INLINE int64_t choices() const { return tokens * top_k; }
  FP8D_INLINE int64_t max_bands() const {
    return CeilDiv(choices(), kBand) + (choices() < experts ? choices() : experts);
  }
  FP8D_INLINE int64_t max_rows() const { return max_bands() * kBand; }
  size_t bytes() const {
    return (experts + 1) * sizeof(Segment) + max_bands() * sizeof(Band) +
           max_rows() * sizeof(Route) + (experts + choices()) * sizeof(int32_t);
  }

  // One more than there are experts: the last starts at the first unused band.
  FP8D_INLINE Segment* segments() const { return static_cast<Segment*>(tables); }
  FP8D_INLINE Band* bands() const { return reinterpret_cast<Band*>(segments() + experts + 1); }
  // By row. An expert's are in the order of the choices.
  FP8D_INLINE Route* routes() const { return reinterpret_cast<Route*>(bands() + max_bands()); }
  // The experts, from the most rows to the fewest.
  FP8D_INLINE int32_t* by_size() const { return reinterpret_cast<int32_t*>(routes() + max_rows()); }
  // By choice.
  FP8D_INLINE int32_t* rows() const { return by_size() + experts; }
};

struct RouteJob {
  // A GPU counts the choices in this many runs.
  static constexpr int kRuns = 256;

  Routing routing;
  // Both [tokens, top_k], and aligned only to their elements.
  const int64_t* choices = nullptr;
  const void* weights = nullptr;
  DType weights_dtype = DType::kFp32;
  // [kRuns, experts].
  int32_t* scratch = nullptr;
};

// With f the activation and w a row's weight. The last two read bf16, by row.
enum class GroupedProducer : uint8_t {
  // The experts' weights: [experts, stack_rows, cols]. They take no padding, but in a transpose. An
  // expert that no token has chosen is left out. If they are E4M3 already, they are only
  // transposed, and the job needs no scales.
  kStack,
  // Each row is its token's in `input`.
  kGather,
  // w * f(gate) * up. A row of `input` holds the gate and then up.
  kGate,
  // The gradient of that `input`, given the result's in `gradient`.
  kGateBackward,
};

// A band, and the row of its matrix at which it starts.
struct BandRows {
  int32_t expert;
  int32_t rows;
  int64_t first;
};

struct GroupedSource {
  GroupedProducer producer = GroupedProducer::kGather;
  DType dtype = DType::kBf16;
  Activation activation = Activation::kSilu;
  Routing routing;
  int64_t stack_rows = 0;
  int64_t cols = 0;
  const void* input = nullptr;
  const void* gradient = nullptr;
  // Optional, for kGateBackward: each tile's part of the gradient of each row's weight, as
  // [bands][tiles of the gate][128].
  float* weight_gradient_parts = nullptr;

  FP8D_INLINE bool is_stack() const { return producer == GroupedProducer::kStack; }
  FP8D_INLINE int64_t tiles_across() const { return CeilDiv(cols, kBand); }
  FP8D_INLINE int64_t max_bands() const {
    return is_stack() ? routing.experts * CeilDiv(stack_rows, kBand) : routing.max_bands();
  }
  FP8D_INLINE int64_t max_rows() const {
    return is_stack() ? routing.experts * stack_rows : routing.max_rows();
  }

  // These two read device memory.
  FP8D_INLINE Segment SegmentOf(int32_t expert) const {
    const Segment routed = routing.segments()[expert];
    if (!is_stack() || routed.rows == 0) return routed;
    const Segment first{0, static_cast<int32_t>(stack_rows)};
    return {expert * first.bands(), first.rows};
  }
  FP8D_INLINE BandRows BandAt(uint32_t band) const {
    if (!is_stack()) {
      const Band found = routing.bands()[band];
      return {found.expert, found.rows, int64_t{band} * kBand};
    }
    const auto each = static_cast<uint32_t>(CeilDiv(stack_rows, kBand));
    const auto expert = static_cast<int32_t>(band / each);
    const auto before = static_cast<int32_t>(band % each) * kBand;
    const int32_t left = SegmentOf(expert).rows - before;
    return {expert, left < 0 ? 0 : left < kBand ? left : kBand, expert * stack_rows + before};
  }
};

// What shares a scale, and so how a table of them is laid out.
enum class GroupedScales : uint8_t {
  // [experts].
  kExpert,
  // A tile's row, or in the transpose its column: [bands][tiles across][128].
  kStrip,
  // [bands][tiles across], for both layouts.
  kTile,
};

// Casts each expert's rows as a CastJob would cast them alone.
struct GroupedCastJob {
  GroupedSource source;
  ScaleRule rule;
  GroupedScales scales = GroupedScales::kExpert;
  // Each optional.
  uint8_t* data = nullptr;
  uint8_t* transposed = nullptr;
  float* scale_inv = nullptr;
  // For strips, with `transposed`.
  float* transposed_scale_inv = nullptr;
  // One for each expert, zeroed. Only kExpert finds an amax.
  Tally* tallies = nullptr;
  // Optional, and as in Target.
  ByExpert<Totals> totals;
  bool records = false;

  // The rest is for kExpert. Without a stored scale, or where that is 0, the scale is dynamic.
  ByExpert<const DelayedScale> stored;
  Recast recast = Recast::kIfNoScale;
  // Optional: each expert's final scale, and the amax that was found.
  DelayedScale* used = nullptr;

  // The entry of `scale_inv` for a row of a tile.
  FP8D_INLINE int64_t ScaleIndex(int32_t expert, int64_t band, int64_t across, int row) const {
    if (scales == GroupedScales::kExpert) return expert;
    const int64_t tile = band * source.tiles_across() + across;
    return scales == GroupedScales::kTile ? tile : tile * kBand + row;
  }
  // These two read device memory.
  FP8D_INLINE DelayedScale Delayed(int32_t expert) const {
    return stored ? stored[expert] : DelayedScale{};
  }
  FP8D_INLINE bool NeedsRecast(int32_t expert) const {
    return fp8d::NeedsRecast(recast == Recast::kNever ? Recast::kIfNoScale : recast,
                             Delayed(expert), tallies[expert].amax, rule.format);
  }
};

// Adds the error of a cast that has run to each expert's sums, from some tiles of its first band.
struct GroupedSampleJob {
  static constexpr int kTiles = 4;

  GroupedCastJob cast;
  ByExpert<ErrorSums> errors;
  // Raised to the expert's amax, or under block scales to that of those tiles.
  ByExpert<float> amaxes;

  FP8D_INLINE int64_t tiles() const {
    return cast.source.tiles_across() < kTiles ? cast.source.tiles_across() : kTiles;
  }
  FP8D_INLINE int64_t Across(int64_t i) const { return i * cast.source.tiles_across() / tiles(); }
};

// Records the amaxes that a cast has left in `used`.
struct RecordAmaxesJob {
  int32_t experts = 0;
  const DelayedScale* used = nullptr;
  ByExpert<Totals> totals;
};

// For weights of [experts, n, k]. Each reads `a` and `b` as GroupedCastJob writes them.
enum class GroupedProduct : uint8_t {
  kOutput,      // X, W:                       [rows, n]
  kGradInput,   // G, W transposed:            [rows, k]
  kGradWeight,  // G and X, both transposed:   [experts, n, k], with zeros for an expert with no
                // rows
};

// A result by row may get garbage in the rows that a band lacks.
struct GroupedMatmulJob {
  GroupedProduct product = GroupedProduct::kOutput;
  Routing routing;
  int64_t n = 0;
  int64_t k = 0;
  const uint8_t* a = nullptr;
  // E4M3.
  const uint8_t* b = nullptr;
  Format a_format = Format::kE4M3;
  // By expert. With `blockwise`, W's are by tile and the others' by strip, and `a` is E4M3.
  const float* a_scale_inv = nullptr;
  const float* b_scale_inv = nullptr;
  bool blockwise = false;
  // As in MatmulJob; not with `blockwise`.
  bool fast_accumulation = false;
  void* output = nullptr;
  DType output_dtype = DType::kBf16;
};

// Sums each token's rows in fp32, in the order of its choices.
struct CombineJob {
  Routing routing;
  int64_t cols = 0;
  // bf16.
  const void* input = nullptr;
  void* output = nullptr;
  DType output_dtype = DType::kBf16;
};

// Sums a cast's `weight_gradient_parts` into the gradient of the router's weights, [tokens, top_k].
struct RouterGradientJob {
  Routing routing;
  int64_t tiles_across = 0;
  const float* parts = nullptr;
  void* output = nullptr;
  DType output_dtype = DType::kFp32;

  // It reads device memory.
  FP8D_INLINE float At(int64_t choice) const {
    const int32_t row = routing.rows()[choice];
    if (row < 0) return row == kNoRow ? 0 : FloatOf(kMagnitudeMask);
    const float* own = parts + row / kBand * tiles_across * kBand + row % kBand;
    float sum = 0;
    for (int64_t i = 0; i < tiles_across; ++i) sum += own[i * kBand];
    return sum;
  }
};

using GroupedJob = std::variant<RouteJob, GroupedCastJob, GroupedSampleJob, RecordAmaxesJob,
                                GroupedMatmulJob, CombineJob, RouterGradientJob>;

}  // namespace fp8d

#endif  // FP8D_KERNELS_GROUPED_H_
