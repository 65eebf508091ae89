// Takes the place of kernels/cpu/context.cc under ThreadSanitizer, which cannot follow work through
// the prebuilt oneTBB. Neighbouring indices go to different threads, so cells that overlap show.

#include <thread>

#include "kernels/cpu/context.h"

namespace fp8d::cpu {

Context::Context(const SpanLoops& span_loops, int thread_count)
    : loops(&span_loops), threads(thread_count == 1 ? 1 : 2) {}

void ParallelFor(const Context& context, int64_t count, int64_t elements,
                 absl::FunctionRef<void(int64_t)> body) {
  const int step = count > 1 && elements >= (1 << 16) ? context.threads : 1;
  const auto run = [&](int64_t first) {
    for (int64_t i = first; i < count; i += step) body(i);
  };
  const std::jthread other = step > 1 ? std::jthread(run, 1) : std::jthread();
  run(0);
}

}  // namespace fp8d::cpu
