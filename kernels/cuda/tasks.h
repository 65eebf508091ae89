// What the host hands to each kernel family, and how it finds the family's variants.

#ifndef FP8D_KERNELS_CUDA_TASKS_H_
#define FP8D_KERNELS_CUDA_TASKS_H_

#include <cstdint>

#include "kernels/jobs.h"

namespace fp8d::cuda {

// A thread works on vectors of this many elements: one 16-byte load of a 16-bit type.
inline constexpr int kVec = 8;
// The vectors that a thread of the flat, rows and convert kernels has in flight.
inline constexpr int kVecsPerThread = 4;
inline constexpr int kThreadElements = kVec * kVecsPerThread;
inline constexpr int kWarp = 32;
inline constexpr int kBlockThreads = 256;
inline constexpr int kMaxThreads = 1024;
inline constexpr int kTile = 128;

// The only argument of every kernel: the tasks of one launch, each owning a run of its blocks. A
// lone task travels in the argument itself and needs no copy to the device.
template <typename Task>
struct Batch {
  const Task* tasks;     // Null for a lone task.
  const uint32_t* ends;  // One past each task's last block.
  int count;
  Task lone;
};

struct CastTask {
  CastJob job;
  uint32_t blocks = 0;
  // A first pass that only finds the tensor's amax.
  bool measure = false;
  // The second of two passes. It walks backwards, to start with what the first left in the L2.
  bool second_pass = false;

  // Rows kernel: log2 of the threads on one row, or kWholeBlock; and the blocks along one row.
  static constexpr uint8_t kWholeBlock = 10;
  uint8_t row_threads_log2 = kWholeBlock;
  uint32_t chunks = 1;

  // Tiles kernel; cast_tiles.cu explains the strips.
  uint32_t tiles_down = 0;
  uint32_t tiles_across = 0;
  uint32_t strip_across = 0;  // The width of a column strip in tiles; 0 to walk along rows.
  uint32_t strip_tiles = 0;   // 0 if one pass is enough.
  uint32_t lag = 0;

  // In the job's scratch memory.
  Moments* moments = nullptr;
  float* line_amax = nullptr;
  uint32_t* strip_counts = nullptr;
};

struct ConvertTask {
  ConvertJob job;
  uint32_t blocks = 0;
  // Whole, aligned vectors can be read and written.
  bool aligned = false;
};

// Selects a compiled variant. With `aligned`, every row of every matrix starts on a vector's
// boundary, and holds whole vectors.
struct Variant {
  DType dtype;
  Producer producer;
  bool aligned;
};

// Each returns a kernel for cudaLaunchKernel. All take a Batch<CastTask> but the last.
const void* FlatKernel(Variant variant, bool measure);
const void* RowsKernel(Variant variant);
const void* TilesKernel(Variant variant);
const void* MomentsKernel(Variant variant);
const void* StatisticsKernel(Variant variant);
const void* ConvertKernel(DType from, DType to);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_TASKS_H_
