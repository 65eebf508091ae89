#include <cmath>
#include <functional>
#include <numbers>

#include "tests/kernels/grouped_case.h"

namespace fp8d {
namespace {

FP8D_KERNEL_SUITE(GroupedCastTest);

// It takes an expert, one of its rows, and a column.
using ExpertValues = std::function<double(int, int64_t, int64_t)>;

const std::vector<int> kRaggedSizes = {0, 1, 127, 0, 128, 129, 301};

// Of the finite values that share a scale with the one at (row, col).
float AmaxAround(const GroupedCastCase& cast, const ExpertValues& values, bool transposed,
                 int expert, int64_t row, int64_t col) {
  const GroupedScales scales = cast.job.scales;
  const int64_t side = scales == GroupedScales::kExpert ? 1 << 20 : kBand;
  const int64_t height = scales == GroupedScales::kStrip && !transposed ? 1 : side;
  const int64_t width = scales == GroupedScales::kStrip && transposed ? 1 : side;
  row -= row % height;
  col -= col % width;
  double amax = 0;
  for (int64_t r = row; r < std::min(row + height, cast.RowsOf(expert)); ++r) {
    for (int64_t c = col; c < std::min(col + width, cast.job.source.cols); ++c) {
      if (std::isfinite(values(expert, r, c)))
        amax = std::max(amax, std::abs(values(expert, r, c)));
    }
  }
  return static_cast<float>(amax);
}

// With a tolerance of 0, every byte and scale must be the reference's. `given` are experts' scales.
void ExpectCast(const GroupedCastCase& cast, const ExpertValues& values, double tolerance,
                const std::map<int, float>& given = {}) {
  const Format format = cast.job.rule.format;
  const int64_t cols = cast.job.source.cols;
  for (int e = 0; e < cast.job.source.routing.experts; ++e) {
    for (const bool transposed : {false, true}) {
      // By the inverse that the kernel has written.
      std::map<std::tuple<int64_t, int64_t, float>, float> scales;
      for (int64_t i = 0; i < cast.RowsOf(e) * cols; ++i) {
        const int64_t row = i / cols;
        const int64_t col = i % cols;
        const float inverse = cast.ScaleInv(transposed, e, row, col);
        float& scale = scales[{row / kBand, col / kBand, inverse}];
        if (scale == 0) {
          scale = given.contains(e)
                      ? given.at(e)
                      : reference::Scale(AmaxAround(cast, values, transposed, e, row, col), format,
                                         false, cast.job.rule.margin);
        }
        ASSERT_NEAR(inverse, 1 / scale, tolerance / scale) << "expert " << e << ", element " << i;
        const auto byte_of = [&](double factor) {
          return reference::CastOne(static_cast<float>(values(e, row, col) * factor), scale, format)
              .byte;
        };
        const uint8_t byte = cast.Byte(transposed, e, row, col);
        ASSERT_TRUE(byte == byte_of(1 - tolerance) || byte == byte_of(1 + tolerance))
            << "expert " << e << ", element " << i << ", transposed " << transposed;
      }
    }
    for (int64_t i = cast.RowsOf(e) * cols; i < RoundUp(cast.RowsOf(e), kBand) * cols; ++i) {
      ASSERT_EQ(cast.Byte(true, e, i / cols, i % cols) & 0x7F, 0) << "padding of expert " << e;
    }
  }
}

ExpertValues GatheredValues(const RoutedCase& routed, const Bytes& input, DType dtype,
                            int64_t cols) {
  return [&routed, &input, dtype, cols](int e, int64_t row, int64_t col) {
    return reference::Get(input, dtype, routed.members[e][row] / routed.routing.top_k * cols + col);
  };
}

TEST_P(GroupedCastTest, GathersEachExpertsTokens) {
  const RoutedCase routed(*this, ChoicesOfSizes(*this, kRaggedSizes), 2, 7);
  for (const DType dtype : kWideTypes) {
    for (const GroupedScales scales : {GroupedScales::kExpert, GroupedScales::kStrip}) {
      const int64_t cols = dtype == DType::kBf16 ? 656 : 48;
      Bytes input = Normal(dtype, routed.routing.tokens * cols);
      reference::Put(input, dtype, 5, reference::kInfinity);
      reference::Put(input, dtype, 9 * cols, reference::kNan);
      GroupedCastCase cast(*this, routed, {.dtype = dtype, .cols = cols, .input = Upload(input)},
                           scales == GroupedScales::kExpert ? Pick(kFormats) : Format::kE4M3,
                           scales);
      cast.job.totals = {Zeroed<Totals>(7)};
      cast.Run();
      ExpectCast(cast, GatheredValues(routed, input, dtype, cols), 0);
      uint64_t nonfinite = 0;
      const std::vector<Totals> totals = Download(cast.job.totals.first, 7);
      for (int e = 0; e < 7; ++e) {
        EXPECT_EQ(totals[e].elements, kRaggedSizes[e] * cols);
        EXPECT_EQ(totals[e].tally.amax, 0) << "it does not record";
        nonfinite += totals[e].tally.nonfinite;
      }
      EXPECT_EQ(nonfinite, 4);
    }
  }
}

TEST_P(GroupedCastTest, CastsAStackAndTransposesItsBytes) {
  const RoutedCase routed(*this, {2, 0}, 1, 3);
  constexpr int64_t kRows = 176;
  constexpr int64_t kCols = 272;
  for (const GroupedScales scales : {GroupedScales::kExpert, GroupedScales::kTile}) {
    const DType dtype = Pick(kWideTypes);
    const Bytes input = Normal(dtype, 3 * kRows * kCols);
    const ExpertValues values = [&](int e, int64_t row, int64_t col) {
      return reference::Get(input, dtype, (e * kRows + row) * kCols + col);
    };
    GroupedCastCase cast(*this, routed,
                         {.producer = GroupedProducer::kStack,
                          .dtype = dtype,
                          .stack_rows = kRows,
                          .cols = kCols,
                          .input = Upload(input)},
                         Format::kE4M3, scales);
    cast.Run();
    ExpectCast(cast, values, 0);
    EXPECT_EQ(cast.Byte(false, 1, 0, 0), kPoison) << "no token has chosen it";
    EXPECT_EQ(cast.tallies[1].amax, 0);

    constexpr size_t kBytes = size_t{3} * 2 * kBand * kCols;
    GroupedCastJob again{.source = cast.job.source, .transposed = Poisoned<uint8_t>(kBytes)};
    again.source.dtype = DType::kE4M3;
    again.source.input = cast.job.data;
    stream().Grouped(again);
    EXPECT_EQ(Download(again.transposed, kBytes), Download(cast.job.transposed, kBytes));
  }
}

TEST_P(GroupedCastTest, GuardsEachExpertApart) {
  const RoutedCase routed(*this, ChoicesOfSizes(*this, {200, 130, 70, 40, 0}), 1, 5);
  constexpr int64_t kCols = 160;
  const Bytes input = Normal(DType::kBf16, routed.routing.tokens * kCols);
  const ExpertValues values = GatheredValues(routed, input, DType::kBf16, kCols);
  // It fits, clips, is far too small, is missing, and has no rows.
  const std::vector<DelayedScale> stored = {{56, 8}, {448, 1}, {1, 448}, {}, {448, 1}};
  for (const Recast recast : {Recast::kIfMisfit, Recast::kIfClipped, Recast::kNever}) {
    GroupedCastCase cast(*this, routed, {.cols = kCols, .input = Upload(input)}, Format::kE4M3,
                         GroupedScales::kExpert);
    cast.job.rule.margin = 1;
    cast.job.stored = {Upload<DelayedScale>(BytesOf(stored))};
    cast.job.recast = recast;
    cast.job.totals = {Zeroed<Totals>(5)};
    cast.job.records = true;
    cast.job.used = Poisoned<DelayedScale>(5);
    cast.Run();
    std::map<int, float> kept = {{0, 56}, {4, 448}};
    if (recast != Recast::kIfMisfit) kept[2] = 1;
    if (recast == Recast::kNever) kept[1] = 448;
    ExpectCast(cast, values, 0, kept);

    auto* late = Zeroed<Totals>(5);
    stream().Grouped(RecordAmaxesJob{5, cast.job.used, {late}});
    const std::vector<DelayedScale> used = Download(cast.job.used, 5);
    for (int e = 0; e < 5; ++e) {
      const Tally total = Download(cast.job.totals.first, 5)[e].tally;
      uint64_t clipped = 0;
      for (int64_t i = 0; i < cast.RowsOf(e) * kCols; ++i) {
        const auto value = static_cast<float>(values(e, i / kCols, i % kCols));
        clipped += reference::CastOne(value, used[e].scale, Format::kE4M3).clipped;
      }
      EXPECT_EQ(clipped > 0, e == 1 && recast == Recast::kNever);
      EXPECT_EQ(total.clipped, clipped);
      EXPECT_EQ(total.recasts, e != 3 && !kept.contains(e));
      EXPECT_EQ(total.amax, AmaxAround(cast, values, false, e, 0, 0));
      EXPECT_EQ(Download(late, 5)[e].tally.amax, total.amax);
      EXPECT_EQ(1 / used[e].scale, cast.ScaleInv(false, e, 0, 0));
    }
  }
}

double Activated(Activation activation, double x) {
  if (activation == Activation::kSilu) return x / (1 + std::exp(-x));
  if (activation == Activation::kGelu) return x * std::erfc(-x / std::numbers::sqrt2) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

TEST_P(GroupedCastTest, AppliesTheGateBothWays) {
  const RoutedCase routed(*this, ChoicesOfSizes(*this, {131, 0, 9}), 2, 3);
  for (const auto& [activation, half] : {std::pair{Activation::kSilu, 256},
                                         {Activation::kSilu, 176},
                                         {Activation::kGelu, 16},
                                         {Activation::kGeluTanh, 48}}) {
    const int64_t rows = routed.routing.max_rows();
    // Around 1, where no derivative is near 0 and errors stay relative.
    const Bytes input = Normal(DType::kBf16, rows * 2 * half, 0.3, 1.5);
    const Bytes gradient = Normal(DType::kBf16, rows * half);
    const auto at = [&](const Bytes& matrix, int64_t pitch, int e, int64_t row, int64_t col) {
      return reference::Get(matrix, DType::kBf16,
                            routed.rows[routed.members[e][row]] * pitch + col);
    };
    const auto gate = [&](int e, int64_t row, int64_t col, double shift = 0) {
      return Activated(activation, at(input, 2L * half, e, row, col) + shift);
    };
    const auto weight = [&](int e, int64_t row) { return routed.weights[routed.members[e][row]]; };
    const ExpertValues forward = [&](int e, int64_t row, int64_t col) {
      return weight(e, row) * gate(e, row, col) * at(input, 2L * half, e, row, half + col);
    };
    const ExpertValues backward = [&](int e, int64_t row, int64_t col) {
      const double g = weight(e, row) * at(gradient, half, e, row, col % half);
      if (col >= half) return g * gate(e, row, col - half);
      const double slope = (gate(e, row, col, 1e-6) - gate(e, row, col, -1e-6)) / 2e-6;
      return g * slope * at(input, 2L * half, e, row, half + col);
    };
    for (const GroupedScales scales : {GroupedScales::kExpert, GroupedScales::kStrip}) {
      GroupedSource source{.producer = GroupedProducer::kGate,
                           .activation = activation,
                           .cols = half,
                           .input = Upload(input)};
      GroupedCastCase values(*this, routed, source, Format::kE4M3, scales);
      values.Run();
      ExpectCast(values, forward, 1e-5);

      const int64_t tiles = CeilDiv(half, kBand);
      source.producer = GroupedProducer::kGateBackward;
      source.cols *= 2;
      source.gradient = Upload(gradient);
      source.weight_gradient_parts = Poisoned<float>(rows * tiles);
      GroupedCastCase gradients(*this, routed, source,
                                scales == GroupedScales::kExpert ? Format::kE5M2 : Format::kE4M3,
                                scales);
      gradients.Run();
      ExpectCast(gradients, backward, 1e-5);

      auto* output = Poisoned<float>(routed.rows.size());
      stream().Grouped(
          RouterGradientJob{routed.routing, tiles, source.weight_gradient_parts, output});
      const std::vector<float> found = Download(output, routed.rows.size());
      for (const int e : {0, 2}) {
        for (int64_t row = 0; row < values.RowsOf(e); ++row) {
          double sum = 0;
          for (int col = 0; col < half; ++col)
            sum += forward(e, row, col) * at(gradient, half, e, row, col);
          ASSERT_NEAR(found[routed.members[e][row]], sum / weight(e, row), 1e-3);
        }
      }
    }
  }
}

TEST_P(GroupedCastTest, SamplesEachExpertsError) {
  const RoutedCase routed(*this, ChoicesOfSizes(*this, {300, 0, 20}), 1, 3);
  constexpr int64_t kCols = 144;
  const Bytes input = Normal(DType::kBf16, routed.routing.tokens * kCols);
  const ExpertValues values = GatheredValues(routed, input, DType::kBf16, kCols);
  for (const GroupedScales scales : {GroupedScales::kExpert, GroupedScales::kStrip}) {
    GroupedCastCase cast(*this, routed, {.cols = kCols, .input = Upload(input)}, Format::kE4M3,
                         scales);
    cast.Run();
    const GroupedSampleJob job{cast.job, {Zeroed<ErrorSums>(3)}, {Zeroed<float>(3)}};
    stream().Grouped(job);
    for (int e = 0; e < 3; ++e) {
      const int64_t count = std::min<int64_t>(cast.RowsOf(e), kBand) * kCols;
      double noise = 0;
      double amax = cast.tallies[e].amax;
      for (int64_t i = 0; i < count; ++i) {
        const double value = values(e, i / kCols, i % kCols);
        noise += std::pow(cast.Value(false, e, i / kCols, i % kCols) - value, 2);
        amax = std::max(amax, std::abs(value));
      }
      const ErrorSums found = Download(job.errors.first, 3)[e];
      EXPECT_EQ(found.count, count);
      EXPECT_NEAR(found.noise, noise, 1e-4 * noise);
      EXPECT_EQ(Download(job.amaxes.first, 3)[e], amax);
    }
  }
}

}  // namespace
}  // namespace fp8d
