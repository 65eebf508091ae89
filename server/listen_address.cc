#include "server/listen_address.h"

#include <arpa/inet.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "server/base/errors.h"

namespace fp8d {

absl::Status CheckTcpAddress(std::string_view address) {
  const size_t colon = address.rfind(':');
  uint32_t port = 0;
  if (colon == std::string_view::npos || colon == 0 ||
      !absl::SimpleAtoi(address.substr(colon + 1), &port) || port > 65535) {
    return Invalid(Quote(address), " is not HOST:PORT");
  }
  return absl::OkStatus();
}

absl::Status CheckListenAddress(std::string_view address) {
  if (!absl::ConsumePrefix(&address, "unix:")) return CheckTcpAddress(address);
  sockaddr_un name{.sun_family = AF_UNIX};
  if (address.empty() || address.size() >= sizeof name.sun_path) {
    return Invalid("a Unix socket's path must have 1 to ", sizeof name.sun_path - 1, " bytes");
  }
  address.copy(name.sun_path, address.size());
  const int probe = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (probe < 0) return absl::ErrnoToStatus(errno, "cannot make a Unix socket");
  const bool in_use = connect(probe, reinterpret_cast<const sockaddr*>(&name), sizeof name) == 0;
  close(probe);
  return in_use ? absl::UnavailableError(absl::StrCat("another server listens on ", Quote(address)))
                : absl::OkStatus();
}

bool IsLocal(std::string_view address) {
  const std::string host(address.substr(0, address.rfind(':')));
  in_addr ipv4{};
  return address.starts_with("unix:") || host == "localhost" || host == "[::1]" ||
         (inet_pton(AF_INET, host.c_str(), &ipv4) == 1 &&
          ntohl(ipv4.s_addr) >> 24 == IN_LOOPBACKNET);
}

std::string WithPort(std::string_view address, int port) {
  if (address.starts_with("unix:")) return std::string(address);
  return absl::StrCat(address.substr(0, address.rfind(':')), ":", port);
}

}  // namespace fp8d
