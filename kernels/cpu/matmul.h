#ifndef FP8D_KERNELS_CPU_MATMUL_H_
#define FP8D_KERNELS_CPU_MATMUL_H_

#include <algorithm>
#include <memory>

#include "kernels/cpu/context.h"
#include "kernels/grouped.h"
#include "kernels/jobs.h"

namespace fp8d::cpu {

// Multiplies through the BLAS, widening one panel of each operand at a time so that its memory
// does not grow with the matrices. One thread may use it at a time.
class Multiplier {
 public:
  explicit Multiplier(const Context& context);

  void Run(const MatmulJob& job);
  void Run(const GroupedMatmulJob& job);

 private:
  // The side of a panel. Widening then costs about 1% of the product.
  static constexpr int64_t kPanel = kSpan;

  static int PanelSize(int64_t size, int64_t start) {
    return static_cast<int>(std::min(kPanel, size - start));
  }

  Context context_;
  std::unique_ptr<float[]> a_;
  std::unique_ptr<float[]> b_;
  std::unique_ptr<float[]> sums_;
};

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_MATMUL_H_
