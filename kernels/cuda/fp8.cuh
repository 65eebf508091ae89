// The steps of a cast on one thread's vectors. The common case costs one maximum, one product and
// half a conversion an element; counting NaNs and clipped values sits on rare branches.

#ifndef FP8D_KERNELS_CUDA_FP8_CUH_
#define FP8D_KERNELS_CUDA_FP8_CUH_

#include "kernels/cuda/vec.cuh"

namespace fp8d::cuda {

// Unlike CUDA's atomic functions on a generic pointer, these two do not wait for a reply.
FP8D_DEVICE void AtomicAdd(uint64_t* total, uint64_t count) {
  if (count == 0) return;
  asm volatile("red.global.add.u64 [%0], %1;" ::"l"(total), "l"(count) : "memory");
}

// Magnitudes order as their bits do.
FP8D_DEVICE void AtomicMax(float* amax, float magnitude) {
  asm volatile("red.global.max.u32 [%0], %1;" ::"l"(amax), "r"(BitsOf(magnitude)) : "memory");
}

// The largest magnitude in `count` vectors. NaNs are passed over, unless kKeepNan.
template <bool kKeepNan = false, DType kType>
FP8D_DEVICE float Amax(const Vec<kType>* vecs, int count = 1) {
  using V = Vec<kType>;
  uint32_t max = 0;
#pragma unroll
  for (int v = 0; v < count; ++v) {
#pragma unroll
    for (int i = 0; i < V::kWords; ++i) max = V::template AbsMax<kKeepNan>(max, vecs[v].words[i]);
  }
  if (V::kSize == 2) max = V::template AbsMax<kKeepNan>(max, max >> 16);
  return fabsf(V::Unpack(max, false));
}

// Turns infinities into NaNs, which maxima then pass over and the conversion makes 0x7F. Counts
// both in `tally` unless it is null, and returns the amax of the rest.
template <DType kType, int kCount>
FP8D_DEVICE float Screen(Vec<kType> (&vecs)[kCount], Tally* tally) {
  const float amax = Amax<true>(vecs, kCount);
  if (IsFinite(amax)) [[likely]] {
    return amax;
  }
  uint32_t nonfinite = 0;
#pragma unroll
  for (int i = 0; i < kCount * kVec; ++i) {
    if (IsFinite(vecs[i / kVec][i % kVec])) continue;
    vecs[i / kVec].SetNan(i % kVec);
    ++nonfinite;
  }
  if (tally != nullptr) AtomicAdd(&tally->nonfinite, nonfinite);
  return Amax(vecs, kCount);
}

// Counts the screened values that scale(vector, element) clips. `bound` is at least the largest
// scaled magnitude.
template <DType kType, int kCount, typename Scale>
FP8D_DEVICE void CountClipped(const Vec<kType> (&vecs)[kCount], float bound, Scale scale,
                              Format format, Tally* tally) {
  const float limit = MaxUnclipped(format);
  if (bound <= limit) [[likely]] {
    return;
  }
  uint32_t clipped = 0;
#pragma unroll
  for (int i = 0; i < kCount * kVec; ++i) {
    clipped += fabsf(vecs[i / kVec][i % kVec]) * scale(i / kVec, i % kVec) > limit;
  }
  AtomicAdd(&tally->clipped, clipped);
}

template <Format kFormat>
FP8D_DEVICE uint32_t PackFp8(float a, float b, float c, float d) {
  uint16_t low;
  uint16_t high;
  if constexpr (kFormat == Format::kE4M3) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(low) : "f"(a), "f"(b));
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %2, %1;" : "=h"(high) : "f"(c), "f"(d));
  } else {
    static_assert(kFormat == Format::kE5M2);
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(low) : "f"(a), "f"(b));
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %2, %1;" : "=h"(high) : "f"(c), "f"(d));
  }
  uint32_t packed;
  asm("mov.b32 %0, {%1, %2};" : "=r"(packed) : "h"(low), "h"(high));
  return packed;
}

template <Format kFormat, DType kType, int kCount, typename Scale>
FP8D_DEVICE void CastVecsTo(const Vec<kType> (&vecs)[kCount], Scale scale, uint2 (&bytes)[kCount]) {
#pragma unroll
  for (int v = 0; v < kCount; ++v) {
    const Floats x = Generate([&](int i) { return vecs[v][i] * scale(v, i); });
    bytes[v] = {PackFp8<kFormat>(x[0], x[1], x[2], x[3]), PackFp8<kFormat>(x[4], x[5], x[6], x[7])};
  }
}

// Casts screened values, each times scale(vector, element).
template <DType kType, int kCount, typename Scale>
FP8D_DEVICE void CastVecs(const Vec<kType> (&vecs)[kCount], Scale scale, Format format,
                          uint2 (&bytes)[kCount]) {
  WithFormat(format, [&](auto known) { CastVecsTo<decltype(known)::value>(vecs, scale, bytes); });
}

// Tables are streamed out as payloads are. Ordinary stores would linger in the L2 and crowd out the
// streams, which costs a block-scaled cast a tenth of its speed.
template <typename T>
FP8D_DEVICE void WriteEntry(T* table, int64_t index, T entry) {
  if (table != nullptr) __stcs(table + index, entry);
}

FP8D_DEVICE void WriteScale(const Target& target, int64_t index, float scale) {
  WriteEntry(target.scale, index, scale);
  WriteEntry(target.e8m0, index, E8m0FromScale(scale));
  if (target.scale_inv != nullptr) WriteEntry(target.scale_inv, index, InverseScale(scale));
}

// The scale of a group whose amax is known. Writes the group's table entries if `writer`.
FP8D_DEVICE float GroupScale(const Target& target, int64_t index, float amax, bool writer) {
  const float scale = target.group_scales != nullptr ? target.group_scales[index]
                                                     : ScaleFromAmax(amax, target.rule);
  if (writer) {
    WriteScale(target, index, scale);
    WriteEntry(target.amax, index, amax);
  }
  return scale;
}

// The scale of a tensor-wide group. A dynamic one's amax must be in the tally already; it is read
// through the L1, since every warp asking one L2 slice for it would slow the whole kernel.
FP8D_DEVICE float TensorScale(const Target& target, bool writer) {
  float scale = target.tensor_scale;
  if (target.stored != nullptr) {
    scale = __ldca(&target.stored->scale);
  } else if (scale == 0) {
    scale = ScaleFromAmax(__ldca(&target.tally->amax), target.rule);
  }
  if (writer) WriteScale(target, 0, scale);
  return scale;
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_FP8_CUH_
