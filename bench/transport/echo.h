// The network's ceiling: a gRPC service that does no work.

#ifndef FP8D_BENCH_TRANSPORT_ECHO_H_
#define FP8D_BENCH_TRANSPORT_ECHO_H_

#include <cstddef>
#include <functional>
#include <map>
#include <span>
#include <string>

#include "absl/status/statusor.h"
#include "fp8d/client.h"

namespace fp8d::bench {

// gRPC's integer channel arguments, by name.
using ChannelArguments = std::map<std::string, int>;

// Prints "listen=ADDRESS" and serves on loopback until the process is ended.
absl::Status ServeEcho(const ChannelArguments& arguments);

// Echoes `bytes` in Cord chunks at each call, as a client with `options` would send them.
std::function<absl::Status()> StripedEcho(const std::string& address,
                                          std::span<const std::byte> bytes,
                                          const client::ClientOptions& options,
                                          const ChannelArguments& arguments);

// The median seconds of a single call with a plain `bytes` field, under gRPC's default settings.
absl::StatusOr<double> TimePlainEcho(const std::string& address, std::span<const std::byte> bytes);

}  // namespace fp8d::bench

#endif  // FP8D_BENCH_TRANSPORT_ECHO_H_
