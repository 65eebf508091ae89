#ifndef FP8D_BENCH_TRANSPORT_TABLES_H_
#define FP8D_BENCH_TRANSPORT_TABLES_H_

#include <nlohmann/json.hpp>
#include <optional>
#include <string>

#include "absl/status/status.h"
#include "bench/transport/echo.h"
#include "fp8d/client.h"

namespace fp8d::bench {

struct Setup {
  // `options` with this transport insisted on, at the address that it needs.
  absl::StatusOr<client::Client> Connect(client::Transport transport) const {
    client::ClientOptions insisting = options;
    insisting.transport = transport;
    return client::Client::Connect(
        transport == client::Transport::kNetwork ? tcp_address : unix_address, insisting);
  }

  // The bf16 tensor of the throughput tables: 128 MiB, or a quarter of that on the CPU.
  client::Shape large_shape() const { return {gpu ? 16384 : 4096, 4096}; }

  std::string tcp_address;
  std::string unix_address;
  std::string echo_address;
  // Absent for a server on the CPU.
  std::optional<client::Gpu> gpu;
  client::ClientOptions options;
  ChannelArguments echo_arguments;
  // It takes seconds, and no setting changes it.
  bool plain_call = true;
};

// {"title": ..., "rows": [{heading: value}]}. A failure leaves the rows that came before it.
using Table = nlohmann::ordered_json;

absl::Status MeasureNetwork(const Setup& setup, Table& table);
absl::Status MeasureSharedMemory(const Setup& setup, Table& table);
absl::Status MeasureShards(const Setup& setup, Table& table);
absl::Status MeasureLatency(const Setup& setup, Table& table);

}  // namespace fp8d::bench

#endif  // FP8D_BENCH_TRANSPORT_TABLES_H_
