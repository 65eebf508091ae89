#include "client/cpp/transport/segment.h"

#include <algorithm>
#include <memory>
#include <random>
#include <vector>

#include "tests/client/status_testing.h"

namespace fp8d::client::internal {
namespace {

TEST(SegmentTest, HandsOutDisjointRangesAndMergesThemAgain) {
  constexpr size_t kSize = 1 << 16;
  const auto segment = std::make_shared<Segment>("id", kSize, nullptr, std::nullopt);
  std::vector<std::shared_ptr<Range>> ranges(32);
  std::mt19937 random(ranges.size());
  for (int round = 0; round < 5000; ++round) {
    const size_t size = 1 + random() % 5000;
    std::shared_ptr<Range> taken = segment->Take(size);
    if (taken != nullptr) {
      ASSERT_EQ(taken->offset() % kRangeAlignment, 0);
      ASSERT_LE(taken->offset() + size, kSize);
      ASSERT_TRUE(std::ranges::none_of(ranges, [&](const std::shared_ptr<Range>& other) {
        return other != nullptr && other->offset() < taken->offset() + size &&
               taken->offset() < other->offset() + other->size();
      }));
    }
    ranges[random() % ranges.size()] = std::move(taken);
  }
  EXPECT_FALSE(segment->IsUnusedSince(absl::InfiniteFuture()));
  ranges.clear();
  EXPECT_NE(segment->Take(kSize), nullptr);
  EXPECT_TRUE(segment->IsUnusedSince(absl::InfiniteFuture()));
  EXPECT_FALSE(segment->IsUnusedSince(absl::UnixEpoch()));

  segment->Retire();
  EXPECT_EQ(segment->Take(1), nullptr);
  EXPECT_TRUE(segment->IsUnusedSince(absl::UnixEpoch()));
}

}  // namespace
}  // namespace fp8d::client::internal
