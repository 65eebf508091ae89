#include <functional>
#include <vector>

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
  const std::function<absl::Status()> works[] = {
      [&] { return client.Quantize(input).status(); },
      StripedEcho(setup.echo_address, input.bytes, setup.options, setup.echo_arguments)};
  // They take turns, since a shared machine's speed drifts by more than they differ.
  std::vector<double> seconds[2];
  for (int turn = 0; turn < 16; ++turn) {
    ABSL_ASSIGN_OR_RETURN(const auto some, Sample(works[turn % 2], absl::Milliseconds(100)));
    seconds[turn % 2].insert(seconds[turn % 2].end(), some.begin(), some.end());
  }
  const double ours = Quantile(seconds[0], 0.5);
  const double echo = Quantile(seconds[1], 0.5);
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
