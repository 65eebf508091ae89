// What the files that plan launches share.

#ifndef FP8D_KERNELS_CUDA_PLANNING_H_
#define FP8D_KERNELS_CUDA_PLANNING_H_

#include <algorithm>
#include <vector>

#include "kernels/cuda/launches.h"

namespace fp8d::cuda {

// Adds a task to a launch that it can share, or to a new one.
template <typename Task>
void Add(std::vector<Launch<Task>>& launches, const Task& task, Functions functions, Kernel label,
         uint64_t bytes, int threads = kBlockThreads, Sharing sharing = Sharing::kFixedBlock) {
  auto same = std::ranges::find_if(launches, [&](const Launch<Task>& launch) {
    return launch.functions.batch == functions.batch && launch.label == label &&
           launch.sharing == sharing && sharing != Sharing::kAlone;
  });
  if (same == launches.end()) same = launches.insert(same, {functions, label, threads, sharing});
  same->threads = std::max(same->threads, threads);
  same->tasks.push_back(task);
  same->work.bytes += bytes;
}

// Whether each row starts on a vector's boundary. A null matrix does.
inline bool IsAligned(const void* data, int64_t pitch, int element_size) {
  const int64_t bytes = std::min(16, kVec * element_size);
  return data == nullptr ||
         (reinterpret_cast<uintptr_t>(data) % bytes == 0 && pitch * element_size % bytes == 0);
}

Variant VariantOf(const CastJob& job);

// Empty unless the job suits the dense tile kernel.
std::vector<Launch<CastTask>> LaunchesAsSibling(const CastJob& job);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_PLANNING_H_
