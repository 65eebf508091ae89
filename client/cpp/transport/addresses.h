// From the text that Client::Connect takes to the address of each server.

#ifndef FP8D_CLIENT_CPP_TRANSPORT_ADDRESSES_H_
#define FP8D_CLIENT_CPP_TRANSPORT_ADDRESSES_H_

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"

namespace fp8d::client::internal {

struct Address {
  bool operator==(const Address&) const = default;

  // As in "fp8d:50051 (10.0.0.7:50051)".
  std::string Describe() const;

  // What gRPC connects to; empty for a channel of the caller's.
  std::string target;
  // The "NAME:PORT" that it was resolved from, if any. Certificates are checked against it.
  std::string authority;
};

absl::StatusOr<std::vector<std::string>> SplitAddresses(std::string_view list);

// Whether it is "NAME:PORT", and so may stand for other servers tomorrow.
bool IsHostName(std::string_view address);

// Each IP address of a host name. Any other address stands for itself.
absl::StatusOr<std::vector<Address>> Resolve(const std::string& address);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_ADDRESSES_H_
