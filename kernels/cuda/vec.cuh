// Eight neighbouring elements in registers, and their way from and to memory.

#ifndef FP8D_KERNELS_CUDA_VEC_CUH_
#define FP8D_KERNELS_CUDA_VEC_CUH_

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/tasks.h"
#include "kernels/numerics.h"

#define FP8D_DEVICE __device__ __forceinline__

namespace fp8d::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

// 16-bit elements stay packed in pairs, which halves their registers and the work of a maximum.
// Loops over a Vec have constant bounds and are unrolled, so its words never leave the registers.
template <DType kType>
struct Vec {
  static constexpr int kSize = SizeOf(kType);
  static constexpr int kWords = kVec * kSize / 4;

  uint32_t words[kWords];

  // The element in a word's low half, or in its high half; for fp32, the word.
  static FP8D_DEVICE float Unpack(uint32_t word, bool high) {
    if constexpr (kType == DType::kBf16) return FloatOf(high ? word & 0xFFFF0000 : word << 16);
    if constexpr (kType == DType::kFp16) {
      return __half2float(__ushort_as_half(static_cast<uint16_t>(high ? word >> 16 : word)));
    }
    return FloatOf(word);
  }

  FP8D_DEVICE float operator[](int i) const { return Unpack(words[i * kSize / 4], i % 2 != 0); }

  // The larger magnitude of each pair of elements; its sign bit means nothing. With kKeepNan, NaN
  // wins over every number, and otherwise it loses.
  template <bool kKeepNan>
  static FP8D_DEVICE uint32_t AbsMax(uint32_t a, uint32_t b) {
    uint32_t max;
    if constexpr (kType == DType::kBf16 && kKeepNan) {
      asm("max.NaN.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(max) : "r"(a), "r"(b));
    } else if constexpr (kType == DType::kBf16) {
      asm("max.xorsign.abs.bf16x2 %0, %1, %2;" : "=r"(max) : "r"(a), "r"(b));
    } else if constexpr (kType == DType::kFp16 && kKeepNan) {
      asm("max.NaN.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(max) : "r"(a), "r"(b));
    } else if constexpr (kType == DType::kFp16) {
      asm("max.xorsign.abs.f16x2 %0, %1, %2;" : "=r"(max) : "r"(a), "r"(b));
    } else if constexpr (kKeepNan) {
      asm("max.NaN.xorsign.abs.f32 %0, %1, %2;" : "=r"(max) : "r"(a), "r"(b));
    } else {
      asm("max.xorsign.abs.f32 %0, %1, %2;" : "=r"(max) : "r"(a), "r"(b));
    }
    return max;
  }

  // Makes element i a NaN.
  FP8D_DEVICE void SetNan(int i) {
    words[i * kSize / 4] |= kSize == 4 ? ~0U : 0xFFFFU << (i % 2 * 16);
  }

  // Zeroes the elements from `count` on.
  FP8D_DEVICE void Truncate(int count) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const int left = count - i * 4 / kSize;
      words[i] = left <= 0 ? 0 : (kSize == 2 && left == 1 ? words[i] & 0xFFFF : words[i]);
    }
  }
};

using Floats = Vec<DType::kFp32>;

// The Vec of function(0) to function(7), each rounded to nearest even.
template <DType kType = DType::kFp32, typename Function>
FP8D_DEVICE Vec<kType> Generate(Function function) {
  Vec<kType> vec;
#pragma unroll
  for (int i = 0; i < Vec<kType>::kWords; ++i) {
    if constexpr (kType == DType::kFp32) {
      vec.words[i] = BitsOf(function(i));
    } else if constexpr (kType == DType::kBf16) {
      asm("cvt.rn.bf16x2.f32 %0, %2, %1;"
          : "=r"(vec.words[i])
          : "f"(function(2 * i)), "f"(function(2 * i + 1)));
    } else {
      asm("cvt.rn.f16x2.f32 %0, %2, %1;"
          : "=r"(vec.words[i])
          : "f"(function(2 * i)), "f"(function(2 * i + 1)));
    }
  }
  return vec;
}

// Tells the L2 whether what is loaded will be read again.
struct CachePolicy {
  uint64_t bits;

  static FP8D_DEVICE CachePolicy For(bool read_again) {
    uint64_t keep;
    uint64_t drop;
    asm("createpolicy.fractional.L2::evict_normal.b64 %0, 1.0;" : "=l"(keep));
    asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(drop));
    return {read_again ? keep : drop};
  }
};

// Loads 16 aligned bytes if `wanted`, and otherwise leaves `to` alone. It has no branch, so that
// the compiler issues all of a thread's loads before it waits for the first.
FP8D_DEVICE void Load16(const char* from, bool wanted, CachePolicy policy, uint32_t* to) {
  asm("{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
      "@p ld.global.nc.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %6; }"
      : "+r"(to[0]), "+r"(to[1]), "+r"(to[2]), "+r"(to[3])
      : "l"(from), "r"(static_cast<int>(wanted)), "l"(policy.bits));
}

// Loads the elements from `index` on. Only the first `count` exist; the rest are garbage. Nothing
// is read outside the aligned 16-byte pieces that hold those elements.
template <DType kType, bool kAligned>
FP8D_DEVICE Vec<kType> Load(const void* data, int64_t index, int count, CachePolicy policy) {
  constexpr int kWords = Vec<kType>::kWords;
  const char* from = static_cast<const char*>(data) + index * SizeOf(kType);
  Vec<kType> vec{};
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) Load16(from + 4 * i, count > i, policy, vec.words + i);
  } else {
    const int skew = static_cast<int>(reinterpret_cast<uintptr_t>(from) & 15);
    const int end = count > 0 ? skew + min(count, kVec) * SizeOf(kType) : 0;
    uint32_t words[kWords + 4] = {};
#pragma unroll
    for (int i = 0; i <= kWords; i += 4)
      Load16(from - skew + 4 * i, 4 * i < end, policy, words + i);
#pragma unroll
    for (int i = 0; i < kWords + 2; ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < kWords + 1; ++i) words[i] = skew & 4 ? words[i + 1] : words[i];
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      vec.words[i] = kWords == kVec ? words[i] : __funnelshift_r(words[i], words[i + 1], skew * 8);
    }
  }
  return vec;
}

// Stores the first `count` elements of `vec` from `index` on.
template <DType kType>
FP8D_DEVICE void Store(void* data, int64_t index, int count, bool aligned, const Vec<kType>& vec) {
  using Element = std::conditional_t<kType == DType::kFp32, uint32_t, uint16_t>;
  constexpr int kPerWord = 4 / sizeof(Element);
  Element* to = static_cast<Element*>(data) + index;
  if (aligned && count >= kVec) {
#pragma unroll
    for (int i = 0; i < Vec<kType>::kWords; i += 4) {
      const uint32_t* words = vec.words + i;
      __stcs(reinterpret_cast<uint4*>(to) + i / 4, {words[0], words[1], words[2], words[3]});
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < kVec; ++i) {
    if (i < count) to[i] = static_cast<Element>(vec.words[i / kPerWord] >> (i % kPerWord * 16));
  }
}

// Stores the first `count` of eight FP8 bytes at an aligned address.
FP8D_DEVICE void StoreFp8(uint8_t* to, int count, uint2 bytes) {
  if (count >= kVec) return __stcs(reinterpret_cast<uint2*>(to), bytes);
#pragma unroll 1
  for (int i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(__byte_perm(bytes.x, bytes.y, i));
}

// The same at any address, for a whole warp in which each kRunThreads neighbours hold a contiguous
// run of bytes. They pass bytes down to fill aligned words, and then store one edge byte each.
FP8D_DEVICE void StoreFp8Run(uint8_t* to, int count, uint2 bytes) {
  const int member = static_cast<int>(threadIdx.x % kRunThreads);
  const int length = min(count + member * kVec, kRunThreads * kVec);
  const int head = static_cast<int>(-reinterpret_cast<uintptr_t>(to) & 7);
  const uint2 next = {__shfl_down_sync(kAllLanes, bytes.x, 1),
                      __shfl_down_sync(kAllLanes, bytes.y, 1)};
  const uint3 words = head < 4 ? uint3{bytes.x, bytes.y, next.x} : uint3{bytes.y, next.x, next.y};
  if (member * kVec + head + kVec <= length) {
    __stcs(reinterpret_cast<uint2*>(to + head), uint2{__funnelshift_r(words.x, words.y, head * 8),
                                                      __funnelshift_r(words.y, words.z, head * 8)});
  }
  const int edge = member < kVec ? member : head + (max(length - head, 0) & ~7) + member - kVec;
  const uint32_t byte =
      __byte_perm(__shfl_sync(kAllLanes, bytes.x, edge >> 3, kRunThreads),
                  __shfl_sync(kAllLanes, bytes.y, edge >> 3, kRunThreads), edge & 7);
  if (edge < length && (member >= kVec || edge < head)) {
    __stcs(to + (edge - member * kVec), static_cast<uint8_t>(byte));
  }
}

// How many of the `size` elements lie at `start` or later, as an int that is safe to step down.
FP8D_DEVICE int CountFrom(int64_t start, int64_t size) {
  constexpr int64_t kPlenty = 1 << 30;
  return static_cast<int>(size - start < kPlenty ? size - start : kPlenty);
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_VEC_CUH_
