#include "server/store/store.h"

#include <gmock/gmock.h>

#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <map>
#include <random>
#include <sstream>

#include "absl/log/check.h"

namespace fp8d {
namespace {

namespace fs = std::filesystem;
using testing::HasSubstr;

constexpr Limits kStoreLimits;

// By name.
using Files = std::map<std::string, std::string>;

// Between calls, these are the files that kill -9 would leave.
Files ReadFiles(const fs::path& folder) {
  Files files;
  for (const fs::directory_entry& file : fs::directory_iterator(folder)) {
    std::ostringstream bytes;
    bytes << std::ifstream(file.path(), std::ios::binary).rdbuf();
    files[file.path().filename()] = std::move(bytes).str();
  }
  return files;
}

void WriteFiles(const fs::path& folder, const Files& files) {
  fs::remove_all(folder);
  fs::create_directory(folder);
  for (const auto& [name, bytes] : files) std::ofstream(folder / name, std::ios::binary) << bytes;
}

std::string Describe(const std::vector<StoredSession>& sessions) {
  std::string text;
  for (const StoredSession& session : sessions) {
    absl::StrAppend(&text, session.head.id, " step ", session.state.step, " checksum ",
                    Checksum(session.state), " moving ", session.marks.moving);
    for (const auto& [name, layer] : session.layers) {
      absl::StrAppend(&text, " ", name, " ", layer->weight_version, " ", layer->has_sums);
    }
    text += "\n";
  }
  return text;
}

class StoreTest : public testing::Test {
 protected:
  StoreTest() {
    std::string name = fs::temp_directory_path() / "fp8d-store-XXXXXX";
    PCHECK(mkdtemp(name.data()) != nullptr);
    folder_ = name;
  }
  ~StoreTest() override {
    std::error_code ignored;
    fs::remove_all(folder_, ignored);
  }

  // Trains three sessions, and notes in `expected_` what has been acknowledged. Each of `runs` is
  // the steps between one start and its end; the last ends in a crash, whose files are returned.
  Files Train(const std::vector<int>& runs) {
    WriteFiles(folder_, {});
    expected_.clear();
    Files crashed;
    for (const int steps : runs) {
      std::vector<StoredSession> found;
      const auto store = Store::Open(folder_, kStoreLimits, found).value();
      for (const char* id : {"a", "b", "c"}) {
        if (!found.empty()) break;
        CHECK_OK(store->Add(expected_.emplace_back(SessionHead{.id = id}).head, {}, {}));
      }
      for (int i = 0; i < steps; ++i) Step(*store, expected_[random_() % expected_.size()]);
      CHECK_OK(store->Sync());
      crashed = ReadFiles(folder_);
    }
    return crashed;
  }

  void Step(Store& store, StoredSession& session) {
    const std::string& id = session.head.id;
    const uint64_t step = session.state.step;
    const ScalingChange change{step,
                               {{absl::StrCat("slot", random_() % 9), Format::kE4M3,
                                 static_cast<float>(1 + random_() % 99)}},
                               true,
                               step};
    session.layers["fc"] = std::make_shared<LayerRecord>("fc", step + 1, step + 1, step % 2 == 0);
    const int64_t position = store.Append(id, change, session.layers).value();
    ScalingState state(session.state);
    state.Apply(change);
    session.state = state.Export();
    if (random_() % 8 == 0) CHECK_OK(store.Compact(id, session.state, position));
    session.marks.moving = !session.marks.moving;
    CHECK_OK(store.Mark(id, session.marks));
  }

  // Opens `files`, and checks that they are whole or else refused and untouched.
  absl::Status Open(const Files& files) {
    WriteFiles(folder_, files);
    std::vector<StoredSession> found;
    const absl::Status opened = Store::Open(folder_, kStoreLimits, found).status();
    if (opened.ok()) {
      EXPECT_EQ(Describe(found), Describe(expected_));
    } else {
      EXPECT_THAT(opened.message(), HasSubstr("sessions.db"));
      EXPECT_THAT(opened.message(), HasSubstr("was left as it is"));
      EXPECT_TRUE(ReadFiles(folder_) == files) << opened;
    }
    return opened;
  }

  fs::path folder_;
  std::vector<StoredSession> expected_;
  std::mt19937 random_{1};  // NOLINT(bugprone-random-generator-seed): tests must repeat.
};

TEST_F(StoreTest, FlipsAndTruncationsLoseNothingInSilence) {
  int opened = 0;
  int refused = 0;
  // All in the log; most in the database; and a log that has been folded in and begun again.
  for (const auto& [runs, trials] : std::vector<std::pair<std::vector<int>, int>>{
           {{8}, 400}, {{60, 3}, 300}, {{60, 0}, 200}, {{130}, 100}}) {
    const Files whole = Train(runs);
    ASSERT_EQ(Open(whole), absl::OkStatus());
    for (int trial = 0; trial < trials; ++trial) {
      Files files = whole;
      constexpr std::array kNames = {"sessions.db", "sessions.db-wal", "sessions.db",
                                     "sessions.db-wal", "sessions.seq"};
      const char* name = kNames.at(random_() % kNames.size());
      if (files.at(name).empty()) name = kNames.front();
      std::string& bytes = files.at(name);
      size_t offset = random_() % bytes.size();
      // Headers lie at the start of a file, and rows at the end of a page.
      if (trial % 5 == 0) offset %= 128;
      if (trial % 5 == 1) offset = std::min((offset | 4095) - (random_() % 256), bytes.size() - 1);
      const bool cuts = random_() % 4 == 0;
      if (cuts) {
        bytes.resize(offset);
      } else {
        bytes[offset] = static_cast<char>(bytes[offset] ^ (1 << (random_() % 8)));
      }
      SCOPED_TRACE(absl::StrCat(name, cuts ? " cut at " : " flipped at ", offset));
      ++(Open(files).ok() ? opened : refused);
    }
  }
  EXPECT_GT(opened, 100);
  EXPECT_GT(refused, 100);
}

TEST_F(StoreTest, AFileThatIsMissingOrEmptyIsRefused) {
  const Files whole = Train({5, 5});
  for (const char* name : {"sessions.db", "sessions.db-wal"}) {
    Files files = whole;
    files.at(name).clear();
    EXPECT_TRUE(absl::IsDataLoss(Open(files))) << name;
    files.erase(name);
    EXPECT_TRUE(absl::IsDataLoss(Open(files))) << name;
  }
}

TEST_F(StoreTest, WithoutTheCountADamagedLogOpensAsFarAsItGoes) {
  Files files = Train({5, 5});
  files.at("sessions.db-wal").resize(100);
  EXPECT_THAT(Open(files).message(), HasSubstr("delete sessions.seq"));
  fs::remove(folder_ / "sessions.seq");
  std::vector<StoredSession> found;
  ASSERT_TRUE(Store::Open(folder_, kStoreLimits, found).ok());
  uint64_t steps = 0;
  for (const StoredSession& session : found) steps += session.state.step;
  EXPECT_EQ(steps, 5);
}

}  // namespace
}  // namespace fp8d
