#include "kernels/cuda/launches.h"

#include <algorithm>
#include <bit>
#include <iterator>
#include <limits>
#include <utility>

namespace fp8d::cuda {
namespace {

// The block of the rows kernel where a warp, or less, takes a row or a chunk of one.
constexpr int kNarrowBlock = 128;
// The width of a column strip, in tiles: enough for DRAM to stream, and small beside the L2.
constexpr uint32_t kStripAcross = 2;
// How far measuring runs ahead of what casting needs, in tiles: about those on the GPU at once.
constexpr uint32_t kLagSlack = 256;
// Up to this size, a lone tensor's time is one thread's time, so each thread takes a single vector.
constexpr int64_t kSmallElements = 1 << 20;
// What a first pass over a whole tensor leaves in the L2 for the second.
constexpr int64_t kKeptBytes = 16 << 20;

template <typename Task>
void Add(std::vector<Launch<Task>>& launches, const Task& task, Functions functions, Kernel label,
         int threads = kBlockThreads, Sharing sharing = Sharing::kFixedBlock) {
  auto same = std::ranges::find_if(launches, [&](const Launch<Task>& launch) {
    return launch.functions.batch == functions.batch && launch.label == label &&
           launch.sharing == sharing && sharing != Sharing::kAlone;
  });
  if (same == launches.end()) same = launches.insert(same, {functions, label, threads, sharing});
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
  const auto aligned = [](const auto& matrix, DType dtype) {
    return IsAligned(matrix.data, matrix.pitch, SizeOf(dtype));
  };
  const auto payloads_aligned = [&](const Target& target) {
    return aligned(target.data, DType::kE4M3) && aligned(target.transposed, DType::kE4M3);
  };
  return {source.dtype, source.producer,
          aligned(source.input, source.dtype) && aligned(source.second, source.dtype) &&
              aligned(source.addend, source.dtype) && aligned(source.sum, source.dtype) &&
              aligned(job.wide, job.wide_dtype) && IsAligned(source.weight.data, 0, 4) &&
              IsAligned(source.bias.data, 0, 4) && payloads_aligned(job.target) &&
              payloads_aligned(job.twin) &&
              (source.producer != Producer::kSwiGluBackward || source.cols % (2 * kVec) == 0)};
}

// A target's scratch memory holds the amaxes of groups that are whole rows or whole columns, and
// then a count for each strip.
int64_t CountLines(int64_t rows, int64_t cols, Group group) {
  return group == kRowGroup || group == kColumnGroup ? group.Count(rows, cols) : 0;
}

// The first of a pass's blocks whose input the L2 should keep.
uint32_t KeepFrom(const Source& source, uint32_t blocks) {
  const int64_t bytes = source.rows * source.cols * SizeOf(source.dtype) * (source.second ? 2 : 1);
  return static_cast<uint32_t>(blocks - std::min<int64_t>(blocks, kKeptBytes * blocks / bytes));
}

class CastPlanner {
 public:
  explicit CastPlanner(size_t job_count) : job_count_(job_count) {}

  void Plan(const CastJob& job) {
    const Source& source = job.source;
    const Target& target = job.target;
    const Group group = target.layout.group;
    CastTask task{.job = job,
                  .tiles_down = static_cast<uint32_t>(CeilDiv(source.rows, kTile)),
                  .tiles_across = static_cast<uint32_t>(CeilDiv(source.cols, kTile))};
    const bool sums = job.sums || source.weight_gradient || source.bias_gradient;
    const bool backward = source.is_norm_backward() || source.producer == Producer::kSwiGluBackward;
    const bool training = job.twin || job.wide || sums || backward;
    const bool only_produces = !target && !sums && !backward && source.producer != Producer::kNone;
    const bool whole_rows = source.is_norm() || group == kRowGroup;
    const bool along_rows = (!training || only_produces) && !target.transposed &&
                            (group.is_tensor() || group.row_shift == 0) &&
                            (!whole_rows || source.cols <= kMaxThreads * kThreadElements) &&
                            source.rows < std::numeric_limits<int32_t>::max();
    if (IsFlat(job)) {
      PlanFlat(task);
    } else if (along_rows) {
      PlanRows(task, whole_rows);
    } else {
      PlanTiles(task, training);
    }
    if (source.has_moments() && (!along_rows || job.error != nullptr)) {
      task.blocks = static_cast<uint32_t>(CeilDiv(source.rows, kBlockThreads / kWarp));
      Add(before_, task, MomentsKernel(VariantOf(job)), Kernel::kNormMoments, kBlockThreads,
          backward ? Sharing::kAlone : Sharing::kFixedBlock);
    }
    if (sums) {
      task.blocks = static_cast<uint32_t>(CeilDiv(source.cols, kWarp));
      Add(after_, task, ColumnSumsKernel(), Kernel::kColumnSums, kWarp, Sharing::kAlone);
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
  void AddPasses(CastTask task, Functions measure, Functions cast, int threads, Sharing sharing) {
    const Target& target = task.job.target;
    const bool two_passes = target.layout.group.is_tensor() && NeedsMeasuring(target);
    if (two_passes) {
      task.measure = true;
      task.keep_from = KeepFrom(task.job.source, task.blocks);
      Add(before_, task, measure, Kernel::kAmax, threads, sharing);
      before_.front().tasks.reserve(job_count_);  // Most batches are all of one kind.
      if (!target.has_payload()) return;
    }
    task.measure = false;
    task.second_pass = two_passes;
    Add(casts_, task, cast, KernelOf(task.job), threads, target ? sharing : Sharing::kAlone);
    casts_.front().tasks.reserve(job_count_);
  }

  void PlanFlat(CastTask task) {
    Source& source = task.job.source;
    source.cols *= std::exchange(source.rows, 1);
    source.input.pitch = task.job.target.data.pitch = 0;
    task.blocks = static_cast<uint32_t>(CeilDiv(source.cols, kBlockThreads * kThreadElements));
    const Variant variant = VariantOf(task.job);
    AddPasses(task, FlatKernel(variant, true), FlatKernel(variant, false), kBlockThreads,
              Sharing::kFixedBlock);
  }

  void PlanRows(CastTask task, bool whole_rows) {
    const Source& source = task.job.source;
    const Variant variant = VariantOf(task.job);
    const bool small = job_count_ == 1 && variant.aligned &&
                       source.rows * source.cols <= kSmallElements &&
                       source.cols <= kMaxThreads * kVec;
    const Functions kernel = small ? SmallRowsKernel(variant) : RowsKernel(variant);
    const int64_t needed = CeilDiv(source.cols, small ? kVec : kThreadElements);
    if (whole_rows && needed > kWarp) {
      task.blocks = static_cast<uint32_t>(source.rows);
      return AddPasses(task, kernel, kernel, static_cast<int>(RoundUp(needed, kWarp)),
                       Sharing::kWholeBlock);
    }
    const bool runs = !variant.aligned || !task.job.target.layout.group.spans_cols();
    const auto threads = static_cast<uint32_t>(
        std::clamp<uint64_t>(std::bit_ceil<uint64_t>(needed), runs ? kRunThreads : 1, kWarp));
    task.row_threads_log2 = static_cast<uint8_t>(std::countr_zero(threads));
    task.chunks = static_cast<uint32_t>(CeilDiv(needed, threads));
    task.blocks = static_cast<uint32_t>(CeilDiv(source.rows * task.chunks, kNarrowBlock / threads));
    AddPasses(task, kernel, kernel, kNarrowBlock, Sharing::kFixedBlock);
  }

  void PlanTiles(CastTask task, bool training) {
    const CastJob& job = task.job;
    const uint32_t tiles = task.blocks = task.tiles_down * task.tiles_across;
    if (NeedsMeasuring(job.target) || NeedsMeasuring(job.twin)) {
      const Target& measured = NeedsMeasuring(job.target) ? job.target : job.twin;
      const Group group = measured.layout.group;
      if (group.is_tensor() || (NeedsMeasuring(job.target) && NeedsMeasuring(job.twin))) {
        task.strip_tiles = tiles;
        task.keep_from = KeepFrom(job.source, tiles);
      } else if (group == kColumnGroup) {
        task.strip_across = std::min(kStripAcross, task.tiles_across);
        task.strip_tiles = task.strip_across * task.tiles_down;
      } else {
        task.strip_tiles = task.tiles_across;
      }
      task.strip_counts = static_cast<uint32_t*>(measured.scratch) +
                          CountLines(job.source.rows, job.source.cols, group);
      task.lag = std::min(tiles, task.strip_tiles + kLagSlack);
      task.blocks = 2 * tiles;
    }
    const Variant variant = VariantOf(job);
    Add(casts_, task, training ? TrainingTilesKernel(variant) : TilesKernel(variant), KernelOf(job),
        kBlockThreads, training ? Sharing::kAlone : Sharing::kFixedBlock);
  }

  const size_t job_count_;
  std::vector<Launch<CastTask>> before_;
  std::vector<Launch<CastTask>> casts_;
  std::vector<Launch<CastTask>> after_;
};

}  // namespace

size_t CastScratchBytes(int64_t rows, int64_t cols, Group group) {
  const int64_t lines = CountLines(rows, cols, group);
  return lines * sizeof(float) + (CeilDiv(lines, kTile) + 1) * sizeof(uint32_t);
}

std::vector<Launch<CastTask>> PlanLaunches(std::span<const CastJob> jobs) {
  CastPlanner planner(jobs.size());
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
    const bool small = jobs.size() == 1 && job.rows * job.cols <= kSmallElements;
    const int64_t chunks = CeilDiv(job.cols, kWarp * (small ? kVec : kThreadElements));
    const ConvertTask task{
        .job = job,
        .blocks = static_cast<uint32_t>(CeilDiv(job.rows * chunks, kBlockThreads / kWarp)),
        .chunks = static_cast<uint32_t>(chunks),
        .aligned = input.col_stride == 1 &&
                   IsAligned(input.data, input.row_stride, SizeOf(input.dtype)) &&
                   IsAligned(job.output.data, job.output.pitch, SizeOf(job.output_dtype))};
    Add(launches, task, ConvertKernel(input.dtype, job.output_dtype, small), KernelOf(job));
  }
  return launches;
}

}  // namespace fp8d::cuda
