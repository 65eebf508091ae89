// What the host hands to each kernel family, and how it finds the family's variants.

#ifndef FP8D_KERNELS_CUDA_TASKS_H_
#define FP8D_KERNELS_CUDA_TASKS_H_

#include <cstdint>

#include "kernels/jobs.h"
#include "kernels/rope.h"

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
// The threads that store a run of unaligned FP8 bytes together.
inline constexpr int kRunThreads = 16;

// The only argument of every kernel: the tasks of one launch, each owning a run of its blocks. A
// lone task travels in the argument itself and needs no copy to the device.
template <typename Task>
struct Batch {
  const Task* tasks;     // Null for a lone task.
  const uint32_t* ends;  // One past each task's last block.
  int count;
  Task lone;
};

// What a launch does for a Target's counts and its guard. The guard's launch is the cast once more,
// with a dynamic target and with `recast` set.
struct Audit {
  // Counts the NaNs and infinities; null if another launch does.
  Tally* nonfinite = nullptr;
  // Set in the last launch of the job.
  Totals* totals = nullptr;
  // These are as in the job's Target.
  const DelayedScale* stored = nullptr;
  float* amax = nullptr;
  DelayedScale given;
  Recast recast = Recast::kNever;
  bool records = false;
  SiblingTotals siblings;
};

// A contiguous tensor with one scale. It is a fifth the size of a CastTask, since batches hold
// hundreds and the host writes them out for every call.
struct FlatTask {
  const void* input = nullptr;
  int64_t count = 0;
  // These are as in Target.
  uint8_t* data = nullptr;
  float* scale = nullptr;
  float* scale_inv = nullptr;
  Tally* tally = nullptr;
  ScaleRule rule;
  float tensor_scale = 0;
  const DelayedScale* stored = nullptr;
  // These are as in CastTask.
  Audit audit;
  uint32_t blocks = 0;
  bool second_pass = false;
};

struct CastTask {
  CastJob job;
  Audit audit;
  uint32_t blocks = 0;
  // A first pass that only finds the tensor's amax.
  bool measure = false;
  // The second of two passes. It walks backwards, to start with what the first left in the L2.
  bool second_pass = false;

  // Rows kernel: log2 of the threads on a chunk of a row, or kWholeBlock; and the chunks in a row.
  static constexpr uint8_t kWholeBlock = 10;
  uint8_t row_threads_log2 = kWholeBlock;
  uint32_t chunks = 1;
  float col_share = 0;  // 1 / cols.

  // Tiles kernel; tiles.cuh explains the strips.
  uint32_t tiles_down = 0;
  uint32_t tiles_across = 0;
  uint32_t strip_across = 0;  // The width of a column strip in tiles; 0 to walk along rows.
  uint32_t strip_tiles = 0;   // 0 if one pass is enough.
  uint32_t lag = 0;

  uint32_t* strip_counts = nullptr;
};

// Tasks of the dense tile kernel that share a launch.
struct SiblingTask {
  CastTask each[kMaxSiblings];
  int count = 0;
  uint32_t blocks = 0;
};

// Whether the tile kernels must visit a group's tiles once before they can cast any.
FP8D_INLINE bool NeedsMeasuring(const Target& target) {
  const Group group = target.layout.group;
  return target &&
         (group.is_tensor() ? target.is_dynamic() : group.spans_rows() || group.spans_cols());
}

struct ConvertTask {
  ConvertJob job;
  uint32_t blocks = 0;
  // The warps along one row.
  uint32_t chunks = 0;
  // As in Variant, and the input's columns are contiguous.
  bool aligned = false;
};

struct RepackTask {
  RepackJob job;
  uint32_t blocks = 0;
  uint32_t tiles_across = 0;
};

struct RopeTask {
  RopeJob job;
  uint32_t blocks = 0;
  // log2 of the threads on one head, which hold two vectors each.
  int head_threads_log2 = 0;
  uint32_t token_blocks = 0;
};

// The columns that a block of the kernels of band_sums.cuh takes.
inline constexpr int kSumColumns = 8;
// A block of the norm's gradient kernel takes as many rows at once as fit in this many threads.
inline constexpr int kNormGradientThreads = 512;

// Selects a compiled variant. With `aligned`, every row of every matrix starts on a vector's
// boundary.
struct Variant {
  DType dtype;
  Producer producer;
  bool aligned;
};

// A kernel for cudaLaunchKernel, and its twin for a lone task. The twin reads the task straight
// from constant memory, which saves registers and about 0.6 us.
struct Functions {
  const void* batch;
  const void* lone;
  // Unless it is 0, no more blocks of `lone` are launched, and they loop over the task's.
  uint32_t max_blocks = 0;
};

// The flat and the dense kernels have a variant for each pass.
enum class Pass { kMeasure, kCast, kRecast };

// For a Batch<FlatTask>.
Functions FlatKernel(Variant variant, Pass pass);
// The same for a cast of memory across the bus.
Functions FlatBusKernel(Variant variant);

// For a Batch<CastTask>.
Functions RowsKernel(Variant variant);
// These are for a lone, aligned bf16 task whose rows fill whole warps or tiles; all but the tiles
// also for fp32. The first is null for a job that it lacks; with `small`, a thread takes one
// vector.
Functions DenseRowsKernel(const CastJob& job, bool small, Pass pass);
Functions DenseTilesKernel(Producer producer, Format format, Pass pass);
Functions ShortColumnsKernel();
Functions NormGradientKernel(DType dtype);
Functions NormWeightSumsKernel();
Functions TilesKernel(Variant variant);
// For a lone task. Only this one has twins, column sums and the backward producers.
Functions TrainingTilesKernel(Variant variant);
Functions ColumnSumsKernel();
Functions MomentsKernel(Variant variant);
Functions StatisticsKernel(Variant variant);

// For a lone SiblingTask: plain casts, or the two gradients of SwiGLU, to E5M2.
Functions SiblingTilesKernel(Format format, Pass pass);
Functions SwiGluGradientsKernel(Pass pass);
// What the cast of those gradients may do besides. kValues is a third task: SwiGLU's values, to
// E4M3 with a known scale and no guard. kWide writes both gradients in bf16 too.
enum class Extra { kNone, kValues, kWide };
Functions SwiGluGradientsKernel(Extra extra);

// For a lone RopeTask.
Functions RopeKernel(const RopeJob& job);
Functions RopeWeightSumsKernel();

// For a Batch<ConvertTask>.
Functions ConvertKernel(DType from, DType to);
Functions SmallDequantizeKernel(DType from, DType to);

// For a lone RepackTask.
Functions RepackKernel(bool aligned);

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_TASKS_H_
