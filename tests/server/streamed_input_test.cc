#include "server/operations/streamed_input.h"

#include <gmock/gmock.h>

#include <cstring>

#include "server/base/errors.h"
#include "server/operations/dropping_stream.h"
#include "tests/kernels/fixture.h"

namespace fp8d {
namespace {

constexpr int64_t kRows = 2051;
constexpr int64_t kCols = 2053;
constexpr uint64_t kBytes = kRows * kCols * sizeof(float);
// More than a band, and no multiple of an element's size.
constexpr uint64_t kStride = (5 << 20) + 3;

// Plays a client that writes the next stride of its input after each of the server's launches.
// What it has not written is NaN.
class SlowClient {
 public:
  SlowClient(KernelTest& test, uint64_t stops_at)
      : values(test.Normal(DType::kFp32, kRows * kCols)),
        memory_(test.backend().Share(MemorySpace::kStaging, 17 << 20).value()),
        region_{{kBytes}, memory_->data},
        stops_at_(stops_at),
        stream(test.stream(), call_, false) {
    std::memset(memory_->data, 0xFF, kBytes);
    reference::Put(values, DType::kFp32, 7, std::numeric_limits<double>::infinity());
    reference::Put(values, DType::kFp32, kRows * kCols - 1, 100);
    Write();
    call_.is_abandoned = [this, &test](bool) {
      // This runs before a launch, so the bytes for it are written, and the last one has ended.
      test.Finish();
      ++launches;
      Write();
      return false;
    };
  }

  Place place() const { return {&region_, 0}; }
  const void* data() const { return region_.base; }

  Bytes values;
  uint64_t progress = 0;
  int launches = 0;

 private:
  void Write() {
    const uint64_t end = std::min(progress + kStride, stops_at_);
    std::memcpy(region_.base + progress, values.data() + progress, end - progress);
    progress = end;
  }

  const std::shared_ptr<const SharedMemory> memory_;
  const PooledRegion region_;
  const uint64_t stops_at_;
  Call call_;

 public:
  DroppingStream stream;
};

FP8D_KERNEL_SUITE(StreamedInputTest);

CastJob FlatJob(KernelTest& test, const void* input, float scale) {
  const size_t scratch = test.backend().ScratchBytes(kRows, kCols, kTensorGroup);
  return {.source = {.rows = kRows, .cols = kCols, .input = {input, kCols}},
          .target = {.tensor_scale = scale,
                     .data = {scale != 0 ? test.Poisoned<uint8_t>(kRows * kCols) : nullptr, kCols},
                     .tally = test.Zeroed<Tally>(),
                     .scratch = test.Zeroed<uint8_t>(scratch)}};
}

TEST_P(StreamedInputTest, CastsAndMeasuresInBandsAsInOnePiece) {
  for (const float scale : {200.0f, 0.0f}) {
    SlowClient client(*this, kBytes);
    const CastJob whole = FlatJob(*this, Upload(client.values), scale);
    CastJob banded = FlatJob(*this, client.data(), scale);
    banded.over_bus = true;
    stream().Cast({&whole, 1});
    std::vector<CastJob> jobs = {whole, banded};
    StreamedInput input(client.place(), kBytes, client.progress);
    ASSERT_EQ(input.Cast(jobs, client.stream), absl::OkStatus());
    EXPECT_EQ(jobs.size(), 1);
    EXPECT_EQ(client.launches, 4);

    const Tally found = Download(banded.target.tally, 1)[0];
    EXPECT_EQ(found.amax, 100);
    EXPECT_EQ(found.nonfinite, 1);
    EXPECT_EQ(found.clipped, Download(whole.target.tally, 1)[0].clipped);
    if (scale == 0) continue;
    EXPECT_GT(found.clipped, 0);
    EXPECT_TRUE(Download(banded.target.data.data, kRows * kCols) ==
                Download(whole.target.data.data, kRows * kCols));
  }
}

TEST_P(StreamedInputTest, CopiesInBands) {
  SlowClient client(*this, kBytes);
  auto* copy = Poisoned<uint8_t>(kBytes);
  const PooledRegion to{{kBytes}, reinterpret_cast<std::byte*>(copy)};
  std::vector<Staging::Copy> copies = {{{&to, 0}, client.place(), kBytes}};
  StreamedInput input(client.place(), kBytes, client.progress);
  ASSERT_EQ(input.Copy(copies, client.stream), absl::OkStatus());
  EXPECT_TRUE(copies.empty());
  EXPECT_EQ(client.launches, 4);
  EXPECT_TRUE(Download(copy, kBytes) == client.values);
}

TEST_P(StreamedInputTest, HoldsBackOtherCopiesOfItsBytes) {
  SlowClient client(*this, kBytes);
  StreamedInput input(client.place(), kBytes, client.progress);
  std::vector<Staging::Copy> copies = {{{}, {client.place().region, kBytes}, 4}};
  EXPECT_EQ(input.Copy(copies, client.stream), absl::OkStatus());
  copies[0].from.offset -= 1;
  EXPECT_EQ(input.Copy(copies, client.stream).GetPayload(kReasonKey), "INPUT_LATE");
}

TEST_P(StreamedInputTest, GivesUpOnAClientThatStopsAByteShort) {
  SlowClient client(*this, kBytes - 1);
  std::vector<CastJob> jobs = {FlatJob(*this, client.data(), 1)};
  const Tally* tally = jobs[0].target.tally;
  const absl::Status status =
      StreamedInput(client.place(), kBytes, client.progress).Cast(jobs, client.stream);
  EXPECT_EQ(status.GetPayload(kReasonKey), "INPUT_LATE");
  EXPECT_LT(Download(tally, 1)[0].amax, 100);
}

}  // namespace
}  // namespace fp8d
