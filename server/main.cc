#include <malloc.h>
#include <semaphore.h>
#include <sys/resource.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdlib>
#include <iostream>
#include <thread>

#include "absl/log/globals.h"
#include "absl/log/initialize.h"
#include "absl/log/log.h"
#include "absl/status/status_macros.h"
#include "absl/time/clock.h"
#include "server/base/clock.h"
#include "server/flags.h"
#include "server/json_log.h"
#include "server/server.h"

namespace fp8d {
namespace {

// After the grace, for dropped calls to unwind and for the store to close.
constexpr absl::Duration kTimeToClose = absl::Seconds(1);

// Posted to stop the server. The BLAS starts threads before main(), so any thread may get a signal.
sem_t stop;
// Whether the last post came from SIGTERM.
std::atomic<bool> terminated = false;

void OnSignal(int signal) {
  terminated = signal == SIGTERM;
  sem_post(&stop);
}

// Meanwhile hands back the free pages that lie between blocks in use. malloc would keep them, and
// the resident size would creep up.
void AwaitStop() {
  constexpr absl::Duration kTrimPeriod = absl::Seconds(30);
  while (true) {
    const timespec due = absl::ToTimespec(absl::Now() + kTrimPeriod);
    if (sem_timedwait(&stop, &due) == 0) return;
    if (errno == ETIMEDOUT) malloc_trim(0);
  }
}

// Waits for the sessions, until the grace has passed or `stop` is posted again.
void Drain(Server& server, absl::Duration grace) {
  const absl::Duration end = MonotonicNow() + grace;
  LOG(INFO) << "draining";
  server.Drain(grace / 2);
  while (server.Undrained() > 0 && MonotonicNow() < end && sem_trywait(&stop) != 0) {
    absl::SleepFor(absl::Milliseconds(20));
  }
}

// Ends the process if it still runs at `end`. A kernel cannot be interrupted, and the store needs
// no orderly exit.
std::jthread ExitAt(absl::Duration end, int status) {
  return std::jthread([end, status](const std::stop_token& exiting) {
    while (!exiting.stop_requested()) {
      if (MonotonicNow() > end) {
        LOG(WARNING) << "exiting in the middle of a call (--shutdown_grace)";
        std::_Exit(status);
      }
      absl::SleepFor(absl::Milliseconds(10));
    }
  });
}

// Returns when the server has stopped: cleanly on a signal, or with the error of its device or
// disk.
absl::Status Serve(int argc, char** argv) {
  absl::SetStderrThreshold(absl::LogSeverity::kInfo);
  ABSL_ASSIGN_OR_RETURN(CommandLine command_line, ParseCommandLine(argc, argv));
  absl::InitializeLog();
  if (command_line.json_log) LogAsJson();

  sem_init(&stop, 0, 0);
  for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, OnSignal);
  for (const int signal : {SIGPIPE, SIGXFSZ}) std::signal(signal, SIG_IGN);
  // Calls free and take again blocks of a few MiB. By default, malloc would hand those back to the
  // kernel and fault them in anew each time.
  mallopt(M_MMAP_THRESHOLD, 16 << 20);  // NOLINT(concurrency-mt-unsafe)
  mallopt(M_TRIM_THRESHOLD, 32 << 20);  // NOLINT(concurrency-mt-unsafe)
  // malloc would reserve 64 MiB for each of up to eight arenas a core.
  if (rlimit space{}; getrlimit(RLIMIT_AS, &space) == 0 && space.rlim_cur != RLIM_INFINITY) {
    mallopt(M_ARENA_MAX, 2);  // NOLINT(concurrency-mt-unsafe)
  }
  // Each connection and each shared buffer holds a descriptor.
  if (rlimit files{}; getrlimit(RLIMIT_NOFILE, &files) == 0) {
    files.rlim_cur = files.rlim_max;
    setrlimit(RLIMIT_NOFILE, &files);
  }
  absl::Status failure;
  std::atomic<bool> failed = false;
  command_line.server.on_device_failure = [&](const absl::Status& status) {
    failure = status;
    failed = true;
    sem_post(&stop);
  };

  ABSL_ASSIGN_OR_RETURN(auto server, Server::Start(command_line.server));
  // Scripts read this line to learn the ports.
  std::cout << "fp8d ready: " << server->Describe() << '\n' << std::flush;

  AwaitStop();
  const absl::Duration end = MonotonicNow() + command_line.shutdown_grace;
  if (terminated) Drain(*server, command_line.shutdown_grace);
  LOG(INFO) << "stopping";
  const std::jthread watchdog = ExitAt(end + kTimeToClose, failed ? 1 : 0);
  server->Shutdown(end - MonotonicNow());
  server.reset();
  return failure;
}

}  // namespace
}  // namespace fp8d

int main(int argc, char** argv) {
  const absl::Status status = fp8d::Serve(argc, argv);
  if (!status.ok()) std::cerr << "fp8d: " << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
