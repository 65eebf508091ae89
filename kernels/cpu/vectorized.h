#ifndef FP8D_KERNELS_CPU_VECTORIZED_H_
#define FP8D_KERNELS_CPU_VECTORIZED_H_

#include <cstdint>

namespace fp8d::cpu {

enum class InstructionSet : uint8_t { kPortable, kAvx2, kAvx512 };

// Each compiles a loop, with all that it calls, for one instruction set.
template <auto kLoop>
struct Portable {
  template <typename... Args>
  [[gnu::flatten]] static auto Run(Args... args) {
    return kLoop(args...);
  }
};

template <auto kLoop>
struct Avx2 {
  template <typename... Args>
  [[gnu::flatten, gnu::target("avx2")]] static auto Run(Args... args) {
    return kLoop(args...);
  }
};

template <auto kLoop>
struct Avx512 {
  template <typename... Args>
  [[gnu::flatten, gnu::target("avx512bw,avx512vl")]] static auto Run(Args... args) {
    return kLoop(args...);
  }
};

// The same for a lambda. Every set must give the same bits, so a sum in it needs a fixed order.
template <typename Loop>
void Vectorized(InstructionSet set, Loop loop) {
  constexpr auto kCall = +[](Loop own) { own(); };
  switch (set) {
    case InstructionSet::kPortable:
      return Portable<kCall>::Run(loop);
    case InstructionSet::kAvx2:
      return Avx2<kCall>::Run(loop);
    case InstructionSet::kAvx512:
      return Avx512<kCall>::Run(loop);
  }
}

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_VECTORIZED_H_
