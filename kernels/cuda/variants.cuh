// Turns a run-time Variant into template arguments.

#ifndef FP8D_KERNELS_CUDA_VARIANTS_CUH_
#define FP8D_KERNELS_CUDA_VARIANTS_CUH_

#include <type_traits>

#include "kernels/cuda/tasks.h"

namespace fp8d::cuda {

// Returns choose(std::integral_constant) for the one of kFirst, kRest... that equals `value`. For
// any other value the functions are null, and their launch fails.
template <auto kFirst, auto... kRest, typename Choose>
Functions Switch(decltype(kFirst) value, Choose choose) {
  if (value == kFirst) return choose(std::integral_constant<decltype(kFirst), kFirst>());
  if constexpr (sizeof...(kRest) > 0) return Switch<kRest...>(value, choose);
  return {};
}

// The producer whose variants serve `producer` too, and tell the two apart as they run.
constexpr Producer CompiledAs(Producer producer) {
  using enum Producer;
  if (producer == kLayerNorm) return kRmsNorm;
  if (producer == kLayerNormBackward) return kRmsNormBackward;
  return producer == kActivationBackward ? kActivation : producer;
}

// Returns choose(dtype, aligned).
template <typename Choose>
Functions SwitchInput(Variant variant, Choose choose) {
  return Switch<DType::kFp32, DType::kBf16, DType::kFp16>(variant.dtype, [&](auto dtype) {
    return Switch<true, false>(variant.aligned,
                               [&](auto aligned) { return choose(dtype, aligned); });
  });
}

// Returns choose(dtype, aligned, producer).
template <typename Choose>
Functions SwitchVariant(Variant variant, Choose choose) {
  return SwitchInput(variant, [&](auto dtype, auto aligned) {
    return Switch<Producer::kNone, Producer::kSwiGlu, Producer::kRmsNorm>(
        CompiledAs(variant.producer),
        [&](auto producer) { return choose(dtype, aligned, producer); });
  });
}

template <typename Task>
Functions Twins(void (*batch)(Batch<Task>), void (*lone)(Batch<Task>)) {
  return {reinterpret_cast<const void*>(batch), reinterpret_cast<const void*>(lone)};
}

// For a kernel that is not worth compiling twice.
template <typename Task>
Functions Single(void (*kernel)(Batch<Task>)) {
  return Twins(kernel, kernel);
}

// The default fills a GPU, and is so few that a launch with nothing to do ends in about 2 us.
inline Functions Looping(Functions functions, uint32_t max_blocks = 1024) {
  return {functions.batch, functions.lone, max_blocks};
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_VARIANTS_CUH_
