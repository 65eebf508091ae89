#include "client/cpp/transport/addresses.h"

#include <arpa/inet.h>
#include <netdb.h>

#include <algorithm>
#include <array>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"

namespace fp8d::client::internal {
namespace {

std::pair<std::string, std::string> HostAndPort(std::string_view address) {
  return absl::StrSplit(address, absl::MaxSplits(':', 1));
}

}  // namespace

std::string Address::Describe() const {
  return authority.empty() ? target : absl::StrCat(authority, " (", target, ")");
}

absl::StatusOr<std::vector<std::string>> SplitAddresses(std::string_view list) {
  std::vector<std::string> addresses = absl::StrSplit(list, ',');
  for (std::string& address : addresses) {
    absl::StripAsciiWhitespace(&address);
    if (!address.empty()) continue;
    return absl::InvalidArgumentError(
        absl::StrCat("an address in \"", absl::Utf8SafeCEscape(list),
                     "\" is empty; give HOST:PORT or unix:PATH, with commas between"));
  }
  return addresses;
}

bool IsHostName(std::string_view address) {
  const auto [host, port] = HostAndPort(address);
  in_addr literal{};
  return !host.empty() && host != "unix" && host != "unix-abstract" && !port.empty() &&
         std::ranges::all_of(port, absl::ascii_isdigit) &&
         inet_pton(AF_INET, host.c_str(), &literal) == 0;
}

absl::StatusOr<std::vector<Address>> Resolve(const std::string& address) {
  if (!IsHostName(address)) return std::vector<Address>{{address}};
  const auto [host, port] = HostAndPort(address);
  const addrinfo hints{.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  if (const int error = getaddrinfo(host.c_str(), nullptr, &hints, &found); error != 0) {
    return absl::UnavailableError(
        absl::StrCat("no fp8d server answers at ", address, ": ", gai_strerror(error)));
  }
  const absl::Cleanup free_list = [found] { freeaddrinfo(found); };
  std::vector<Address> addresses;
  for (const addrinfo* entry = found; entry != nullptr; entry = entry->ai_next) {
    std::array<char, NI_MAXHOST> ip{};
    if (getnameinfo(entry->ai_addr, entry->ai_addrlen, ip.data(), ip.size(), nullptr, 0,
                    NI_NUMERICHOST) != 0) {
      continue;
    }
    const bool v6 = entry->ai_family == AF_INET6;
    Address next{absl::StrCat(v6 ? "[" : "", ip.data(), v6 ? "]:" : ":", port), address};
    if (std::ranges::find(addresses, next) == addresses.end()) addresses.push_back(std::move(next));
  }
  return addresses;
}

}  // namespace fp8d::client::internal
