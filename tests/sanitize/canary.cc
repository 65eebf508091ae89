// Commits the fault that its argument names. A sanitizer run starts by checking that each is
// reported, since a run that cannot report looks like a clean one.

#include <climits>
#include <memory>
#include <string_view>
#include <thread>

#include "absl/synchronization/mutex.h"

namespace {

int Count(absl::Mutex& first, absl::Mutex& second) {
  int count = 0;
  const auto add = [&count](absl::Mutex* mutex) {
    for (int i = 0; i < 1000; ++i) {
      const absl::MutexLock lock(*mutex);
      ++count;
    }
  };
  std::thread one(add, &first);
  std::thread other(add, &second);
  one.join();
  other.join();
  return count;
}

}  // namespace

int main(int argc, char** argv) {
  const std::string_view fault = argc > 1 ? argv[1] : "";
  absl::Mutex mutex;
  absl::Mutex wrong_mutex;
  volatile int result = Count(mutex, fault == "race" ? wrong_mutex : mutex);
  if (fault == "overrun") result = std::make_unique<int[]>(argc)[argc];
  if (fault == "overflow") result = result + INT_MAX;
  if (fault == "leak") std::thread([&result] { result = *new volatile int(0); }).join();
}
