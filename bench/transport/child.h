#ifndef FP8D_BENCH_TRANSPORT_CHILD_H_
#define FP8D_BENCH_TRANSPORT_CHILD_H_

#include <sys/types.h>

#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"

namespace fp8d::bench {

// A server in a process of its own, which ends with this object or with the thread that started it.
class Child {
 public:
  // Waits for the line that has "listen=ADDRESS".
  static absl::StatusOr<std::unique_ptr<Child>> Start(std::vector<std::string> command);
  Child(const Child&) = delete;
  Child& operator=(const Child&) = delete;
  ~Child();

  // The first that it listens on.
  const std::string& address() const { return address_; }

 private:
  Child(pid_t pid, int output) : pid_(pid), output_(output) {}

  const pid_t pid_;
  const int output_;
  std::string address_;
};

}  // namespace fp8d::bench

#endif  // FP8D_BENCH_TRANSPORT_CHILD_H_
