#ifndef FP8D_KERNELS_CPU_CONTEXT_H_
#define FP8D_KERNELS_CPU_CONTEXT_H_

#include <cstdint>
#include <memory>

#include "absl/functional/function_ref.h"
#include "kernels/cpu/spans.h"

namespace fp8d::cpu {

// What a CPU kernel runs on. Copies share the threads.
struct Context {
  // 0 threads means one for each core that the process may run on.
  Context(const SpanLoops& span_loops, int thread_count);

  struct Pool;

  const SpanLoops* loops;
  int threads;
  std::shared_ptr<Pool> pool;
};

// Calls body(i) for each i below `count`, on all threads if `elements` is enough work to share.
void ParallelFor(const Context& context, int64_t count, int64_t elements,
                 absl::FunctionRef<void(int64_t)> body);

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_CONTEXT_H_
