#ifndef FP8D_KERNELS_CPU_CAST_H_
#define FP8D_KERNELS_CPU_CAST_H_

#include <cstddef>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/context.h"
#include "kernels/jobs.h"
#include "kernels/timeline.h"

namespace fp8d::cpu {

// Runs its last argument and times it as one kernel.
using PassTimer = absl::FunctionRef<void(Kernel, Work, absl::FunctionRef<void()>)>;

size_t CastScratchBytes(int64_t rows, int64_t cols, Group group);
void Cast(const Context& context, CastJob job, PassTimer timed);

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_CAST_H_
