// Chooses the kernels for a batch of jobs, and merges the jobs that need the same one.

#ifndef FP8D_KERNELS_CUDA_LAUNCHES_H_
#define FP8D_KERNELS_CUDA_LAUNCHES_H_

#include <cstddef>
#include <span>
#include <vector>

#include "kernels/cuda/tasks.h"
#include "kernels/timeline.h"

namespace fp8d::cuda {

template <typename Task>
struct Launch {
  const void* function;
  Kernel label;
  int threads;
  bool whole_block;
  std::vector<Task> tasks;
};

size_t CastScratchBytes(const Source& source, Group group);

// The launches must run in the order returned.
std::vector<Launch<CastTask>> PlanLaunches(std::span<const CastJob> jobs);
std::vector<Launch<ConvertTask>> PlanLaunches(std::span<const ConvertJob> jobs);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_LAUNCHES_H_
