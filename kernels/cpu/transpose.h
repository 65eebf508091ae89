#ifndef FP8D_KERNELS_CPU_TRANSPOSE_H_
#define FP8D_KERNELS_CPU_TRANSPOSE_H_

#include <cstdint>

#include "kernels/jobs.h"

namespace fp8d::cpu {

// The rows that are best transposed together: one cache line of the output.
inline constexpr int64_t kTransposedRows = 64;

// Writes the transpose of a matrix of bytes.
void Transpose(Rows<const uint8_t> from, int64_t rows, int64_t cols, Rows<uint8_t> to);

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_TRANSPOSE_H_
