#include <gmock/gmock.h>

#include <deque>
#include <random>

#include "server/sessions/lease_table.h"
#include "server/sessions/scaling_transaction.h"

namespace fp8d {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Pointee;

constexpr Limits kLimits;

// Records one amax and commits the step. Returns the scale that the cast got.
absl::StatusOr<std::optional<float>> RunStep(ScalingState& state, uint64_t step, float amax) {
  ScalingTransaction call(state, kLimits, step, /*commit_request=*/1);
  ABSL_ASSIGN_OR_RETURN(const auto scale, call.Use("x", Format::kE4M3, /*record=*/true));
  call.Record("x", amax);
  ABSL_ASSIGN_OR_RETURN(const ScalingChange change, call.Finish());
  state.Apply(change);
  return scale.scale != 0 ? std::optional(scale.scale) : std::nullopt;
}

TEST(ScalingState, FollowsAPlainHistoryThroughRetriesAndExports) {
  std::mt19937 random(1);  // NOLINT(bugprone-random-generator-seed): tests must repeat.
  for (const AmaxAlgorithm algorithm : {AmaxAlgorithm::kMax, AmaxAlgorithm::kMostRecent}) {
    std::optional<ScalingState> state(Snapshot{.options = {5, 1, algorithm}});
    std::deque<float> history;
    for (uint64_t step = 0; step < 2000; ++step) {
      std::optional<float> expected;
      if (!history.empty()) {
        expected =
            224 / (algorithm == AmaxAlgorithm::kMax ? std::ranges::max(history) : history.back());
      }
      const auto amax = static_cast<float>(random() % 8);
      ASSERT_EQ(RunStep(*state, step, amax).value(), expected) << "step " << step;
      if (amax > 0) history.push_back(amax);
      if (history.size() > 5) history.pop_front();
      if (random() % 4 == 0) state.emplace(state->Export());
      ASSERT_EQ(RunStep(*state, step, amax).value(), expected) << "the retry of step " << step;
      ASSERT_TRUE(absl::IsAborted(RunStep(*state, step, amax + 1).status()));
      ASSERT_THAT(state->FindSlot("x")->history, testing::ElementsAreArray(history));
    }
  }
}

TEST(ScalingState, ATransactionThatIsNotCommittedLeavesNoTrace) {
  ScalingState state(Snapshot{});
  {
    ScalingTransaction call(state, kLimits, 0, 1);
    ASSERT_TRUE(call.Use("x", Format::kE5M2, true).ok());
    call.Record("x", 3);
  }
  EXPECT_EQ(state.slot_count(), 0);
  EXPECT_EQ(state.step(), 0);
}

// Users hold checksums of format version 1, so its encoding must never change.
TEST(Snapshot, TheChecksumIsOfTheDocumentedBytes) {
  const Snapshot snapshot{.options = {16, 2, AmaxAlgorithm::kMostRecent, 1.0f},
                          .step = 7,
                          .last_commit_digest = 9,
                          .slots = {{"ab", Format::kE5M2, {2.0f}, 0.5f, 4.0f}}};
  std::string bytes;
  ASSERT_TRUE(absl::HexStringToBytes(
      absl::StrCat("01000000", "10000000", "02000000", "01", "0000803f", "0700000000000000",
                   "0900000000000000", "01000000", "02000000", "6162", "01", "01000000", "00000040",
                   "0000003f", "00008040"),
      &bytes));
  EXPECT_EQ(Checksum(snapshot), static_cast<uint32_t>(absl::ComputeCrc32c(bytes)));
}

TEST(LeaseTable, ExpiresOnlyWhatIsUnusedAndSaysSoAfterwards) {
  absl::Duration now;
  LeaseTable<int> table(2, [&] { return now; });
  ASSERT_TRUE(table.Add("idle", std::make_shared<int>(), absl::Seconds(10)).ok());
  const auto busy = table.Add("busy", std::make_shared<int>(), absl::Seconds(10));
  EXPECT_THAT(table.Add("third", nullptr, {}).status().message(), HasSubstr("--max_sessions"));

  now += absl::Seconds(9);
  ASSERT_TRUE(table.Renew("idle").ok());
  now += absl::Seconds(9);
  EXPECT_EQ(table.Find("idle")->remaining, absl::Seconds(1));
  now += absl::Seconds(1);
  int released = 0;
  table.Expire(absl::Hours(1), [&](int&) { ++released; });
  EXPECT_EQ(released, 1);
  EXPECT_TRUE(table.Find("idle")->expired);
  EXPECT_FALSE(table.Find("busy")->expired);

  ASSERT_TRUE(table.Add("third", std::make_shared<int>(), absl::Seconds(10)).ok());
  EXPECT_THAT(table.Renew("idle").status().message(), HasSubstr("--max_sessions"));
  const auto no_bytes = [](const int&) { return Footprint{}; };
  EXPECT_TRUE(table.Erase(0, no_bytes).empty());
  now += absl::Hours(1);
  EXPECT_EQ(table.Erase(0, no_bytes).size(), 1);
  EXPECT_THAT(table.Find("idle").status().message(), HasSubstr("expired"));
  EXPECT_THAT(table.Find("other").status().message(), testing::Not(HasSubstr("expired")));
}

TEST(LeaseTable, ErasesTheSessionsThatExpiredFirstToStayWithinItsLimits) {
  absl::Duration now;
  LeaseTable<int> table(3, [&] { return now; });
  for (int i = 0; i < 5; ++i) {
    ASSERT_TRUE(table.Add(absl::StrCat(i), std::make_shared<int>(i), absl::Seconds(1)).ok());
    now += absl::Seconds(1);
    table.Expire(absl::Hours(1), [](int&) {});
  }
  const auto ten_bytes = [](const int&) { return Footprint{"", 10}; };
  EXPECT_THAT(table.Erase(100, ten_bytes), ElementsAre(Pointee(0), Pointee(1)));
  EXPECT_THAT(table.Erase(20, ten_bytes), ElementsAre(Pointee(2)));
  EXPECT_THAT(table.Find("2").status().message(), HasSubstr("to make room"));
  EXPECT_FALSE(table.Renew("3")->expired);
  EXPECT_EQ(table.size(), 1);
}

TEST(LeaseTable, ASessionWhoseTimeIsUpTakesNoRoomFromOthers) {
  absl::Duration now;
  LeaseTable<int> table(3, [&] { return now; });
  ASSERT_TRUE(table.Add("large", std::make_shared<int>(100), {}, absl::ZeroDuration()).ok());
  for (const char* id : {"first", "second"}) {
    ASSERT_TRUE(table.Add(id, std::make_shared<int>(10), {}, absl::Hours(1)).ok());
  }
  const auto footprint = [](const int& bytes) {
    return Footprint{"", static_cast<uint64_t>(bytes)};
  };
  EXPECT_THAT(table.Erase(20, footprint), ElementsAre(Pointee(100)));
  EXPECT_THAT(table.Find("large").status().message(), HasSubstr("--keep_expired"));
}

TEST(Eviction, TakesEmptySessionsFirstAndThenFromTheOwnerThatHoldsMost) {
  const Footprint sessions[] = {{"a", 50}, {"b", 10}, {"a", 0}, {"b", 10}, {"b", 10}, {"c", 0}};
  EXPECT_THAT(ChooseEvictions(sessions, 6, 80), ElementsAre());
  EXPECT_THAT(ChooseEvictions(sessions, 5, 80), ElementsAre(2));
  EXPECT_THAT(ChooseEvictions(sessions, 2, 80), ElementsAre(2, 5, 1, 3));
  EXPECT_THAT(ChooseEvictions(sessions, 6, 79), ElementsAre(0));
  EXPECT_THAT(ChooseEvictions(sessions, 6, 1), ElementsAre(0, 1, 3));
}

}  // namespace
}  // namespace fp8d
