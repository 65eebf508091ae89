// The jobs of kernels/grouped.h, but for the products, which matmul.h has.

#ifndef FP8D_KERNELS_CPU_GROUPED_H_
#define FP8D_KERNELS_CPU_GROUPED_H_

#include "kernels/cpu/context.h"
#include "kernels/grouped.h"

namespace fp8d::cpu {

void Run(const Context& context, const RouteJob& job);
void Run(const Context& context, const CombineJob& job);
void Run(const Context& context, const RouterGradientJob& job);

void Run(const Context& context, const GroupedCastJob& job);
void Run(const Context& context, const GroupedSampleJob& job);
void Run(const Context& context, const RecordAmaxesJob& job);

}  // namespace fp8d::cpu

#endif  // FP8D_KERNELS_CPU_GROUPED_H_
