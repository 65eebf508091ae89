#ifndef FP8D_KERNELS_TIMELINE_H_
#define FP8D_KERNELS_TIMELINE_H_

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

#include "kernels/jobs.h"
#include "kernels/work.h"

namespace fp8d {

// What a launch does, whichever code does it. The names are metric labels, so they never change.
enum class Kernel : uint8_t {
  kAmax,
  kCast,
  kCastGroups,
  kCastTranspose,
  kNormMoments,
  kNormCast,
  kSwiGluCast,
  kNormBackwardCast,
  kSwiGluBackwardCast,
  kColumnSums,
  kStatistics,
  kDequantize,
  kConvert,
  kMatmul,
  // The guard's launch, which mostly ends at once. So it counts no bytes.
  kRecast,
  kRepack,
  kRope,
  kRoute,
  kGroupedCast,
  kGroupedMatmul,
  kCombine,
};

inline constexpr auto kKernelNames = std::to_array<std::string_view>({"amax",
                                                                      "cast",
                                                                      "cast_groups",
                                                                      "cast_transpose",
                                                                      "norm_moments",
                                                                      "norm_cast",
                                                                      "swiglu_cast",
                                                                      "norm_backward_cast",
                                                                      "swiglu_backward_cast",
                                                                      "column_sums",
                                                                      "statistics",
                                                                      "dequantize",
                                                                      "convert",
                                                                      "matmul",
                                                                      "recast",
                                                                      "repack",
                                                                      "rope",
                                                                      "route",
                                                                      "grouped_cast",
                                                                      "grouped_matmul",
                                                                      "combine"});

constexpr std::string_view Name(Kernel kernel) { return kKernelNames[static_cast<int>(kernel)]; }

// The name of the pass that writes a job's payloads.
inline Kernel KernelOf(const CastJob& job) {
  if (job.source.is_norm()) return Kernel::kNormCast;
  if (job.source.producer == Producer::kSwiGlu) return Kernel::kSwiGluCast;
  if (job.source.producer == Producer::kActivation) return Kernel::kSwiGluCast;
  if (job.source.producer == Producer::kActivationBackward) return Kernel::kSwiGluBackwardCast;
  if (job.source.is_norm_backward()) return Kernel::kNormBackwardCast;
  if (job.source.producer == Producer::kSwiGluBackward) return Kernel::kSwiGluBackwardCast;
  if (!job.target) return job.wide ? Kernel::kConvert : Kernel::kColumnSums;
  if (job.target.transposed || job.twin.transposed) return Kernel::kCastTranspose;
  return job.target.layout.group.is_tensor() ? Kernel::kCast : Kernel::kCastGroups;
}

inline Kernel KernelOf(const ConvertJob& job) {
  return IsFp8(job.input.dtype) ? Kernel::kDequantize : Kernel::kConvert;
}

inline Kernel KernelOf(const GroupedJob& job) {
  constexpr Kernel kByIndex[] = {Kernel::kRoute,  Kernel::kGroupedCast,   Kernel::kStatistics,
                                 Kernel::kAmax,   Kernel::kGroupedMatmul, Kernel::kCombine,
                                 Kernel::kCombine};
  static_assert(std::size(kByIndex) == std::variant_size_v<GroupedJob>);
  return kByIndex[job.index()];
}

// Times are in seconds from the stream's first mark or launch.
struct KernelTime {
  Kernel kernel;
  double start;
  double seconds;
  Work work;
};

// What a stream did between two calls of Finish(), by the device's clock.
struct Timeline {
  std::vector<KernelTime> kernels;
  std::vector<double> marks;
};

}  // namespace fp8d

#endif  // FP8D_KERNELS_TIMELINE_H_
