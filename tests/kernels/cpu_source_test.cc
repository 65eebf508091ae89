// The CPU's producers, whose loops are built for each instruction set.

#include <gtest/gtest.h>

#include <cmath>
#include <limits>
#include <random>
#include <vector>

#include "kernels/activation.h"
#include "kernels/cpu/source.h"

namespace fp8d::cpu {
namespace {

TEST(BranchlessExp, IsWithinTwoUlps) {
  for (uint32_t bits = 0; bits < BitsOf(88.7f); bits += 1009) {
    for (const float x : {FloatOf(bits), -std::min(FloatOf(bits), 80.0f)}) {
      const double exact = std::exp(double{x});
      ASSERT_NEAR(BranchlessExp(x), exact, std::ldexp(2.0, std::ilogb(exact) - 23)) << x;
    }
  }
}

TEST(BranchlessExp, GivesTheSigmoidItsLimits) {
  for (const float x : {88.8f, 90.0f, 1e4f, 3e38f, std::numeric_limits<float>::infinity()}) {
    EXPECT_EQ(Sigmoid(x), 1) << x;
    EXPECT_EQ(Sigmoid(-x), 0) << x;
  }
  EXPECT_TRUE(std::isnan(Sigmoid(std::numeric_limits<float>::quiet_NaN())));
}

TEST(SourceReader, GivesTheSameBitsUnderEveryInstructionSet) {
  constexpr int64_t kRows = 64;
  constexpr int64_t kCols = kSpan + 38;
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  std::normal_distribution<float> normal(0.5, 3);
  std::vector<float> data(3 * kRows * kCols);
  for (float& value : data) value = normal(random);

  const auto produce = [&](const SpanLoops& loops, Producer producer) {
    std::vector<Moments> moments(kRows);
    const Source source{.rows = kRows,
                        .cols = kCols,
                        .producer = producer,
                        .input = {data.data(), kCols},
                        .second = {&data[kRows * kCols], kCols},
                        .weight = {&data[2 * kRows * kCols]},
                        .moments = moments.data()};
    const SourceReader reader(Context(loops, 1), source);
    if (source.has_moments()) reader.FindMoments();
    std::vector<uint32_t> bits(kRows * kCols);
    reader.WriteTo({bits.data(), kCols}, DType::kFp32);
    return bits;
  };
  using enum Producer;
  for (const Producer producer : {kLayerNorm, kRmsNorm, kSwiGlu, kActivation, kLayerNormBackward,
                                  kRmsNormBackward, kSwiGluBackward, kActivationBackward}) {
    const auto portable = produce(SupportedLoops().front(), producer);
    for (const SpanLoops& loops : SupportedLoops()) {
      EXPECT_TRUE(produce(loops, producer) == portable)
          << loops.name << ", producer " << static_cast<int>(producer);
    }
  }
}

}  // namespace
}  // namespace fp8d::cpu
