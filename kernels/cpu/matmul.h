#ifndef FP8D_KERNELS_CPU_MATMUL_H_
#define FP8D_KERNELS_CPU_MATMUL_H_

#include <memory>

#include "kernels/cpu/context.h"
#include "kernels/jobs.h"

namespace fp8d::cpu {

// Multiplies through the BLAS, widening one panel of each operand at a time so that its memory
// does not grow with the matrices. One thread may use it at a time.
class Multiplier {
 public:
  explicit Multiplier(const Context& context);

  void Run(const MatmulJob& job);

 private:
  Context context_;
  std::unique_ptr<float[]> a_;
  std::unique_ptr<float[]> b_;
  std::unique_ptr<float[]> sums_;
};

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_MATMUL_H_
