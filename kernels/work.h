// What a pass must move and compute, from its job alone. A tensor counts once for each pass that
// reads or writes it. Scales, and other values by row or by column, do not count.

#ifndef FP8D_KERNELS_WORK_H_
#define FP8D_KERNELS_WORK_H_

#include <cstdint>

#include "kernels/grouped.h"
#include "kernels/jobs.h"

namespace fp8d {

struct Work {
  uint64_t bytes = 0;
  // Of products only.
  uint64_t flops = 0;
};

inline uint64_t ElementsOf(const Source& source) { return source.rows * source.cols; }

inline uint64_t ReadBytes(const Source& source) {
  const uint64_t matrix = ElementsOf(source) * SizeOf(source.dtype);
  const uint64_t second = source.producer == Producer::kSwiGluBackward ? matrix / 2 : matrix;
  return matrix + (source.second ? second : 0) + (source.third ? matrix : 0) +
         (source.addend ? matrix : 0);
}

inline uint64_t PayloadBytes(const Source& source, const Target& target) {
  return ElementsOf(source) * ((target.data ? 1 : 0) + (target.transposed ? 1 : 0));
}

inline uint64_t SumBytes(const Source& source) {
  return source.sum ? ElementsOf(source) * SizeOf(source.dtype) : 0;
}

inline uint64_t WideBytes(const CastJob& job) {
  return job.wide ? ElementsOf(job.source) * SizeOf(job.wide_dtype) : 0;
}

// For a single pass that writes all of the job's outputs.
inline Work WorkOf(const CastJob& job) {
  const Source& source = job.source;
  return {ReadBytes(source) + SumBytes(source) + PayloadBytes(source, job.target) +
          PayloadBytes(source, job.twin) + WideBytes(job)};
}

inline Work WorkOf(const ConvertJob& job) {
  const uint64_t elements = job.rows * job.cols;
  return {elements * (SizeOf(job.input.dtype) + SizeOf(job.output_dtype))};
}

inline Work WorkOf(const RepackJob& job) {
  return {2 * static_cast<uint64_t>(job.rows * job.cols)};
}

inline Work WorkOf(const MatmulJob& job) {
  const uint64_t operands = job.k * (job.m * SizeOf(job.a.dtype) + job.n * SizeOf(job.b.dtype));
  const uint64_t outputs = job.m * job.n;
  return {operands + outputs * SizeOf(job.output_dtype) * (job.addend != nullptr ? 2 : 1),
          2 * outputs * job.k};
}

// These take every choice for a row, and count no padding.

inline Work WorkOf(const GroupedCastJob& job) {
  const GroupedSource& source = job.source;
  const uint64_t elements =
      source.cols * (source.is_stack() ? source.max_rows() : source.routing.choices());
  uint64_t read = elements * SizeOf(source.dtype);
  if (source.producer == GroupedProducer::kGate) read *= 2;
  if (source.producer == GroupedProducer::kGateBackward) read += read / 2;
  return {read + elements * ((job.data != nullptr ? 1 : 0) + (job.transposed != nullptr ? 1 : 0))};
}

inline Work WorkOf(const GroupedMatmulJob& job) {
  const uint64_t rows = job.routing.choices();
  // By product, the matrix that it writes.
  const uint64_t sizes[] = {rows * job.n, rows * job.k,
                            static_cast<uint64_t>(job.routing.experts * job.n * job.k)};
  const uint64_t output = sizes[static_cast<int>(job.product)];
  return {sizes[0] + sizes[1] + sizes[2] + output * (SizeOf(job.output_dtype) - 1),
          2 * rows * job.n * job.k};
}

inline Work WorkOf(const CombineJob& job) {
  const Routing& routing = job.routing;
  return {static_cast<uint64_t>(job.cols * (routing.choices() * SizeOf(DType::kBf16) +
                                            routing.tokens * SizeOf(job.output_dtype)))};
}

inline Work WorkOf(const GroupedJob& job) {
  if (const auto* cast = std::get_if<GroupedCastJob>(&job)) return WorkOf(*cast);
  if (const auto* product = std::get_if<GroupedMatmulJob>(&job)) return WorkOf(*product);
  const auto* combine = std::get_if<CombineJob>(&job);
  return combine != nullptr ? WorkOf(*combine) : Work{};
}

}  // namespace fp8d

#endif  // FP8D_KERNELS_WORK_H_
