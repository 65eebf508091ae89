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

// Loads the elements from `index` on. Only the first `count` exist, and the rest come back as 0.
// With kAligned, `count` is never between 1 and 7.
template <DType kType, bool kAligned>
FP8D_DEVICE Vec<kType> Load(const void* data, int64_t index, int count, CachePolicy policy) {
  constexpr int kWords = Vec<kType>::kWords;
  const char* from = static_cast<const char*>(data) + index * SizeOf(kType);
  Vec<kType> vec{};
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < kWords; i += 4) Load16(from + 4 * i, count > 0, policy, vec.words + i);
  } else {
    // Reads the aligned 16-byte pieces that hold the elements, and shifts them into place.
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
    vec.Truncate(count);
  }
  return vec;
}

// The same for a per-column vector, whose type is known only at run time.
template <bool kAligned>
FP8D_DEVICE Floats Load(ColumnVector vector, int64_t col, int count) {
  const CachePolicy policy = CachePolicy::For(true);
  if (vector.dtype == DType::kFp32) {
    return Load<DType::kFp32, kAligned>(vector.data, col, count, policy);
  }
  const auto bf16 = Load<DType::kBf16, kAligned>(vector.data, col, count, policy);
  if (vector.dtype == DType::kBf16) return Generate([&](int i) { return bf16[i]; });
  return Generate([&](int i) { return Vec<DType::kFp16>::Unpack(bf16.words[i / 2], i % 2 != 0); });
}

// Stores the first `count` elements of `vec` from `index` on.
template <bool kAligned, DType kType>
FP8D_DEVICE void Store(void* data, int64_t index, int count, const Vec<kType>& vec) {
  char* to = static_cast<char*>(data) + index * SizeOf(kType);
  if constexpr (kAligned) {
#pragma unroll
    for (int i = 0; i < Vec<kType>::kWords; i += 4) {
      const uint32_t* words = vec.words + i;
      if (count > 0)
        *reinterpret_cast<uint4*>(to + 4 * i) = {words[0], words[1], words[2], words[3]};
    }
  } else {
    using Element = std::conditional_t<kType == DType::kFp32, uint32_t, uint16_t>;
    constexpr int kPerWord = 4 / sizeof(Element);
#pragma unroll
    for (int i = 0; i < kVec; ++i) {
      const auto element = static_cast<Element>(vec.words[i / kPerWord] >> (i % kPerWord * 16));
      if (i < count) reinterpret_cast<Element*>(to)[i] = element;
    }
  }
}

// Stores the first `count` of eight bytes at any address, in the fewest aligned pieces.
static __device__ __noinline__ void StoreRagged(uint8_t* to, int count, uint64_t bytes) {
  const auto put = [&](auto piece) {
    __stcs(reinterpret_cast<decltype(piece)*>(to), static_cast<decltype(piece)>(bytes));
    to += sizeof piece;
    count -= static_cast<int>(sizeof piece);
    bytes >>= 8 * sizeof piece;
  };
  if (reinterpret_cast<uintptr_t>(to) & 1) put(uint8_t{});
  if ((reinterpret_cast<uintptr_t>(to) & 2) && count >= 2) put(uint16_t{});
  if (count >= 4) put(uint32_t{});
  if (count >= 4) put(uint32_t{});
  if (count >= 2) put(uint16_t{});
  if (count >= 1) put(uint8_t{});
}

// Stores the first `count` of eight FP8 bytes. With kAligned, `count` is never between 1 and 7.
template <bool kAligned>
FP8D_DEVICE void StoreFp8(uint8_t* to, int count, uint2 bytes) {
  if (count <= 0) return;
  if (kAligned || (count >= kVec && (reinterpret_cast<uintptr_t>(to) & 7) == 0)) {
    __stcs(reinterpret_cast<uint2*>(to), bytes);
  } else {
    StoreRagged(to, min(count, kVec), uint64_t{bytes.y} << 32 | bytes.x);
  }
}

// How many of the `size` elements lie at `start` or later, as an int that is safe to step down.
FP8D_DEVICE int CountFrom(int64_t start, int64_t size) {
  constexpr int64_t kPlenty = 1 << 30;
  return static_cast<int>(size - start < kPlenty ? size - start : kPlenty);
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_VEC_CUH_
