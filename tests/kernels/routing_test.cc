#include <cmath>
#include <limits>

#include "tests/kernels/grouped_case.h"

namespace fp8d {
namespace {

FP8D_KERNEL_SUITE(RoutingTest);

// One in eight is no expert's number.
std::vector<int64_t> WildChoices(KernelTest& test, int64_t count, int64_t experts) {
  constexpr int64_t kMax = std::numeric_limits<int64_t>::max();
  const int64_t wild[] = {experts, experts, experts + 1, -1, int64_t{1} << 32, kMax, -kMax - 1};
  std::vector<int64_t> choices(count);
  for (int64_t& choice : choices)
    choice = test.Below(8) == 0 ? test.Pick(wild) : test.Below(experts);
  return choices;
}

TEST_P(RoutingTest, SortsChoicesStablyAndLeavesOutBadOnes) {
  for (const auto [tokens, top_k, experts] : {std::array{1, 1, 1},
                                              {1, 8, 128},
                                              {77, 3, 5},
                                              {5000, 8, 130},
                                              {3000, 2, kMaxExperts},
                                              {40000, 1, 2}}) {
    SCOPED_TRACE(testing::Message() << tokens << " x " << top_k << " of " << experts);
    const RoutedCase routed(*this, WildChoices(*this, int64_t{tokens} * top_k, experts), top_k,
                            experts, Pick(kWideTypes));
    Routing found = routed.routing;
    Bytes tables = Download(static_cast<const uint8_t*>(found.tables), found.bytes());
    found.tables = tables.data();

    EXPECT_EQ(std::vector(found.rows(), found.rows() + found.choices()), routed.rows);
    std::vector<int> rows_by_band(found.max_bands());
    for (int e = 0; e < experts; ++e) {
      ASSERT_EQ(found.segments()[e].first_band, routed.first_bands[e]);
      ASSERT_EQ(found.segments()[e].rows, routed.members[e].size());
      for (const int32_t choice : routed.members[e]) {
        const int32_t row = routed.rows[choice];
        ASSERT_EQ(found.routes()[row].token, choice / top_k);
        ASSERT_EQ(found.routes()[row].weight, routed.weights[choice]);
        ASSERT_EQ(found.bands()[row / kBand].expert, e);
        ++rows_by_band[row / kBand];
      }
      if (e == 0) continue;
      const auto key = [&](int i) {
        return std::pair(-std::ssize(routed.members.at(found.by_size()[i])), found.by_size()[i]);
      };
      ASSERT_LT(key(e - 1), key(e));
    }
    EXPECT_EQ(found.segments()[experts].first_band, routed.first_bands.back());
    for (int64_t i = 0; i < found.max_bands(); ++i)
      ASSERT_EQ(found.bands()[i].rows, rows_by_band[i]);
  }
}

TEST_P(RoutingTest, CombinesATokensRowsInOrder) {
  for (const DType dtype : kWideTypes) {
    const int top_k = Pick({1, 2, 6, 9});
    const int64_t cols = Pick({16, 144, 2064});
    const RoutedCase routed(*this, WildChoices(*this, int64_t{50} * top_k, 3), top_k, 3);
    const Bytes rows = Normal(DType::kBf16, routed.routing.max_rows() * cols);
    Bytes expected(50 * cols * SizeOf(dtype));
    auto* output = Poisoned<uint8_t>(expected.size());
    stream().Grouped(CombineJob{routed.routing, cols, Upload(rows), output, dtype});
    const Bytes found = Download(output, expected.size());
    for (int64_t i = 0; i < 50 * cols; ++i) {
      float sum = 0;
      for (int j = 0; j < top_k; ++j) {
        const int32_t row = routed.rows[i / cols * top_k + j];
        if (row == kBadChoice) sum = std::numeric_limits<float>::quiet_NaN();
        if (row >= 0)
          sum += static_cast<float>(reference::Get(rows, DType::kBf16, row * cols + i % cols));
      }
      reference::Put(expected, dtype, i, sum);
      const double value = reference::Get(found, dtype, i);
      ASSERT_TRUE(std::isnan(sum) ? std::isnan(value) : value == reference::Get(expected, dtype, i))
          << i;
    }
  }
}

}  // namespace
}  // namespace fp8d
