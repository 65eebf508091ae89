// What the kernels are asked to do. Pointers are device pointers, aligned to their element's size
// and no more. Pitches and strides count elements. Callers validate; kernels assume.

#ifndef FP8D_KERNELS_JOBS_H_
#define FP8D_KERNELS_JOBS_H_

#include <cstdint>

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
};

// The values to cast: a matrix in memory, or a function of some, computed in fp32 as it is read.
struct Source {
  int64_t rows = 0;  // At least 1.
  int64_t cols = 0;  // At least 1.
  DType dtype = DType::kFp32;
  Producer producer = Producer::kNone;
  float eps = 0;
  Rows<const void> input;
  Rows<const void> second;
  ColumnVector weight;
  ColumnVector bias;
  // Receives a norm's input + second, in `dtype`.
  Rows<void> sum;

  FP8D_INLINE bool is_norm() const {
    return producer == Producer::kLayerNorm || producer == Producer::kRmsNorm;
  }
};

// A norm maps each x of a row to (x - mean) * rstd.
struct Moments {
  float mean;
  float rstd;
};

// What a cast found. It must be zero before the cast.
struct Tally {
  // For a tensor-wide group only.
  float amax;
  uint64_t nonfinite;
  uint64_t clipped;
};

// The error of a cast, over the finite values. It must be zero before the cast.
struct ErrorSums {
  double signal;
  double noise;
  uint64_t flushed;

  FP8D_INLINE void Add(float value, float scale, Format format) {
    if (!IsFinite(value)) return;
    const float payload = Fp8ToFloat(CastToFp8(value, scale, format), format);
    const double error = double{payload} * InverseScale(scale) - value;
    signal += double{value} * value;
    noise += error * error;
    flushed += payload == 0 && value != 0;
  }
};

// How to scale a source, and where its payloads and scales go. With no payload, only `tally` is
// filled, and the group must be the tensor.
struct Target {
  ScaleRule rule;
  // Scaling is dynamic, by `rule`, unless one of these two is set. They are used as they are.
  float tensor_scale = 0;
  const float* group_scales = nullptr;
  ScaleLayout layout;

  Rows<uint8_t> data;
  Rows<uint8_t> transposed;
  // Tables in `layout`, each optional. A tensor-wide group's amax is in `tally` alone.
  float* scale = nullptr;
  float* scale_inv = nullptr;
  float* amax = nullptr;
  uint8_t* e8m0 = nullptr;
  Tally* tally = nullptr;

  FP8D_INLINE bool is_dynamic() const { return tensor_scale == 0 && group_scales == nullptr; }
  FP8D_INLINE bool has_payload() const { return data || transposed; }
};

// Writes one group's entries to the tables that `target` has.
FP8D_INLINE void WriteScale(const Target& target, int64_t index, float scale) {
  if (target.scale != nullptr) target.scale[index] = scale;
  if (target.scale_inv != nullptr) target.scale_inv[index] = InverseScale(scale);
  if (target.e8m0 != nullptr)
    target.e8m0[index] = static_cast<uint8_t>(254 - (BitsOf(scale) >> 23));
}

struct CastJob {
  Source source;
  Target target;
  // Optional. Unless the group is the tensor, it needs the target's `scale` or `e8m0` table.
  ErrorSums* error = nullptr;
  // Backend::ScratchBytes() bytes, zeroed and 16-byte aligned.
  void* scratch = nullptr;
};

// Whether a job is the same on a single row that holds all its elements.
inline bool IsFlat(const CastJob& job) {
  const Source& source = job.source;
  const Target& target = job.target;
  return source.producer == Producer::kNone && target.layout.group.is_tensor() &&
         !target.transposed &&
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

// Tensor cores need n, k, every pitch and every address to be multiples of this.
inline constexpr int64_t kMatmulAlignment = 16;

// output[m, n] = a[m, k] * b[n, k]^T + bias. The operands' column strides are 1.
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
};

}  // namespace fp8d

#endif  // FP8D_KERNELS_JOBS_H_
