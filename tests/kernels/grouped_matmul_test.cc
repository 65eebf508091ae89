#include <cmath>

#include "tests/kernels/grouped_case.h"

namespace fp8d {
namespace {

class GroupedMatmulTest : public KernelTest {
 protected:
  void SetUp() override {
    KernelTest::SetUp();
    if (IsSkipped()) return;
    const absl::Status runs = backend().CheckGroupedProducts();
    if (!runs.ok()) GTEST_SKIP() << runs.message();
  }

  // Experts' sizes differ in their values too, so that a wrong scale shows.
  GroupedCastCase Cast(const RoutedCase& routed, int64_t stack_rows, int64_t cols, Format format,
                       bool blockwise) {
    const int64_t rows =
        stack_rows > 0 ? routed.routing.experts * stack_rows : routed.routing.tokens;
    const Bytes some = Normal(DType::kBf16, kDistinct);
    std::vector<uint16_t> values(rows * cols);
    for (int64_t i = 0; i < rows * cols; ++i) {
      std::memcpy(&values[i], &some[2 * (i % kDistinct)], 2);
      values[i] += static_cast<uint16_t>((i / cols / 50 + i % cols / 100) % 3 << 7);
    }
    const GroupedScales by_block = stack_rows > 0 ? GroupedScales::kTile : GroupedScales::kStrip;
    GroupedCastCase cast(
        *this, routed,
        {.producer = stack_rows > 0 ? GroupedProducer::kStack : GroupedProducer::kGather,
         .stack_rows = stack_rows,
         .cols = cols,
         .input = Upload(BytesOf(values))},
        format, blockwise ? by_block : GroupedScales::kExpert);
    cast.Run();
    return cast;
  }

  // Compares a result with fp64 on the same operands, at up to `checks` places for each expert.
  void ExpectProduct(GroupedMatmulJob job, const RoutedCase& routed, const GroupedCastCase& a,
                     const GroupedCastCase& b, int64_t checks) {
    using enum GroupedProduct;
    const bool of_weights = job.product == kGradWeight;
    const bool b_transposed = job.product != kOutput;
    const int64_t cols = b_transposed ? job.k : job.n;
    const size_t bytes = (of_weights ? job.routing.experts * job.n : job.routing.max_rows()) *
                         cols * SizeOf(job.output_dtype);
    job.a = of_weights ? a.job.transposed : a.job.data;
    job.a_scale_inv = a.ScaleTable(of_weights);
    job.a_format = a.job.rule.format;
    job.b = b_transposed ? b.job.transposed : b.job.data;
    job.b_scale_inv = b.ScaleTable(b_transposed);
    const auto run = [&] {
      job.output = Poisoned<uint8_t>(bytes);
      stream().Grouped(job);
      return Download(static_cast<uint8_t*>(job.output), bytes);
    };
    const Bytes found = run();
    EXPECT_TRUE(found == run()) << "the result does not repeat";

    for (int e = 0; e < job.routing.experts; ++e) {
      const int64_t size = (of_weights ? job.n : a.RowsOf(e)) * cols;
      const int64_t first =
          (of_weights ? e * job.n : int64_t{routed.first_bands[e]} * kBand) * cols;
      const int64_t depth = of_weights ? a.RowsOf(e) : a.job.source.cols;
      for (int64_t check = 0; check < std::min(checks, size); ++check) {
        const int64_t i = check == 0 ? size - 1 : Below(size);
        double sum = 0;
        double squares = 0;
        for (int64_t d = 0; d < depth; ++d) {
          const double term =
              (of_weights ? a.Value(true, e, d, i / cols) : a.Value(false, e, i / cols, d)) *
              (b_transposed ? b.Value(true, e, d, i % cols) : b.Value(false, e, i % cols, d));
          sum += term;
          squares += term * term;
        }
        const double summing = backend().is_host() ? 1e-5 : job.fast_accumulation ? 2e-2 : 2e-3;
        const double rounding = job.output_dtype == DType::kFp32 ? 0 : 0x1p-8;
        ASSERT_NEAR(reference::Get(found, job.output_dtype, first + i), sum,
                    summing * std::sqrt(squares) + rounding * std::abs(sum))
            << "expert " << e << ", row " << i / cols << ", column " << i % cols;
      }
    }
  }

  void ExpectProducts(const std::vector<int>& sizes, int64_t n, int64_t k, int64_t checks) {
    const RoutedCase routed(*this, ChoicesOfSizes(*this, sizes), 1, static_cast<int>(sizes.size()));
    for (const bool blockwise : {false, true}) {
      const GroupedCastCase x = Cast(routed, 0, k, Format::kE4M3, blockwise);
      const GroupedCastCase w = Cast(routed, n, k, Format::kE4M3, blockwise);
      const GroupedCastCase g =
          Cast(routed, 0, n, blockwise ? Format::kE4M3 : Format::kE5M2, blockwise);
      for (int fast = 0; fast <= !blockwise; ++fast) {
        using enum GroupedProduct;
        for (const GroupedProduct product : {kOutput, kGradInput, kGradWeight}) {
          const DType dtype = kWideTypes[(static_cast<int>(product) + turn_++ / 3) % 3];
          SCOPED_TRACE(testing::Message()
                       << "product " << static_cast<int>(product) << " of " << n << " x " << k
                       << ", blockwise " << blockwise << ", fast " << fast << ", " << Name(dtype));
          ExpectProduct({.product = product,
                         .routing = routed.routing,
                         .n = n,
                         .k = k,
                         .blockwise = blockwise,
                         .fast_accumulation = fast != 0,
                         .output_dtype = dtype},
                        routed, product == kOutput ? x : g, product == kGradWeight ? x : w, checks);
        }
      }
    }
  }

 private:
  // A prime, so that no two rows are alike.
  static constexpr int64_t kDistinct = 100003;

  int turn_ = 0;
};

INSTANTIATE_TEST_SUITE_P(Backend, GroupedMatmulTest, testing::Values("cpu", "cuda"),
                         [](const auto& info) { return std::string(info.param); });

TEST_P(GroupedMatmulTest, TakesSizesThatAreMultiplesOfNothing) {
  ExpectProducts({0, 1, 63, 65, 0, 128, 129, 391, 0}, 400, 176, 150);
  ExpectProducts({3, 17}, 16, 16, 150);
}

TEST_P(GroupedMatmulTest, TakesOneExpertWithEveryToken) {
  ExpectProducts({0, 2177, 0}, 128, 272, 200);
}

TEST_P(GroupedMatmulTest, TakesMatricesWiderThanAPanel) {
  ExpectProducts({5, 130}, 2320, 144, 200);
  ExpectProducts({140}, 144, 2320, 200);
}

// More than 32 tiles for each block of a GPU, so that its schedule is looked up again.
TEST_P(GroupedMatmulTest, TakesManyExperts) {
  std::vector<int> sizes(backend().is_host() ? 20 : kMaxExperts);
  for (int& size : sizes) size = Below(4) == 0 ? 0 : static_cast<int>(Below(300));
  ExpectProducts(sizes, backend().is_host() ? 48 : 1040, 32, 8);
}

TEST_P(GroupedMatmulTest, GivesZerosWhenNoTokenHasAnExpert) {
  const RoutedCase routed(*this, {2, 2, -1}, 1, 2);
  const GroupedCastCase x = Cast(routed, 0, 32, Format::kE4M3, false);
  const GroupedCastCase w = Cast(routed, 32, 32, Format::kE4M3, false);
  GroupedMatmulJob job{.routing = routed.routing, .n = 32, .k = 32};
  ExpectProduct(job, routed, x, w, 100);
  job.product = GroupedProduct::kGradWeight;
  ExpectProduct(job, routed, x, x, 100);
}

}  // namespace
}  // namespace fp8d
