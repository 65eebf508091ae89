#include "client/cli/checkpoint/workers.h"

#include <unistd.h>

#include <atomic>
#include <iostream>
#include <numeric>
#include <string>
#include <thread>

#include "absl/strings/str_format.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/cli/text/text.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::cli {
namespace {

// Each holds one piece and its result, which bounds the memory. They wait for the disk and the
// server, so their number does not follow the cores'.
constexpr int kWorkers = 8;

std::string ProgressLine(uint64_t done, uint64_t total, double bytes_per_second) {
  constexpr int kWidth = 20;
  const double share = total == 0 ? 1 : static_cast<double>(done) / static_cast<double>(total);
  std::string line = absl::StrFormat(
      "[%-*s] %3d%%  %s of %s", kWidth, std::string(static_cast<size_t>(share * kWidth), '#'),
      static_cast<int>(share * 100), FormatBytes(done), FormatBytes(total));
  if (bytes_per_second >= 1) {
    const auto left = static_cast<int64_t>(static_cast<double>(total - done) / bytes_per_second);
    absl::StrAppendFormat(&line, "  %s/s  %d:%02d left",
                          FormatBytes(static_cast<uint64_t>(bytes_per_second)), left / 60,
                          left % 60);
  }
  return line;
}

// A terminal gets one line that is redrawn and then erased; a log gets a line now and then.
void ShowProgress(const std::atomic<uint64_t>& done, uint64_t earlier, uint64_t total,
                  const absl::Notification& ended) {
  const bool terminal = isatty(STDERR_FILENO) != 0;
  const absl::Time start = absl::Now();
  const auto line = [&] {
    const uint64_t bytes = done;
    const double seconds = absl::ToDoubleSeconds(absl::Now() - start);
    return ProgressLine(earlier + bytes, earlier + total,
                        seconds > 0 ? static_cast<double>(bytes) / seconds : 0);
  };
  if (terminal) {
    do {
      std::cerr << "\r" + line() + "\x1b[K";
    } while (!ended.WaitForNotificationWithTimeout(absl::Milliseconds(200)));
    std::cerr << "\r\x1b[K";
    return;
  }
  while (!ended.WaitForNotificationWithTimeout(absl::Seconds(10))) std::cerr << line() + "\n";
}

}  // namespace

absl::Status RunWorkers(std::span<const uint64_t> bytes, uint64_t earlier_bytes,
                        absl::FunctionRef<absl::Status(size_t index)> work,
                        absl::FunctionRef<absl::Status()> tick) {
  const uint64_t total = std::accumulate(bytes.begin(), bytes.end(), uint64_t{0});
  std::atomic<uint64_t> done = 0;
  absl::Notification ended;
  // Read by others only once `tick_failed` is set, or the ticker has ended.
  absl::Status ticked;
  std::atomic<bool> tick_failed = false;
  const std::jthread progress([&] { ShowProgress(done, earlier_bytes, total, ended); });
  std::jthread ticker([&] {
    while (ticked.ok() && !ended.WaitForNotificationWithTimeout(absl::Seconds(1))) ticked = tick();
    tick_failed = !ticked.ok();
  });
  const absl::Status result =
      client::internal::ParallelFor(bytes.size(), kWorkers, [&](size_t index, size_t) {
        absl::Status status = tick_failed ? ticked : work(index);
        done += bytes[index];
        return status;
      });
  ended.Notify();
  ticker.join();
  return result.ok() ? ticked : result;
}

}  // namespace fp8d::cli
