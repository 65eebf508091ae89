// Picks the kernels for each cast.

#include <algorithm>
#include <bit>
#include <functional>
#include <iterator>
#include <limits>
#include <utility>

#include "kernels/cuda/planning.h"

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

// The last step of the column sums reads only what each band has left.
uint64_t BandBytes(const CastJob& job) {
  const Source& source = job.source;
  const int sums =
      (job.sums ? 1 : 0) + (source.weight_gradient ? 1 : 0) + (source.bias_gradient ? 1 : 0);
  return sums * CeilDiv(source.rows, ColumnSums::kBandRows) * source.cols * sizeof(float);
}

// A target's scratch memory holds the amaxes of groups that are whole rows or whole columns, and
// then a count for each strip.
int64_t CountLines(int64_t rows, int64_t cols, Group group) {
  return group == kRowGroup || group == kColumnGroup ? group.Count(rows, cols) : 0;
}

// For the launch that writes a target's payloads first.
Audit AuditOf(const Target& target) {
  if (target.totals == nullptr || target.recast != Recast::kNever) return {target.tally};
  return {&target.totals->tally, target.totals};
}

// For the guard's launch.
Audit GuardOf(const Target& target) {
  return {.totals = target.totals,
          .stored = target.stored,
          .amax = target.amax,
          .given = {target.tensor_scale, target.history_amax},
          .recast = target.recast,
          .records = target.records,
          .siblings = target.siblings};
}

class CastPlanner {
 public:
  explicit CastPlanner(size_t job_count) : job_count_(job_count) {}

  void Plan(const CastJob& job) {
    IsFlat(job) ? PlanFlat(job) : PlanMatrix(job);
    if (job.error != nullptr) {
      Add(after_, TaskOf(job), StatisticsKernel(VariantOf(job)), Kernel::kStatistics,
          ReadBytes(job.source));
    }
  }

  // Plans nothing unless the job suits the dense tile kernel.
  void PlanSibling(const CastJob& job) {
    if (job.error == nullptr && FitsDenseTiles(job)) AddDenseTiles(TaskOf(job));
  }

  CastLaunches Finish() && {
    for (auto* launches : {&flat_casts_, &flat_recasts_}) {
      std::ranges::move(*launches, std::back_inserter(flat_before_));
    }
    for (auto* launches : {&casts_, &recasts_, &after_}) {
      std::ranges::move(*launches, std::back_inserter(before_));
    }
    return {std::move(flat_before_), std::move(before_)};
  }

 private:
  // With a block for each tile.
  static CastTask TaskOf(const CastJob& job) {
    const auto down = static_cast<uint32_t>(CeilDiv(job.source.rows, kTile));
    const auto across = static_cast<uint32_t>(CeilDiv(job.source.cols, kTile));
    return {.job = job, .blocks = down * across, .tiles_down = down, .tiles_across = across};
  }

  void PlanMatrix(const CastJob& job) {
    const Source& source = job.source;
    const Target& target = job.target;
    const Group group = target.layout.group;
    CastTask task = TaskOf(job);
    if (PlanNormGradient(task)) return;
    const bool sums = job.sums || source.weight_gradient || source.bias_gradient;
    const bool backward = source.is_norm_backward() || source.producer == Producer::kSwiGluBackward;
    const bool training = job.twin || job.wide || sums || backward || source.is_activation();
    const bool only_produces =
        !target && !sums && (source.is_norm() || source.producer == Producer::kSwiGlu);
    const bool whole_rows = source.is_norm() || group == kRowGroup;
    const bool along_rows = (!training || only_produces) && !target.transposed &&
                            (group.is_tensor() || group.row_shift == 0) &&
                            (!whole_rows || source.cols <= kMaxThreads * kThreadElements) &&
                            source.rows < std::numeric_limits<int32_t>::max();
    if (source.has_moments() && !source.knows_moments && (!along_rows || job.error != nullptr)) {
      CastTask moments = task;
      moments.blocks = static_cast<uint32_t>(CeilDiv(source.rows, kBlockThreads / kWarp));
      Add(before_, moments, MomentsKernel(VariantOf(job)), Kernel::kNormMoments, ReadBytes(source),
          kBlockThreads, backward ? Sharing::kAlone : Sharing::kFixedBlock);
    }
    if (along_rows) {
      PlanRows(task, whole_rows);
    } else if (!PlanDenseTiles(task) && !PlanShortColumns(task)) {
      PlanTiles(task, training);
    }
    if (sums) {
      task.blocks = static_cast<uint32_t>(CeilDiv(source.cols, kWarp));
      Add(after_, task, ColumnSumsKernel(), Kernel::kColumnSums, BandBytes(job), kWarp,
          Sharing::kAlone);
    }
  }

  // Adds the cast, and the guard's launch if it has one. `kernel` gives each pass's functions.
  void AddCast(CastTask task, auto kernel, int threads, Sharing sharing) {
    Target& target = task.job.target;
    task.audit = AuditOf(target);
    Add(casts_, task, kernel(Pass::kCast), KernelOf(task.job), WorkOf(task.job).bytes, threads,
        sharing);
    if (target.recast == Recast::kNever) return;
    task.audit = GuardOf(target);
    task.second_pass = true;
    target.tensor_scale = 0;
    target.stored = nullptr;
    Add(recasts_, task, kernel(Pass::kRecast), Kernel::kRecast, 0, threads, sharing);
  }

  static auto Always(Functions functions) {
    return [functions](Pass) { return functions; };
  }

  // The same after the amax pass that a dynamic tensor scale needs.
  void AddPasses(CastTask task, auto kernel, int threads, Sharing sharing) {
    const Target& target = task.job.target;
    const bool two_passes = target.layout.group.is_tensor() && NeedsMeasuring(target);
    if (two_passes) {
      task.measure = true;
      if (!target.has_payload()) task.audit = {target.tally};
      Add(before_, task, kernel(Pass::kMeasure), Kernel::kAmax, ReadBytes(task.job.source), threads,
          sharing);
      if (!target.has_payload()) return;
    }
    task.measure = false;
    task.second_pass = two_passes;
    AddCast(task, kernel, threads, target ? sharing : Sharing::kAlone);
  }

  static std::pair<FlatTask, Variant> FlatTaskOf(const CastJob& job) {
    const Source& source = job.source;
    const Target& target = job.target;
    FlatTask task{source.input.data, source.rows * source.cols, target.data.data,
                  target.scale,      target.scale_inv,          target.tally,
                  target.rule,       target.tensor_scale,       target.stored};
    task.blocks = static_cast<uint32_t>(CeilDiv(task.count, kBlockThreads * kThreadElements));
    return {task,
            {source.dtype, Producer::kNone,
             IsAligned(task.input, 0, SizeOf(source.dtype)) && IsAligned(task.data, 0, 1)}};
  }

  void AddFlatAmax(const CastJob& job, Audit audit) {
    auto [task, variant] = FlatTaskOf(job);
    task.audit = audit;
    Add(flat_before_, task, FlatKernel(variant, Pass::kMeasure), Kernel::kAmax,
        ReadBytes(job.source));
  }

  void PlanFlat(const CastJob& job) {
    const Target& target = job.target;
    auto [task, variant] = FlatTaskOf(job);
    if (target.is_dynamic()) {
      AddFlatAmax(job, {target.data ? nullptr : target.tally});
      if (!target.data) return;
      task.second_pass = true;
    }
    task.audit = AuditOf(target);
    Add(flat_casts_, task, job.over_bus ? FlatBusKernel(variant) : FlatKernel(variant, Pass::kCast),
        Kernel::kCast, WorkOf(job).bytes);
    if (target.recast == Recast::kNever) return;
    task.audit = GuardOf(target);
    task.second_pass = true;
    task.tensor_scale = 0;
    task.stored = nullptr;
    Add(flat_recasts_, task, FlatKernel(variant, Pass::kRecast), Kernel::kRecast, 0);
  }

  bool MayBeDense(const CastJob& job) const {
    const DType dtype = job.source.dtype;
    const auto matches = [&](ColumnVector vector) { return !vector || vector.dtype == dtype; };
    return job_count_ == 1 && dtype != DType::kFp16 && matches(job.source.weight) &&
           matches(job.source.bias) && (!job.wide || job.wide_dtype == dtype) &&
           job.target.group_scales == nullptr && VariantOf(job).aligned;
  }

  bool PlanDenseRows(CastTask task) {
    const Source& source = task.job.source;
    const bool small =
        source.rows * source.cols <= kSmallElements && source.cols <= kMaxThreads * kVec;
    const int64_t per_thread = small ? kVec : kThreadElements;
    const int64_t threads = source.cols / per_thread;
    if (!MayBeDense(task.job) || source.cols % (kWarp * per_thread) != 0 || threads > kMaxThreads ||
        (!small && threads < 2 * kWarp)) {  // An SM holds too few blocks of one warp.
      return false;
    }
    const auto kernel = std::bind_front(DenseRowsKernel, std::cref(task.job), small);
    if (kernel(Pass::kCast).lone == nullptr) return false;
    task.blocks = static_cast<uint32_t>(source.rows);
    AddPasses(task, kernel, static_cast<int>(threads), Sharing::kAlone);
    return true;
  }

  static int HalvesOf(const Source& source) {
    return source.producer == Producer::kSwiGluBackward ? 2 : 1;
  }

  bool FitsDenseTiles(const CastJob& job) const {
    const Source& source = job.source;
    return MayBeDense(job) && source.dtype == DType::kBf16 && job.target.has_payload() &&
           job.target.layout.group.is_tensor() && !job.twin && !job.wide && !job.sums &&
           source.cols % (HalvesOf(source) * kTile) == 0;
  }

  void AddDenseTiles(CastTask task) {
    const CastJob& job = task.job;
    task.tiles_across /= HalvesOf(job.source);
    task.blocks /= HalvesOf(job.source);
    AddPasses(task, std::bind_front(DenseTilesKernel, job.source.producer, job.target.rule.format),
              kBlockThreads, Sharing::kAlone);
  }

  bool PlanDenseTiles(const CastTask& task) {
    const CastJob& job = task.job;
    const Source& source = job.source;
    const bool needs_tiles = job.target.transposed || HalvesOf(source) == 2;
    const bool has_variant = !source.is_activation() && !source.is_norm_backward() &&
                             !(source.is_norm() && source.second);
    // A small tensor gains more from measuring within the launch of its cast.
    const bool small = job.target.is_dynamic() && ElementsOf(source) <= kSmallElements;
    if (!needs_tiles || !has_variant || small || !FitsDenseTiles(job)) return false;
    AddDenseTiles(task);
    return true;
  }

  // A small tensor has too few tiles to occupy the SMs.
  bool PlanShortColumns(CastTask task) {
    const CastJob& job = task.job;
    const Source& source = job.source;
    if (job.target.layout.group != k128x1Group || ElementsOf(source) > kSmallElements ||
        source.dtype != DType::kBf16 || source.producer != Producer::kNone || !MayBeDense(job) ||
        !job.target.data || job.target.transposed || job.twin || job.wide || job.sums ||
        source.rows % kTile != 0 || source.cols % kWarp != 0) {
      return false;
    }
    task.tiles_across = static_cast<uint32_t>(source.cols / kWarp);
    task.blocks = task.tiles_down * task.tiles_across;
    AddCast(task, Always(ShortColumnsKernel()), kTile * kWarp / kVec, Sharing::kAlone);
    return true;
  }

  bool PlanNormGradient(CastTask task) {
    const CastJob& job = task.job;
    const Source& source = job.source;
    const auto row_threads = static_cast<uint32_t>(source.cols / kVec);
    if (source.producer != Producer::kRmsNormBackward || job.target || job.sums ||
        source.bias_gradient || source.dtype == DType::kFp16 ||
        (job.wide && job.wide_dtype != source.dtype) || source.cols % (kWarp * kVec) != 0 ||
        source.cols > kMaxThreads * kVec || !VariantOf(job).aligned) {
      return false;
    }
    const uint32_t rows_at_once = std::bit_floor(std::max(kNormGradientThreads / row_threads, 1U));
    task.blocks = static_cast<uint32_t>(CeilDiv(source.rows, ColumnSums::kNormBandRows));
    task.tiles_down = task.blocks;
    Add(casts_, task, NormGradientKernel(source.dtype), KernelOf(job), WorkOf(job).bytes,
        static_cast<int>(row_threads * rows_at_once), Sharing::kAlone);
    if (!source.weight_gradient) return true;
    task.blocks = static_cast<uint32_t>(source.cols / kSumColumns);
    Add(after_, task, NormWeightSumsKernel(), Kernel::kColumnSums,
        task.tiles_down * source.cols * sizeof(float), kBlockThreads, Sharing::kAlone);
    return true;
  }

  void PlanRows(CastTask task, bool whole_rows) {
    const Source& source = task.job.source;
    const Variant variant = VariantOf(task.job);
    task.col_share = 1 / static_cast<float>(source.cols);
    if (PlanDenseRows(task)) return;
    const auto kernel = Always(RowsKernel(variant));
    const int64_t needed = CeilDiv(source.cols, kThreadElements);
    if (whole_rows && needed > kWarp) {
      task.blocks = static_cast<uint32_t>(source.rows);
      return AddPasses(task, kernel, static_cast<int>(RoundUp(needed, kWarp)),
                       Sharing::kWholeBlock);
    }
    const bool runs = !variant.aligned || !task.job.target.layout.group.spans_cols();
    const auto threads = static_cast<uint32_t>(
        std::clamp<uint64_t>(std::bit_ceil<uint64_t>(needed), runs ? kRunThreads : 1, kWarp));
    task.row_threads_log2 = static_cast<uint8_t>(std::countr_zero(threads));
    task.chunks = static_cast<uint32_t>(CeilDiv(needed, threads));
    task.blocks = static_cast<uint32_t>(CeilDiv(source.rows * task.chunks, kNarrowBlock / threads));
    AddPasses(task, kernel, kNarrowBlock, Sharing::kFixedBlock);
  }

  void PlanTiles(CastTask task, bool training) {
    const CastJob& job = task.job;
    const uint32_t tiles = task.blocks;
    const CastJob amax{.source = job.source,
                       .target = {.rule = job.target.rule, .tally = job.target.tally}};
    if (!training && job.target.layout.group.is_tensor() && NeedsMeasuring(job.target) &&
        IsFlat(amax) && ElementsOf(job.source) > kSmallElements) {
      // The flat kernel reads faster than tiles do, by more than its launch costs.
      AddFlatAmax(amax, {});
      task.second_pass = true;
    } else if (NeedsMeasuring(job.target) || NeedsMeasuring(job.twin)) {
      const Target& measured = NeedsMeasuring(job.target) ? job.target : job.twin;
      const Group group = measured.layout.group;
      if (group.is_tensor() || (NeedsMeasuring(job.target) && NeedsMeasuring(job.twin))) {
        task.strip_tiles = tiles;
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
    AddCast(task, Always(training ? TrainingTilesKernel(variant) : TilesKernel(variant)),
            kBlockThreads, training ? Sharing::kAlone : Sharing::kFixedBlock);
  }

  const size_t job_count_;
  std::vector<Launch<FlatTask>> flat_before_;
  std::vector<Launch<FlatTask>> flat_casts_;
  std::vector<Launch<FlatTask>> flat_recasts_;
  std::vector<Launch<CastTask>> before_;
  std::vector<Launch<CastTask>> casts_;
  std::vector<Launch<CastTask>> recasts_;
  std::vector<Launch<CastTask>> after_;
};

}  // namespace

size_t CastScratchBytes(int64_t rows, int64_t cols, Group group) {
  const int64_t lines = CountLines(rows, cols, group);
  return lines * sizeof(float) + (CeilDiv(lines, kTile) + 1) * sizeof(uint32_t);
}

CastLaunches PlanLaunches(std::span<const CastJob> jobs) {
  CastPlanner planner(jobs.size());
  for (const CastJob& job : jobs) planner.Plan(job);
  return std::move(planner).Finish();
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
              aligned(source.third, source.dtype) && aligned(source.addend, source.dtype) &&
              aligned(source.sum, source.dtype) && aligned(job.wide, job.wide_dtype) &&
              IsAligned(source.weight.data, 0, 4) && IsAligned(source.bias.data, 0, 4) &&
              payloads_aligned(job.target) && payloads_aligned(job.twin) &&
              (source.producer != Producer::kSwiGluBackward || source.cols % (2 * kVec) == 0)};
}

std::vector<Launch<CastTask>> LaunchesAsSibling(const CastJob& job) {
  CastPlanner planner(1);
  planner.PlanSibling(job);
  return std::move(planner).Finish().others;
}

}  // namespace fp8d::cuda
