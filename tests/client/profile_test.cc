#include <bit>
#include <cmath>
#include <cstring>
#include <set>
#include <string_view>

#include "client/cli/profile/random_tensor.h"
#include "client/cli/profile/step_times.h"
#include "tests/client/status_testing.h"

namespace fp8d::cli {
namespace {

using absl::Milliseconds;

// A step whose two passes each run these kernels, given in milliseconds.
StepTimes StepOf(std::initializer_list<std::pair<const char*, int>> kernels) {
  PassTimes pass;
  for (const auto& [name, milliseconds] : kernels) {
    pass.server.kernels.push_back({name, pass.server.compute, Milliseconds(milliseconds)});
    pass.server.compute += Milliseconds(milliseconds);
  }
  return {pass, pass};
}

TEST(BreakDownTest, CountsWhatFusedKernelsAddAsOverhead) {
  const Series bf16{.steps = {StepOf({{"matmul", 100}, {"norm_cast", 4}})}};
  const StepTimes usual =
      StepOf({{"amax", 1}, {"norm_cast", 7}, {"matmul", 30}, {"matmul", 20}, {"convert", 2}});
  const Breakdown times = BreakDown({.steps = {usual, StepOf({{"matmul", 900}}), usual}}, bf16);
  EXPECT_EQ(times.products, Milliseconds(100));
  EXPECT_EQ(times.fp8_overhead, Milliseconds(8));
  EXPECT_EQ(times.other, Milliseconds(12));
  EXPECT_EQ(times.total, Milliseconds(120));
  EXPECT_EQ(times.kernels.at(0).name, "matmul");
  EXPECT_EQ(times.kernels.at(0).launches, 4);
}

TEST(BreakDownTest, GivesNoCreditForAFusedKernelThatBeatsBf16) {
  const Breakdown times = BreakDown({.steps = {StepOf({{"cast", 1}, {"swiglu_cast", 3}})}},
                                    {.steps = {StepOf({{"swiglu_cast", 5}})}});
  EXPECT_EQ(times.fp8_overhead, Milliseconds(2));
  EXPECT_EQ(times.other, Milliseconds(6));
}

TEST(RandomNormalTest, KeepsItsMomentsAndRepeatsNoRow) {
  constexpr int64_t kRows = 600;
  constexpr int64_t kColumns = 4096;
  std::mt19937 random(testing::UnitTest::GetInstance()->random_seed());
  const client::Tensor tensor = client::Must(RandomNormal({kRows, kColumns}, 1, 0.5F, random));
  const std::string_view bytes(reinterpret_cast<const char*>(tensor.bytes().data()),
                               tensor.bytes().size());
  std::set<std::string_view> rows;
  for (int64_t row = 0; row < kRows; ++row)
    rows.insert(bytes.substr(row * kColumns * 2, kColumns * 2));
  EXPECT_EQ(rows.size(), kRows);

  double sum = 0;
  double squares = 0;
  for (size_t i = 0; i < bytes.size(); i += 2) {
    uint32_t bits = 0;
    std::memcpy(&bits, &bytes[i], 2);
    const double offset = std::bit_cast<float>(bits << 16) - 1;
    sum += offset;
    squares += offset * offset;
  }
  EXPECT_NEAR(sum / (kRows * kColumns), 0, 0.01);
  EXPECT_NEAR(std::sqrt(squares / (kRows * kColumns)), 0.5, 0.01);
}

}  // namespace
}  // namespace fp8d::cli
