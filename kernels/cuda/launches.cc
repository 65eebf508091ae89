#include "kernels/cuda/launches.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <iterator>
#include <utility>

namespace fp8d::cuda {
namespace {

int Knob(const char* name, int fallback) {
  const char* value = getenv(name);
  return value != nullptr ? atoi(value) : fallback;
}

// Rows that need no more threads than this share a block of this size.
#define kSharedRowThreads Knob("K_ROWT", 128)
// The width of a column strip, in tiles: enough for DRAM to stream, and small beside the L2.
#define kStripAcross uint32_t(Knob("K_STRIP", 2))
// How far measuring runs ahead of what casting needs, in tiles: about those on the GPU at once.
#define kLagSlack uint32_t(Knob("K_SLACK", 256))

// Adds `task` to the launch of its function, which takes the most threads that any task asks for.
// `whole_block` keeps the tasks that can use more threads apart from those that cannot.
template <typename Task>
void Add(std::vector<Launch<Task>>& launches, const Task& task, const void* function, Kernel label,
         int threads = kBlockThreads, bool whole_block = false) {
  auto same = std::ranges::find_if(launches, [&](const Launch<Task>& launch) {
    return launch.function == function && launch.label == label &&
           launch.whole_block == whole_block;
  });
  if (same == launches.end()) same = launches.insert(same, {function, label, threads, whole_block});
  same->threads = std::max(same->threads, threads);
  same->tasks.push_back(task);
}

// Whether each row starts on a vector's boundary. A null matrix does.
bool IsAligned(const void* data, int64_t pitch, int element_size) {
  const int64_t bytes = std::min(16, kVec * element_size);
  return data == nullptr ||
         (reinterpret_cast<uintptr_t>(data) % bytes == 0 && pitch * element_size % bytes == 0);
}

Variant VariantOf(const CastJob& job) {
  const Source& source = job.source;
  const Target& target = job.target;
  const int size = SizeOf(source.dtype);
  const bool aligned =
      source.cols % kVec == 0 && IsAligned(source.input.data, source.input.pitch, size) &&
      IsAligned(source.second.data, source.second.pitch, size) &&
      IsAligned(source.sum.data, source.sum.pitch, size) && IsAligned(source.weight.data, 0, 4) &&
      IsAligned(source.bias.data, 0, 4) && IsAligned(target.data.data, target.data.pitch, 1) &&
      IsAligned(target.transposed.data, target.transposed.pitch, 1) &&
      (!target.transposed || source.rows % kVec == 0);
  return {source.dtype, source.producer, aligned};
}

// The scratch memory holds, in order: a norm's moments, the amaxes of groups that are whole rows or
// whole columns, and a count for each strip.
struct ScratchLayout {
  ScratchLayout(const Source& source, Group group)
      : moments(source.is_norm() ? source.rows : 0),
        lines(group == kRowGroup || group == kColumnGroup ? group.Count(source.rows, source.cols)
                                                          : 0),
        strips(CeilDiv(lines, kTile) + 1) {}

  int64_t moments;
  int64_t lines;
  int64_t strips;
};

class CastPlanner {
 public:
  void Plan(const CastJob& job) {
    const Source& source = job.source;
    const Target& target = job.target;
    const Group group = target.layout.group;
    const ScratchLayout scratch(source, group);
    CastTask task{.job = job,
                  .tiles_down = static_cast<uint32_t>(CeilDiv(source.rows, kTile)),
                  .tiles_across = static_cast<uint32_t>(CeilDiv(source.cols, kTile)),
                  .moments = static_cast<Moments*>(job.scratch)};
    task.line_amax = reinterpret_cast<float*>(task.moments + scratch.moments);
    task.strip_counts = reinterpret_cast<uint32_t*>(task.line_amax + scratch.lines);

    const bool whole_rows = source.is_norm() || group == kRowGroup;
    const bool along_rows = !target.transposed && (group.is_tensor() || group.row_shift == 0) &&
                            (!whole_rows || source.cols <= kMaxThreads * kThreadElements);
    if (IsFlat(job)) {
      PlanFlat(task);
    } else if (along_rows) {
      PlanRows(task, whole_rows);
    } else {
      PlanTiles(task);
    }
    if (source.is_norm() && (!along_rows || job.error != nullptr)) {
      task.blocks = static_cast<uint32_t>(CeilDiv(source.rows, kBlockThreads / kWarp));
      Add(before_, task, MomentsKernel(VariantOf(job)), Kernel::kNormMoments);
    }
    if (job.error != nullptr) {
      task.blocks = task.tiles_down * task.tiles_across;
      Add(after_, task, StatisticsKernel(VariantOf(job)), Kernel::kStatistics);
    }
  }

  std::vector<Launch<CastTask>> Finish() && {
    std::ranges::move(casts_, std::back_inserter(before_));
    std::ranges::move(after_, std::back_inserter(before_));
    return std::move(before_);
  }

 private:
  // Adds the amax pass that a dynamic tensor scale needs, and the cast.
  void AddPasses(CastTask task, const void* measure, const void* cast, int threads,
                 bool whole_block) {
    const Target& target = task.job.target;
    const bool two_passes = target.layout.group.is_tensor() && target.is_dynamic();
    if (two_passes) {
      task.measure = true;
      Add(before_, task, measure, Kernel::kAmax, threads, whole_block);
    }
    if (!target.has_payload()) return;
    task.measure = false;
    task.second_pass = two_passes;
    Add(casts_, task, cast, KernelOf(task.job), threads, whole_block);
  }

  void PlanFlat(CastTask task) {
    Source& source = task.job.source;
    source.cols *= std::exchange(source.rows, 1);
    source.input.pitch = task.job.target.data.pitch = 0;
    task.blocks = static_cast<uint32_t>(CeilDiv(source.cols, kBlockThreads * kThreadElements));
    const Variant variant = VariantOf(task.job);
    AddPasses(task, FlatKernel(variant, true), FlatKernel(variant, false), kBlockThreads, false);
  }

  void PlanRows(CastTask task, bool whole_rows) {
    const Source& source = task.job.source;
    const Group group = task.job.target.layout.group;
    const auto needed = static_cast<uint64_t>(CeilDiv(source.cols, kThreadElements));
    const void* kernel = RowsKernel(VariantOf(task.job));
    if (whole_rows && std::cmp_greater(needed, kSharedRowThreads)) {
      task.blocks = static_cast<uint32_t>(source.rows);
      return AddPasses(task, kernel, kernel, static_cast<int>(RoundUp(needed, kWarp)), true);
    }
    const uint64_t fewest = group.spans_cols() ? 1 : (1U << group.col_shift) / kVec;
    // Chunks of one warp leave the fewest threads idle at the end of a row.
    const auto threads = static_cast<int>(std::clamp<uint64_t>(
        std::bit_ceil(needed), fewest, whole_rows ? kSharedRowThreads : Knob("K_CHUNK", 128)));
    task.row_threads_log2 = static_cast<uint8_t>(std::countr_zero(static_cast<uint32_t>(threads)));
    task.chunks = static_cast<uint32_t>(CeilDiv(needed, threads));
    task.blocks =
        static_cast<uint32_t>(CeilDiv(source.rows, kSharedRowThreads / threads) * task.chunks);
    AddPasses(task, kernel, kernel, kSharedRowThreads, false);
  }

  void PlanTiles(CastTask task) {
    const Target& target = task.job.target;
    const Group group = target.layout.group;
    const uint32_t tiles = task.tiles_down * task.tiles_across;
    if (group == kColumnGroup) {
      task.strip_across = std::min(kStripAcross, task.tiles_across);
      task.strip_tiles = task.strip_across * task.tiles_down;
    } else if (group == kRowGroup) {
      task.strip_tiles = task.tiles_across;
    } else if (group.is_tensor() && target.is_dynamic()) {
      task.strip_tiles = tiles;
    }
    task.lag = std::min(tiles, task.strip_tiles + kLagSlack);
    task.blocks = task.strip_tiles != 0 ? 2 * tiles : tiles;
    Add(casts_, task, TilesKernel(VariantOf(task.job)), KernelOf(task.job));
  }

  std::vector<Launch<CastTask>> before_;
  std::vector<Launch<CastTask>> casts_;
  std::vector<Launch<CastTask>> after_;
};

}  // namespace

size_t CastScratchBytes(const Source& source, Group group) {
  const ScratchLayout layout(source, group);
  return layout.moments * sizeof(Moments) + layout.lines * sizeof(float) +
         layout.strips * sizeof(uint32_t);
}

std::vector<Launch<CastTask>> PlanLaunches(std::span<const CastJob> jobs) {
  CastPlanner planner;
  for (const CastJob& job : jobs) planner.Plan(job);
  return std::move(planner).Finish();
}

std::vector<Launch<ConvertTask>> PlanLaunches(std::span<const ConvertJob> jobs) {
  std::vector<Launch<ConvertTask>> launches;
  for (ConvertJob job : jobs) {
    ScaledMatrix& input = job.input;
    if (input.layout.group.is_tensor() && !job.bias && input.col_stride == 1 &&
        input.row_stride == job.cols && job.output.pitch == job.cols) {
      job.cols *= std::exchange(job.rows, 1);
      input.row_stride = job.output.pitch = 0;
    }
    const ConvertTask task{
        .job = job,
        .blocks = static_cast<uint32_t>(
            CeilDiv(job.rows * CeilDiv(job.cols, kVec), kBlockThreads * kVecsPerThread)),
        .aligned = input.col_stride == 1 && job.cols % kVec == 0 &&
                   IsAligned(input.data, input.row_stride, SizeOf(input.dtype)) &&
                   IsAligned(job.output.data, job.output.pitch, SizeOf(job.output_dtype))};
    Add(launches, task, ConvertKernel(input.dtype, job.output_dtype), KernelOf(job));
  }
  return launches;
}

}  // namespace fp8d::cuda
