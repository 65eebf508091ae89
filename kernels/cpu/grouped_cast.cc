// Casts by expert, a tile at a time.

#include <algorithm>
#include <atomic>
#include <cstring>
#include <vector>

#include "kernels/cpu/grouped.h"
#include "kernels/cpu/transpose.h"

namespace fp8d::cpu {
namespace {

// What lies outside the matrix is zero.
struct Tile {
  Tile(const GroupedSource& source, int64_t band_number, int64_t across_number)
      : band(band_number),
        across(across_number),
        rows(source.BandAt(static_cast<uint32_t>(band))),
        col(across * kBand),
        cols(static_cast<int>(std::min<int64_t>(kBand, source.cols - col))) {}

  const int64_t band;
  const int64_t across;
  const BandRows rows;
  const int64_t col;
  const int cols;
  float values[kBand][kBand] = {};
  uint8_t bytes[kBand][kBand] = {};
};

void ReadGateBackward(const GroupedSource& source, int row, Tile& tile) {
  const int64_t own = tile.rows.first + row;
  const int64_t half = source.cols / 2;
  const auto* input = static_cast<const uint16_t*>(source.input) + own * source.cols;
  const auto* gradient = static_cast<const uint16_t*>(source.gradient) + own * half;
  const float weight = source.routing.routes()[own].weight;
  float part = 0;
  for (int i = 0; i < tile.cols; ++i) {
    const bool of_gate = tile.col + i < half;
    const int64_t col = tile.col + i - (of_gate ? 0 : half);
    const float x = Bf16ToFloat(input[col]);
    const float g = Bf16ToFloat(gradient[col]);
    const Gate gate = GateOf(source.activation, x);
    if (of_gate) {
      const float g_up = g * Bf16ToFloat(input[half + col]);
      part += g_up * (x * gate.value);
      tile.values[row][i] = weight * g_up * (gate.value + x * gate.slope);
    } else {
      tile.values[row][i] = weight * g * (x * gate.value);
    }
  }
  if (source.weight_gradient_parts != nullptr && tile.col < half) {
    source.weight_gradient_parts[(tile.band * CeilDiv(half, kBand) + tile.across) * kBand + row] =
        part;
  }
}

void Read(const SpanLoops& loops, const GroupedSource& source, Tile& tile) {
  for (int row = 0; row < tile.rows.rows; ++row) {
    int64_t own = tile.rows.first + row;
    if (source.producer == GroupedProducer::kGateBackward) {
      ReadGateBackward(source, row, tile);
    } else if (source.producer == GroupedProducer::kGate) {
      const auto* gate =
          static_cast<const uint16_t*>(source.input) + own * 2 * source.cols + tile.col;
      const float weight = source.routing.routes()[own].weight;
      for (int i = 0; i < tile.cols; ++i) {
        tile.values[row][i] = weight * Bf16ToFloat(gate[source.cols + i]) *
                              Activate(source.activation, false, Bf16ToFloat(gate[i]));
      }
    } else {
      if (!source.is_stack()) own = source.routing.routes()[own].token;
      const void* from = ElementAt(source.input, source.dtype, own * source.cols + tile.col);
      if (IsWide(source.dtype)) {
        loops.widen(from, source.dtype, tile.cols, tile.values[row]);
      } else {
        std::memcpy(tile.bytes[row], from, tile.cols);
      }
    }
  }
}

// Calls `body` with each tile that has rows, on several threads.
void ForEachTile(const Context& context, const GroupedSource& source,
                 absl::FunctionRef<void(Tile&)> body) {
  const int64_t across = source.tiles_across();
  ParallelFor(context, source.max_bands() * across, source.max_rows() * source.cols,
              [&](int64_t i) {
                if (source.BandAt(static_cast<uint32_t>(i / across)).rows == 0) return;
                Tile tile(source, i / across, i % across);
                Read(*context.loops, source, tile);
                body(tile);
              });
}

void StoreDirect(const GroupedCastJob& job, const Tile& tile) {
  if (job.data == nullptr) return;
  for (int row = 0; row < tile.rows.rows; ++row) {
    std::memcpy(job.data + (tile.rows.first + row) * job.source.cols + tile.col, tile.bytes[row],
                tile.cols);
  }
}

void StoreTransposed(const GroupedCastJob& job, const Tile& tile) {
  if (job.transposed == nullptr) return;
  uint8_t* to = job.transposed + (tile.band * job.source.cols + tile.col) * kBand;
  Transpose({tile.bytes[0], kBand}, kBand, tile.cols, {to, kBand});
}

SpanTally Measure(const SpanLoops& loops, const Tile& tile) {
  SpanTally all;
  for (int row = 0; row < tile.rows.rows; ++row) {
    const SpanTally found = loops.measure(tile.values[row], tile.cols);
    all = {std::max(all.amax, found.amax), all.nonfinite + found.nonfinite};
  }
  return all;
}

// Casts each row under scale_of(row), and returns how many values it clipped.
uint64_t CastRows(const SpanLoops& loops, Format format, absl::FunctionRef<float(int)> scale_of,
                  Tile& tile) {
  uint64_t clipped = 0;
  for (int row = 0; row < tile.rows.rows; ++row) {
    clipped +=
        loops.cast(tile.values[row], tile.cols, scale_of(row), format, tile.bytes[row]).clipped;
  }
  return clipped;
}

void Raise(float& amax, float found) {
  const std::atomic_ref shared(amax);
  for (float seen = shared.load(); seen < found && !shared.compare_exchange_weak(seen, found);) {
  }
}

void CastByExpert(const Context& context, const GroupedCastJob& job) {
  ForEachTile(context, job.source, [&](const Tile& tile) {
    const SpanTally found = Measure(*context.loops, tile);
    Tally& tally = job.tallies[tile.rows.expert];
    Raise(tally.amax, found.amax);
    std::atomic_ref(tally.nonfinite) += found.nonfinite;
  });
  std::vector<float> scales(job.source.routing.experts);
  for (int32_t expert = 0; expert < job.source.routing.experts; ++expert) {
    Tally& tally = job.tallies[expert];
    const float delayed = job.Delayed(expert).scale;
    const bool recast = job.NeedsRecast(expert);
    scales[expert] = recast ? ScaleFromAmax(tally.amax, job.rule) : delayed;
    tally.recasts = recast && delayed != 0;
    job.scale_inv[expert] = InverseScale(scales[expert]);
    if (job.used != nullptr) job.used[expert] = {scales[expert], tally.amax};
  }
  ForEachTile(context, job.source, [&](Tile& tile) {
    const int32_t expert = tile.rows.expert;
    std::atomic_ref(job.tallies[expert].clipped) +=
        CastRows(*context.loops, job.rule.format, [&](int) { return scales[expert]; }, tile);
    StoreDirect(job, tile);
    StoreTransposed(job, tile);
  });
}

void CastColumnStrips(const SpanLoops& loops, const GroupedCastJob& job, Tile& tile) {
  float scales[kBand] = {};
  for (int row = 0; row < tile.rows.rows; ++row) {
    loops.measure_each(tile.values[row], tile.cols, scales);
  }
  for (int col = 0; col < kBand; ++col) {
    scales[col] = ScaleFromAmax(scales[col], job.rule);
    job.transposed_scale_inv[job.ScaleIndex(0, tile.band, tile.across, col)] =
        InverseScale(scales[col]);
  }
  for (int row = 0; row < tile.rows.rows; ++row) {
    loops.cast_each(tile.values[row], tile.cols, scales, job.rule.format, tile.bytes[row]);
  }
}

void CastByBlock(const Context& context, const GroupedCastJob& job) {
  const SpanLoops& loops = *context.loops;
  const bool by_strip = job.scales == GroupedScales::kStrip;
  ForEachTile(context, job.source, [&](Tile& tile) {
    const SpanTally found = Measure(loops, tile);
    std::atomic_ref(job.tallies[tile.rows.expert].nonfinite) += found.nonfinite;
    float scales[kBand];
    for (int row = 0; row < kBand; ++row) {
      const float amax = by_strip ? loops.measure(tile.values[row], tile.cols).amax : found.amax;
      scales[row] = ScaleFromAmax(amax, job.rule);
      job.scale_inv[job.ScaleIndex(0, tile.band, tile.across, row)] = InverseScale(scales[row]);
    }
    CastRows(loops, job.rule.format, [&](int row) { return scales[row]; }, tile);
    StoreDirect(job, tile);
    if (by_strip && job.transposed != nullptr) CastColumnStrips(loops, job, tile);
    StoreTransposed(job, tile);
  });
}

// Streams may share the totals.
void AddToTotals(const GroupedCastJob& job, int32_t expert) {
  const Tally& tally = job.tallies[expert];
  Totals& totals = job.totals[expert];
  if (job.records) Raise(totals.tally.amax, tally.amax);
  std::atomic_ref(totals.tally.recasts) += tally.recasts;
  std::atomic_ref(totals.tally.nonfinite) += tally.nonfinite;
  std::atomic_ref(totals.tally.clipped) += tally.clipped;
  std::atomic_ref(totals.elements) += job.source.SegmentOf(expert).rows * job.source.cols;
}

}  // namespace

void Run(const Context& context, const GroupedCastJob& job) {
  if (!IsWide(job.source.dtype)) {
    return ForEachTile(context, job.source, [&](const Tile& tile) { StoreTransposed(job, tile); });
  }
  job.scales == GroupedScales::kExpert ? CastByExpert(context, job) : CastByBlock(context, job);
  for (int32_t expert = 0; job.totals && expert < job.source.routing.experts; ++expert) {
    AddToTotals(job, expert);
  }
}

void Run(const Context& context, const GroupedSampleJob& job) {
  const GroupedCastJob& cast = job.cast;
  const int32_t experts = cast.source.routing.experts;
  ParallelFor(context, experts, experts * job.tiles() * kBand * kBand, [&](int64_t number) {
    const auto expert = static_cast<int32_t>(number);
    const Segment segment = cast.source.SegmentOf(expert);
    for (int64_t i = 0; segment.rows > 0 && i < job.tiles(); ++i) {
      Tile tile(cast.source, segment.first_band, job.Across(i));
      Read(*context.loops, cast.source, tile);
      Raise(job.amaxes[expert],
            std::max(cast.tallies[expert].amax, Measure(*context.loops, tile).amax));
      for (int row = 0; row < tile.rows.rows; ++row) {
        const float scale =
            1 / cast.scale_inv[cast.ScaleIndex(expert, tile.band, tile.across, row)];
        for (int col = 0; col < tile.cols; ++col) {
          job.errors[expert].Add(tile.values[row][col], scale, cast.rule.format);
        }
      }
    }
  });
}

void Run(const Context&, const RecordAmaxesJob& job) {
  for (int32_t expert = 0; expert < job.experts; ++expert) {
    Raise(job.totals[expert].tally.amax, job.used[expert].amax);
  }
}

}  // namespace fp8d::cpu
