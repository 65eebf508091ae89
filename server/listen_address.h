#ifndef FP8D_SERVER_LISTEN_ADDRESS_H_
#define FP8D_SERVER_LISTEN_ADDRESS_H_

#include <string>
#include <string_view>

#include "absl/status/status.h"

namespace fp8d {

// Checks "HOST:PORT". gRPC would take a bare host for port 443, and a bare number for a host.
absl::Status CheckTcpAddress(std::string_view address);

// Checks "HOST:PORT" or "unix:PATH". gRPC would replace a Unix socket that is in use.
absl::Status CheckListenAddress(std::string_view address);

// Whether only this machine can reach the address.
bool IsLocal(std::string_view address);

// The address with its port replaced, if it has one.
std::string WithPort(std::string_view address, int port);

}  // namespace fp8d

#endif  // FP8D_SERVER_LISTEN_ADDRESS_H_
