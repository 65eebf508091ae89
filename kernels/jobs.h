// What the kernels are asked to do. Pointers are device pointers, aligned to their element's size
// and no more. Pitches and strides count elements. Callers validate; kernels assume.

#ifndef FP8D_KERNELS_JOBS_H_
#define FP8D_KERNELS_JOBS_H_

#include <cstdint>

#include "kernels/activation.h"
#include "kernels/guard.h"
#include "kernels/numerics.h"
#include "kernels/types.h"

namespace fp8d {

// A matrix whose rows are contiguous; null for none.
template <typename Element>
struct Rows {
  Element* data = nullptr;
  int64_t pitch = 0;

  FP8D_INLINE explicit operator bool() const { return data != nullptr; }
};

// One value a column, in any wide type; null for none.
struct ColumnVector {
  const void* data = nullptr;
  DType dtype = DType::kFp32;

  FP8D_INLINE explicit operator bool() const { return data != nullptr; }
};

enum class Producer : uint8_t {
  kNone,       // input
  kLayerNorm,  // layer_norm(input + second) * weight + bias
  kRmsNorm,    // rms_norm(input + second) * weight + bias
  kSwiGlu,     // silu(input) * second
  // The gradient of a norm's `input`, given its output's in `second`, plus `addend`.
  kLayerNormBackward,
  kRmsNormBackward,
  // The gradient of `input`, whose rows hold gate and then up. `second`, the gradient of
  // silu(gate) * up, is half as wide.
  kSwiGluBackward,
  // With f the source's activation. `second` and `third` are optional factors.
  kActivation,          // f(input) * second
  kActivationBackward,  // f'(input) * second * third
};

// A norm maps each x of a row to y = (x - mean) * rstd. With g the gradient of y, the gradient of x
// is (g - g_mean - y * gy_mean) * rstd.
struct alignas(16) Moments {
  float mean;
  float rstd;
  float g_mean;
  float gy_mean;
};

// The sum of each column. It is added up band by band in a fixed order, so that it repeats exactly.
struct ColumnSums {
  static constexpr int64_t kBandRows = 128;
  // For the gradients of a norm's parameters.
  static constexpr int64_t kNormBandRows = 32;

  float* total = nullptr;
  // Scratch memory, [bands, cols], 16-byte aligned.
  float* bands = nullptr;

  FP8D_INLINE explicit operator bool() const { return total != nullptr; }
};

// The values to cast: a matrix in memory, or a function of some, computed in fp32 as it is read.
struct Source {
  int64_t rows = 0;  // At least 1.
  int64_t cols = 0;  // At least 1.
  DType dtype = DType::kFp32;
  Producer producer = Producer::kNone;
  Activation activation = Activation::kSilu;
  // Whether an RMSNorm of the same input has left its `moments`. That spares a GPU a pass.
  bool knows_moments = false;
  float eps = 0;
  Rows<const void> input;
  Rows<const void> second;
  Rows<const void> third;
  Rows<const void> addend;
  ColumnVector weight;
  ColumnVector bias;
  // Scratch memory for a norm in either direction, one a row. RMSNorm leaves its rows' there.
  Moments* moments = nullptr;
  // Receives a norm's input + second, in `dtype`.
  Rows<void> sum;
  // Receive the gradients of a norm's weight and bias.
  ColumnSums weight_gradient;
  ColumnSums bias_gradient;

  FP8D_INLINE bool is_norm() const {
    return producer == Producer::kLayerNorm || producer == Producer::kRmsNorm;
  }
  FP8D_INLINE bool is_norm_backward() const {
    return producer == Producer::kLayerNormBackward || producer == Producer::kRmsNormBackward;
  }
  FP8D_INLINE bool is_activation() const {
    return producer == Producer::kActivation || producer == Producer::kActivationBackward;
  }
  FP8D_INLINE bool has_moments() const { return is_norm() || is_norm_backward(); }
  FP8D_INLINE bool is_centered() const {
    return producer == Producer::kLayerNorm || producer == Producer::kLayerNormBackward;
  }
};

// What a cast found. It must be zero before the cast.
struct Tally {
  // For a tensor-wide group only.
  float amax;
  // 1 if the guard replaced a delayed scale. Nothing is clipped then.
  uint32_t recasts;
  uint64_t nonfinite;
  uint64_t clipped;
};

// What many casts found, for a caller that does not read each tally. Streams may share it.
struct Totals {
  Tally tally;
  uint64_t elements;
};

// The most layers that read one cast, as q, k and v do, and the most casts that run as siblings.
inline constexpr int kMaxSiblings = 3;

// The totals of the other layers that read a cast. Each is optional.
struct SiblingTotals {
  Totals* each[kMaxSiblings - 1] = {};
};

// The error of a cast, over the finite values. A cast adds to it.
struct ErrorSums {
  double signal;
  double noise;
  uint64_t flushed;
  uint64_t count;

  FP8D_INLINE void Add(float value, float scale, Format format) {
    if (!IsFinite(value)) return;
    const float payload = Fp8ToFloat(CastToFp8(value, scale, format), format);
    const double error = double{payload} * InverseScale(scale) - value;
    signal += double{value} * value;
    noise += error * error;
    flushed += payload == 0 && value != 0;
    ++count;
  }
};

// How to scale a source, and where its payloads and scales go. With no payload, only `tally` is
// filled, and the group must be the tensor. With no tally, there is no target.
struct Target {
  ScaleRule rule;
  // Scaling is dynamic, by `rule`, unless one of these three is set. They are used as they are.
  float tensor_scale = 0;
  // A tensor's scale in device memory, which may change between the replays of a graph.
  const DelayedScale* stored = nullptr;
  const float* group_scales = nullptr;
  // For `tensor_scale` or `stored`, in a job with no twin.
  Recast recast = Recast::kNever;
  // The amax that set `tensor_scale`.
  float history_amax = 0;
  ScaleLayout layout;

  Rows<uint8_t> data;
  Rows<uint8_t> transposed;
  // Tables in `layout`, each optional. A tensor-wide group fills `amax` only if it may be recast.
  float* scale = nullptr;
  float* scale_inv = nullptr;
  float* amax = nullptr;
  uint8_t* e8m0 = nullptr;
  Tally* tally = nullptr;
  // Optional, for a target that has a payload and is dynamic or may be recast. It gets the counts,
  // which `tally` may then lack, and with `records` the amax of a target that may be recast.
  Totals* totals = nullptr;
  bool records = false;
  // They get that amax too, and no counts.
  SiblingTotals siblings;
  // Backend::ScratchBytes() bytes, zeroed and 16-byte aligned.
  void* scratch = nullptr;

  FP8D_INLINE explicit operator bool() const { return tally != nullptr; }
  FP8D_INLINE bool is_dynamic() const {
    return tensor_scale == 0 && stored == nullptr && group_scales == nullptr;
  }
  // These two read device memory.
  FP8D_INLINE DelayedScale delayed() const {
    return stored != nullptr ? *stored : DelayedScale{tensor_scale, history_amax};
  }
  FP8D_INLINE bool needs_recast() const {
    return NeedsRecast(recast, delayed(), tally->amax, rule.format);
  }
  FP8D_INLINE bool has_payload() const { return data || transposed; }
};

// Everything that one read of a source gives. All but the source is optional.
struct CastJob {
  Source source;
  Target target;
  // A second cast under other scales, as the backward products need. It must have a payload, and
  // `target` too. Its tally counts no nonfinite values.
  Target twin;
  // The values, rounded to `wide_dtype`.
  Rows<void> wide;
  DType wide_dtype = DType::kBf16;
  // A hint that the source lies in staging memory, which a GPU reads over the bus.
  bool over_bus = false;
  ColumnSums sums;
  // The error of `target`. Unless its group is the tensor, it needs the `scale` or `e8m0` table.
  ErrorSums* error = nullptr;
};

// Whether a job is the same on a single row that holds all its elements.
inline bool IsFlat(const CastJob& job) {
  const Source& source = job.source;
  const Target& target = job.target;
  return source.producer == Producer::kNone && target.layout.group.is_tensor() &&
         !target.transposed && !job.twin && !job.wide && !job.sums &&
         (source.rows == 1 || (source.input.pitch == source.cols &&
                               (!target.data || target.data.pitch == source.cols)));
}

// A matrix of any type and strides, each element times its group's factor.
struct ScaledMatrix {
  const void* data = nullptr;
  DType dtype = DType::kE4M3;
  int64_t row_stride = 0;
  int64_t col_stride = 1;
  // At most one is set; with neither, the factor is 1.
  const float* scale_inv = nullptr;
  const uint8_t* e8m0 = nullptr;
  ScaleLayout layout;

  FP8D_INLINE float Factor(int64_t row, int64_t col) const {
    if (e8m0 != nullptr) return E8m0ToFloat(e8m0[layout.Index(row, col)]);
    return scale_inv != nullptr ? scale_inv[layout.Index(row, col)] : 1.0f;
  }
};

// output = input + bias, rounded once to a wide type. This dequantizes, converts and repacks. The
// output may be the input if their types and strides are the same.
struct ConvertJob {
  int64_t rows = 0;  // At least 1.
  int64_t cols = 0;  // At least 1.
  ScaledMatrix input;
  ColumnVector bias;
  Rows<void> output;
  DType output_dtype = DType::kFp32;
};

// Copies FP8 bytes to another pitch, or transposes them.
struct RepackJob {
  int64_t rows = 0;  // Of the input; at least 1, as is cols.
  int64_t cols = 0;
  Rows<const uint8_t> input;
  Rows<uint8_t> output;
  bool transpose = false;
};

// Tensor cores need n, k, every pitch and every address to be multiples of this.
inline constexpr int64_t kMatmulAlignment = 16;

// output[m, n] = factor * a[m, k] * b[n, k]^T + bias + addend.
//
// The operands are both FP8, with a column stride of 1, or both bf16, with either stride 1 and no
// fp16 output. FP8 scales are as ProductScales() lays them out: both by tensor, both by row, or `a`
// by 1x128 and `b` by 1x128 or 128x128. With blocks, m, n and k are multiples of 128.
struct MatmulJob {
  int64_t m = 0;  // At least 1, as are n and k.
  int64_t n = 0;
  int64_t k = 0;
  ScaledMatrix a;
  ScaledMatrix b;
  // Optional, in `output_dtype`, which must then be a 16-bit type.
  const void* bias = nullptr;
  Rows<void> output;
  DType output_dtype = DType::kBf16;
  // Lets the tensor cores keep partial sums in their own, narrower precision.
  bool fast_accumulation = false;
  // Optional, with the output's type and pitch. It may be the output.
  const void* addend = nullptr;
  float factor = 1;
};

// Where tensor cores look for the scales of an operand of [rows, depth].
constexpr ScaleLayout ProductScales(Group group, int64_t rows, int64_t depth) {
  if (group == k128x128Group) return {group, RoundUp(group.CountAcross(depth), 4), 1};
  return {group, 1, rows};
}

}  // namespace fp8d

#endif  // FP8D_KERNELS_JOBS_H_
