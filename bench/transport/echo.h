// The network's ceiling: a gRPC service that does no work.

#ifndef FP8D_BENCH_TRANSPORT_ECHO_H_
#define FP8D_BENCH_TRANSPORT_ECHO_H_

#include <cstddef>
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

// The median seconds to echo `bytes` in Cord chunks, as a client with `options` would send them.
absl::StatusOr<double> TimeStripedEcho(const std::string& address, std::span<const std::byte> bytes,
                                       const client::ClientOptions& options,
                                       const ChannelArguments& arguments);

// The same for a single call with a plain `bytes` field, under gRPC's default settings.
absl::StatusOr<double> TimePlainEcho(const std::string& address, std::span<const std::byte> bytes);

}  // namespace fp8d::bench

#endif  // FP8D_BENCH_TRANSPORT_ECHO_H_
