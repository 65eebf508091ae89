#include "bench/transport/child.h"

#include <fcntl.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <string_view>

#include "absl/strings/str_cat.h"

namespace fp8d::bench {

absl::StatusOr<std::unique_ptr<Child>> Child::Start(std::vector<std::string> command) {
  std::vector<char*> arguments(command.size() + 1);
  for (size_t i = 0; i < command.size(); ++i) arguments[i] = command[i].data();
  int ends[2];
  if (pipe2(ends, O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "pipe");
  const pid_t pid = fork();
  if (pid < 0) return absl::ErrnoToStatus(errno, "fork");
  if (pid == 0) {
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    dup2(ends[1], STDOUT_FILENO);
    execv(arguments[0], arguments.data());
    _exit(1);
  }
  close(ends[1]);
  std::unique_ptr<Child> child(new Child(pid, ends[0]));
  std::string line;
  for (char next = 0; next != '\n' && read(ends[0], &next, 1) == 1;) line += next;
  constexpr std::string_view kKey = "listen=";
  const size_t key = line.find(kKey);
  if (key == std::string::npos) {
    return absl::UnavailableError(absl::StrCat(command[0], " did not start"));
  }
  line.erase(0, key + kKey.size());
  child->address_ = line.substr(0, line.find_first_of(", \n"));
  return child;
}

Child::~Child() {
  kill(pid_, SIGTERM);
  waitpid(pid_, nullptr, 0);
  close(output_);
}

}  // namespace fp8d::bench
