#ifndef FP8D_KERNELS_CPU_BACKEND_H_
#define FP8D_KERNELS_CPU_BACKEND_H_

#include <memory>

#include "kernels/backend.h"

namespace fp8d::cpu {

struct Options {
  // 0 uses every core that the process may run on.
  int threads = 0;
  // Runs what a processor without AVX2 would.
  bool portable = false;
};

// Its streams do their work before each method returns.
std::unique_ptr<Backend> NewBackend(Options options = {});

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_BACKEND_H_
