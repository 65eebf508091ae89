#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "bench/transport/measure.h"
#include "bench/transport/tables.h"

namespace fp8d::bench {

absl::Status MeasureNetwork(const Setup& setup, Table& table) {
  const client::Shape shape = setup.large_shape();
  ABSL_ASSIGN_OR_RETURN(const Pattern pattern,
                        Pattern::Make(client::DType::kBf16, shape[0] * shape[1]));
  const client::TensorView input = pattern.View(shape);
  const double gigabytes = static_cast<double>(input.bytes.size()) / 1e9;
  table["title"] = absl::StrCat("Network, C++: ", input.bytes.size() >> 20,
                                " MiB of bf16 over loopback TCP, beside a bare echo service");
  ABSL_ASSIGN_OR_RETURN(const client::Client client, setup.Connect(client::Transport::kNetwork));
  ABSL_ASSIGN_OR_RETURN(const client::QuantizedTensor cast, client.Quantize(input));
  ABSL_RETURN_IF_ERROR(pattern.Check(cast));
  ABSL_ASSIGN_OR_RETURN(const double ours,
                        MedianSeconds([&] { return client.Quantize(input).status(); }));
  ABSL_ASSIGN_OR_RETURN(const double echo, TimeStripedEcho(setup.echo_address, input.bytes,
                                                           setup.options, setup.echo_arguments));
  Table& row = table["rows"].emplace_back(Table{{"Connections", setup.options.connections},
                                                {"Chunk KiB", setup.options.chunk_bytes >> 10},
                                                {"In flight", setup.options.calls_in_flight},
                                                {"ms", ours * 1e3},
                                                {"GB/s", gigabytes / ours},
                                                {"Ceiling GB/s", gigabytes / echo},
                                                {"Share", echo / ours}});
  if (!setup.plain_call) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(
      const double half,
      TimePlainEcho(setup.echo_address, input.bytes.first(input.bytes.size() / 2)));
  row["Plain call GB/s"] = gigabytes / (2 * half);
  row["Speed-up"] = 2 * half / ours;
  return absl::OkStatus();
}

}  // namespace fp8d::bench
