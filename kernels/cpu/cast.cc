// A matrix is cut into cells that threads take one at a time. Where a cell holds whole groups, it
// is measured and then cast while it is still in the cache. Groups that span all rows take a pass
// of their own over the matrix first.

#include "kernels/cpu/cast.h"

#include <algorithm>
#include <atomic>
#include <functional>
#include <utility>
#include <vector>

#include "kernels/cpu/source.h"
#include "kernels/cpu/transpose.h"

namespace fp8d::cpu {
namespace {

constexpr int64_t kMaxKeptElements = 128 * kSpan / 2;

void AtomicMax(float& amax, float value) {
  const std::atomic_ref shared(amax);
  float seen = shared.load(std::memory_order_relaxed);
  while (seen < value && !shared.compare_exchange_weak(seen, value, std::memory_order_relaxed)) {
  }
}

template <typename T>
void AtomicAdd(T& total, T value) {
  if (value != 0) std::atomic_ref(total).fetch_add(value, std::memory_order_relaxed);
}

struct Cell {
  int64_t row, row_end, col, col_end;
  // The values from (row, col) on, if they have been produced already.
  Rows<const float> kept;

  const float* KeptAt(int64_t at_row, int64_t at_col) const {
    return kept ? kept.data + (at_row - row) * kept.pitch + (at_col - col) : nullptr;
  }
};

class Caster {
 public:
  Caster(const Context& context, const CastJob& job, const Target& target)
      : context_(context),
        job_(job),
        target_(target),
        group_(target_.layout.group),
        layout_(ScaleLayout::RowMajor(group_, job.source.cols)),
        amax_(static_cast<float*>(target.scratch)),
        scales_(amax_ + group_.Count(job.source.rows, job.source.cols)),
        reader_(context, job.source) {
    const bool whole_rows = group_ == kRowGroup;
    const bool tall = target_.transposed || (group_.row_shift != 0 && !group_.is_tensor());
    cell_cols_ =
        whole_rows ? job.source.cols : std::min(job.source.cols, tall ? kSpan / 2 : kCellElements);
    cell_rows_ = RoundUp(CeilDiv(kCellElements, cell_cols_), tall ? 128 : 1);
  }

  void Run(PassTimer timed) {
    const Cell whole{0, job_.source.rows, 0, job_.source.cols};
    const uint64_t read = ReadBytes(job_.source);
    if (group_.spans_rows()) {
      if (target_.is_dynamic() || !group_.is_tensor()) {
        timed(Kernel::kAmax, {read}, [&] { ForEachCell([&](Cell cell) { Measure(cell); }); });
      }
      SetScales(whole);
    }
    if (!target_.has_payload()) return;
    timed(KernelOf(job_), {read + PayloadBytes(job_.source, target_)}, [&] {
      ForEachCell([&](Cell cell) {
        if (HasWholeRuns()) return CastRuns(cell);
        if (!group_.spans_rows()) {
          cell.kept = Keep(cell);
          Measure(cell);
          SetScales(cell);
        }
        Cast(cell);
      });
    });
    if (target_.recast != Recast::kNever) Guard(timed);
    if (target_.totals != nullptr) AddToTotals();
    if (job_.error != nullptr && !is_twin()) {
      timed(Kernel::kStatistics, {read}, [&] { ForEachCell([&](Cell cell) { SumError(cell); }); });
    }
  }

 private:
  void Guard(PassTimer timed) {
    Tally& tally = *target_.tally;
    amax_[0] = tally.amax;
    if (target_.amax != nullptr) *target_.amax = tally.amax;
    if (!target_.needs_recast()) return;
    dynamic_ = true;
    SetScales({0, 1, 0, 1});
    tally = {.recasts = target_.delayed().scale != 0 ? 1U : 0U};
    timed(Kernel::kRecast, {}, [&] { ForEachCell([&](Cell cell) { Cast(cell); }); });
  }

  void AddToTotals() const {
    const Tally& tally = *target_.tally;
    Tally& total = target_.totals->tally;
    if (target_.records) AtomicMax(total.amax, tally.amax);
    for (Totals* sibling : target_.siblings.each) {
      if (target_.records && sibling != nullptr) AtomicMax(sibling->tally.amax, tally.amax);
    }
    AtomicAdd(total.recasts, tally.recasts);
    AtomicAdd(total.nonfinite, tally.nonfinite);
    AtomicAdd(total.clipped, tally.clipped);
    AtomicAdd(target_.totals->elements, ElementsOf(job_.source));
  }

  template <typename Body>
  void ForEachCell(const Body& body) const {
    const auto [rows, cols] = std::pair(job_.source.rows, job_.source.cols);
    const int64_t across = CeilDiv(cols, cell_cols_);
    ParallelFor(context_, CeilDiv(rows, cell_rows_) * across, rows * cols, [&](int64_t i) {
      const int64_t row = i / across * cell_rows_;
      const int64_t col = i % across * cell_cols_;
      body({row, std::min(rows, row + cell_rows_), col, std::min(cols, col + cell_cols_)});
    });
  }

  // Runs a producer once for a cell that is read twice, unless the cell would not fit the cache.
  Rows<const float> Keep(Cell cell) const {
    const auto [rows, cols] = std::pair(cell.row_end - cell.row, cell.col_end - cell.col);
    if (job_.source.producer == Producer::kNone || rows * cols > kMaxKeptElements) return {};
    thread_local std::vector<float> kept(kMaxKeptElements);
    for (int64_t row = 0; row < rows; ++row) {
      for (int64_t col = 0; col < cols; col += kSpan) {
        reader_.Read(cell.row + row, cell.col + col, std::min(kSpan, cols - col),
                     &kept[row * cols + col]);
      }
    }
    return {kept.data(), cols};
  }

  // Calls body(row, col, values, count) for each run of a cell's values that shares a scale, or
  // for whole spans if each column has its own. The values are fp32 then, and with `widens`.
  template <typename Body>
  void ForEachRun(Cell cell, const Body& body, bool widens = false) const {
    const int64_t run = per_column() ? kSpan : std::min(kSpan, int64_t{1} << group_.col_shift);
    // The processor's own prefetcher does not follow short pieces of rows that lie far apart.
    const int64_t width = cell.col_end - cell.col;
    const bool prefetches = width < std::min(kSpan, job_.source.cols);
    const int64_t ahead = CeilDiv(kSpan, width);
    float floats[kSpan];
    for (int64_t row = cell.row; row < cell.row_end; ++row) {
      for (int64_t col = cell.col; col < cell.col_end; col += kSpan) {
        const int64_t count = std::min(kSpan, cell.col_end - col);
        if (prefetches && row + ahead < cell.row_end) reader_.Prefetch(row + ahead, col, count);
        SpanValues values = floats;
        if (cell.kept) {
          values = cell.KeptAt(row, col);
        } else if (widens || per_column()) {
          reader_.Read(row, col, count, floats);
        } else {
          values = reader_.Peek(row, col, count, floats);
        }
        for (int64_t i = 0; i < count; i += run) {
          body(row, col + i, values + i, std::min(run, count - i));
        }
      }
    }
  }

  bool is_twin() const { return &target_ == &job_.twin; }
  bool per_column() const { return group_.col_shift == 0; }

  void Measure(Cell cell) const {
    // Cells share the groups that span all rows, so those are measured apart and merged once.
    float own[kSpan];
    const int64_t own_count = group_.spans_rows() ? group_.CountAcross(cell.col_end - cell.col) : 0;
    std::fill_n(own, own_count, 0.0f);
    uint64_t nonfinite = 0;
    ForEachRun(cell, [&](int64_t row, int64_t col, SpanValues values, int64_t count) {
      float* amax = own_count > 0 ? own : amax_ + layout_.Index(row, col);
      if (per_column()) return context_.loops->measure_each(values.floats(), count, amax);
      const SpanTally found = context_.loops->measure(values, count);
      *amax = std::max(*amax, found.amax);
      nonfinite += found.nonfinite;
    });
    for (int64_t i = 0; i < own_count; ++i)
      AtomicMax(amax_[layout_.Index(0, cell.col + i)], own[i]);
    if (!target_.has_payload()) {
      AtomicMax(target_.tally->amax, own[0]);
      AtomicAdd(target_.tally->nonfinite, nonfinite);
    }
  }

  void SetScales(Cell cell) const {
    for (int64_t row = cell.row; row < cell.row_end; row += int64_t{1} << group_.row_shift) {
      for (int64_t col = cell.col; col < cell.col_end; col += int64_t{1} << group_.col_shift) {
        const int64_t index = target_.layout.Index(row, col);
        const float amax = amax_[layout_.Index(row, col)];
        float scale = target_.delayed().scale;
        if (target_.group_scales != nullptr) scale = target_.group_scales[index];
        if (dynamic_) scale = ScaleFromAmax(amax, target_.rule);
        scales_[layout_.Index(row, col)] = scale;
        WriteEntries(row, col, 1);
      }
    }
  }

  // Of `count` groups along a row. Table by table, so that the loops vectorize.
  void WriteEntries(int64_t row, int64_t col, int64_t count) const {
    const auto write = [&, stride = target_.layout.across_stride](auto* table, const float* from,
                                                                  auto entry) {
      if (table == nullptr) return;
      table += target_.layout.Index(row, col);
      from += layout_.Index(row, col);
      for (int64_t i = 0, end = count; i < end; ++i) table[i * stride] = entry(from[i]);
    };
    write(target_.scale, scales_, std::identity());
    write(target_.scale_inv, scales_, InverseScale);
    write(target_.e8m0, scales_, E8m0FromScale);
    write(target_.amax, amax_, std::identity());
  }

  bool HasWholeRuns() const {
    return (group_ == k1x128Group || group_ == kMxGroup) && dynamic_ && !target_.transposed &&
           job_.source.cols % (1 << group_.col_shift) == 0;
  }

  // Groups that are short runs would each cost more in calls than in work.
  void CastRuns(Cell cell) const {
    float floats[kSpan];
    uint64_t nonfinite = 0;
    for (int64_t row = cell.row; row < cell.row_end; ++row) {
      for (int64_t col = cell.col; col < cell.col_end; col += kSpan) {
        const int64_t count = std::min(kSpan, cell.col_end - col);
        const int64_t first = layout_.Index(row, col);
        nonfinite += context_.loops->cast_runs(
            reader_.Peek(row, col, count, floats), count, 1 << group_.col_shift, target_.rule,
            amax_ + first, scales_ + first, target_.data.data + row * target_.data.pitch + col);
        WriteEntries(row, col, count >> group_.col_shift);
      }
    }
    if (!is_twin()) AtomicAdd(target_.tally->nonfinite, nonfinite);
  }

  // Casts a cell to `to`, which points at the place of its first element.
  void CastInto(Cell cell, Rows<uint8_t> to) const {
    Tally tally{};
    const Format format = target_.rule.format;
    ForEachRun(cell, [&](int64_t row, int64_t col, SpanValues values, int64_t count) {
      const float* scales = scales_ + layout_.Index(row, col);
      uint8_t* bytes = to.data + (row - cell.row) * to.pitch + (col - cell.col);
      const SpanTally found =
          per_column() ? context_.loops->cast_each(values.floats(), count, scales, format, bytes)
                       : context_.loops->cast(values, count, *scales, format, bytes);
      tally.amax = std::max(tally.amax, found.amax);
      tally.nonfinite += found.nonfinite;
      tally.clipped += found.clipped;
    });
    if (group_.is_tensor()) AtomicMax(target_.tally->amax, tally.amax);
    if (!is_twin()) AtomicAdd(target_.tally->nonfinite, tally.nonfinite);
    AtomicAdd(target_.tally->clipped, tally.clipped);
  }

  void Cast(Cell cell) const {
    const auto [data, transposed] = std::pair(target_.data, target_.transposed);
    if (!transposed) {
      return CastInto(cell, {data.data + cell.row * data.pitch + cell.col, data.pitch});
    }
    constexpr int64_t kBandRows = kTransposedRows;
    constexpr int64_t kBandCols = 256;
    uint8_t band[kBandRows][kBandCols];
    for (int64_t row = cell.row; row < cell.row_end; row += kBandRows) {
      for (int64_t col = cell.col; col < cell.col_end; col += kBandCols) {
        const int64_t rows = std::min(kBandRows, cell.row_end - row);
        const int64_t cols = std::min(kBandCols, cell.col_end - col);
        const Rows<const float> kept{cell.KeptAt(row, col), cell.kept.pitch};
        CastInto({row, row + rows, col, col + cols, kept}, {band[0], kBandCols});
        for (int64_t r = 0; data && r < rows; ++r) {
          std::copy_n(band[r], cols, data.data + (row + r) * data.pitch + col);
        }
        Transpose({band[0], kBandCols}, rows, cols,
                  {transposed.data + col * transposed.pitch + row, transposed.pitch});
      }
    }
  }

  void SumError(Cell cell) const {
    ErrorSums sums{};
    ForEachRun(
        cell,
        [&](int64_t row, int64_t col, SpanValues values, int64_t count) {
          const float* scales = scales_ + layout_.Index(row, col);
          for (int64_t i = 0; i < count; ++i) {
            sums.Add(values.floats()[i], scales[per_column() ? i : 0], target_.rule.format);
          }
        },
        /*widens=*/true);
    AtomicAdd(job_.error->signal, sums.signal);
    AtomicAdd(job_.error->noise, sums.noise);
    AtomicAdd(job_.error->flushed, sums.flushed);
    AtomicAdd(job_.error->count, sums.count);
  }

  const Context& context_;
  const CastJob& job_;
  const Target& target_;
  const Group group_;
  const ScaleLayout layout_;  // Of the two tables below.
  float* const amax_;
  float* const scales_;
  const SourceReader reader_;
  bool dynamic_ = target_.is_dynamic();
  int64_t cell_rows_;
  int64_t cell_cols_;
};

}  // namespace

size_t CastScratchBytes(int64_t rows, int64_t cols, Group group) {
  return 2 * sizeof(float) * group.Count(rows, cols);
}

void Cast(const Context& context, CastJob job, PassTimer timed) {
  if (IsFlat(job)) job.source.cols *= std::exchange(job.source.rows, 1);
  const SourceReader reader(context, job.source);
  const uint64_t read = ReadBytes(job.source);
  if (job.source.has_moments()) {
    timed(Kernel::kNormMoments, {read + SumBytes(job.source)}, [&] { reader.FindMoments(); });
  }
  if (job.target) Caster(context, job, job.target).Run(timed);
  if (job.twin) Caster(context, job, job.twin).Run(timed);
  if (job.wide) {
    timed(job.source.producer == Producer::kNone ? Kernel::kConvert : KernelOf(job),
          {read + WideBytes(job)}, [&] { reader.WriteTo(job.wide, job.wide_dtype); });
  }
  if (job.sums || job.source.weight_gradient || job.source.bias_gradient) {
    timed(Kernel::kColumnSums, {read}, [&] { reader.SumColumns(job.sums); });
  }
}

}  // namespace fp8d::cpu
