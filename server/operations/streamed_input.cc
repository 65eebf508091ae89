#include "server/operations/streamed_input.h"

#include <algorithm>
#include <atomic>

#include "absl/time/clock.h"
#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d {
namespace {

// All but the last band are multiples of this, which keeps their loads aligned.
constexpr uint64_t kBandBytes = 4 << 20;
// A call may wait this long, and 1 ms more for each band's worth of bytes that it has been given.
constexpr absl::Duration kGrace = absl::Milliseconds(5);
// With the timer's slack, that is about one band's time on the bus.
constexpr absl::Duration kPollPeriod = absl::Microseconds(20);

// Whether the job gives the same results when its elements are cast a range at a time.
bool Splits(const CastJob& job) {
  const Target& target = job.target;
  return IsFlat(job) && job.error == nullptr && target.recast == Recast::kNever &&
         (target.tensor_scale != 0 || !target.has_payload());
}

CastJob BandOf(CastJob job, uint64_t begin, uint64_t end) {
  Source& source = job.source;
  const uint64_t element_size = SizeOf(source.dtype);
  source.rows = 1;
  source.cols = static_cast<int64_t>((end - begin) / element_size);
  source.input = {static_cast<const std::byte*>(source.input.data) + begin, source.cols};
  if (Rows<uint8_t>& data = job.target.data) data = {data.data + begin / element_size, source.cols};
  return job;
}

}  // namespace

absl::Status StreamedInput::Copy(std::vector<Staging::Copy>& copies, Stream& stream) {
  const Addresses at = PoolAddresses();
  const auto* from = at.Of<std::byte>(place_);
  const auto found = std::ranges::find_if(copies, [&](const Staging::Copy& copy) {
    return at.Of(copy.from) == from && copy.bytes == bytes_;
  });
  if (found == copies.end()) {
    // Another tensor may name some of the same bytes.
    const auto overlaps = [&](const Staging::Copy& copy) {
      return copy.from.region == place_.region && copy.from.offset < place_.offset + bytes_ &&
             place_.offset < copy.from.offset + copy.bytes;
    };
    return std::ranges::any_of(copies, overlaps) ? AwaitWhole() : absl::OkStatus();
  }
  auto* to = at.Of<std::byte>(found->to);
  copies.erase(found);
  return ForEachBand(
      [&](uint64_t begin, uint64_t end) { stream.Copy(to + begin, from + begin, end - begin); });
}

absl::Status StreamedInput::Cast(std::vector<CastJob>& jobs, Stream& stream) {
  const auto found = std::ranges::find_if(jobs, [&](const CastJob& job) {
    const Source& source = job.source;
    return source.input.data == PoolAddresses().Of(place_) && Splits(job) &&
           source.rows * source.cols * SizeOf(source.dtype) == static_cast<int64_t>(bytes_);
  });
  if (found == jobs.end()) return absl::OkStatus();
  const CastJob whole = *found;
  jobs.erase(found);
  return ForEachBand([&](uint64_t begin, uint64_t end) {
    const CastJob band = BandOf(whole, begin, end);
    stream.Cast({&band, 1});
  });
}

absl::Status StreamedInput::ForEachBand(
    absl::FunctionRef<void(uint64_t begin, uint64_t end)> launch) {
  for (uint64_t begin = 0; begin < bytes_;) {
    if (!Await(std::min(begin + kBandBytes, bytes_))) {
      return WithReason("INPUT_LATE",
                        absl::FailedPreconditionError(absl::StrCat(
                            "the streamed input came too slowly, with ", written_, " of its ",
                            bytes_, " bytes written; send the call again once it is whole")));
    }
    const uint64_t end = written_ == bytes_ ? bytes_ : written_ / kBandBytes * kBandBytes;
    launch(begin, end);
    begin = end;
  }
  return absl::OkStatus();
}

bool StreamedInput::Await(uint64_t bytes) {
  const absl::Duration start = MonotonicNow() - waited_;
  while (true) {
    // The clock is read first, so that a pause of this thread does not count against the client.
    waited_ = MonotonicNow() - start;
    written_ =
        std::clamp(std::atomic_ref(progress_).load(std::memory_order_acquire), written_, bytes_);
    if (written_ >= bytes) return true;
    if (waited_ > kGrace + absl::Milliseconds(written_ / kBandBytes)) return false;
    absl::SleepFor(kPollPeriod);
  }
}

}  // namespace fp8d
