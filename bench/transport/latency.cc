#include <numeric>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "bench/transport/measure.h"
#include "bench/transport/tables.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::bench {
namespace {

// A client with a connection, a session and an input of its own.
struct Caller {
  static absl::StatusOr<Caller> Open(const Setup& setup, client::Transport transport,
                                     const Pattern& pattern) {
    ABSL_ASSIGN_OR_RETURN(client::Client client, setup.Connect(transport));
    ABSL_ASSIGN_OR_RETURN(client::Session session, OpenSession(client));
    const bool on_gpu = transport == client::Transport::kCudaIpc;
    ABSL_ASSIGN_OR_RETURN(client::Tensor input,
                          pattern.Share(session, {256, 1024}, on_gpu ? setup.gpu : std::nullopt));
    Caller caller{std::move(client), std::move(session), std::move(input)};
    ABSL_ASSIGN_OR_RETURN(const client::QuantizedTensor first, caller.Cast());
    ABSL_RETURN_IF_ERROR(pattern.Check(first));
    return caller;
  }

  absl::StatusOr<client::QuantizedTensor> Cast() const {
    return session.Quantize(input.view(), {.scaling = client::Delayed{"x"}});
  }

  client::Client client;
  client::Session session;
  client::Tensor input;
};

// Every caller calls again as soon as it has its answer.
absl::StatusOr<std::vector<double>> SampleAll(const std::vector<Caller>& callers,
                                              absl::FunctionRef<absl::Status(const Caller&)> call) {
  std::vector<std::vector<double>> each(callers.size());
  ABSL_RETURN_IF_ERROR(client::internal::ParallelFor(
      callers.size(), callers.size(), [&](size_t i, size_t) -> absl::Status {
        ABSL_ASSIGN_OR_RETURN(each[i],
                              Sample([&] { return call(callers[i]); }, absl::Milliseconds(250)));
        return absl::OkStatus();
      }));
  std::vector<double> all;
  for (const std::vector<double>& some : each) all.insert(all.end(), some.begin(), some.end());
  return all;
}

}  // namespace

absl::Status MeasureLatency(const Setup& setup, Table& table) {
  using enum client::Transport;
  table["title"] = "Latency, C++: a delayed cast of 256x1024 bf16, beside an empty call";
  ABSL_ASSIGN_OR_RETURN(const Pattern pattern, Pattern::Make(client::DType::kBf16, 256 * 1024));
  for (const client::Transport transport : {kNetwork, kSharedMemory, kCudaIpc}) {
    if (transport == kCudaIpc && !setup.gpu) continue;
    std::vector<Caller> callers;
    for (const size_t count : {1, 8, 64}) {
      while (callers.size() < count) {
        ABSL_ASSIGN_OR_RETURN(Caller caller, Caller::Open(setup, transport, pattern));
        callers.push_back(std::move(caller));
      }
      ABSL_ASSIGN_OR_RETURN(const auto casts, SampleAll(callers, [](const Caller& caller) {
                              return caller.Cast().status();
                            }));
      ABSL_ASSIGN_OR_RETURN(const auto empties, SampleAll(callers, [](const Caller& caller) {
                              return caller.client.GetServerInfo().status();
                            }));
      const double mean = std::reduce(casts.begin(), casts.end()) / std::ssize(casts);
      const auto bytes = static_cast<double>(callers.front().input.bytes().size());
      table["rows"].push_back({{"Transport", Name(transport)},
                               {"Clients", count},
                               {"p50 µs", Quantile(casts, 0.5) * 1e6},
                               {"p99 µs", Quantile(casts, 0.99) * 1e6},
                               {"GB/s", count * bytes / mean / 1e9},
                               {"Empty p50 µs", Quantile(empties, 0.5) * 1e6},
                               {"Empty p99 µs", Quantile(empties, 0.99) * 1e6},
                               {"Over empty", Quantile(casts, 0.5) / Quantile(empties, 0.5)}});
    }
  }
  return absl::OkStatus();
}

}  // namespace fp8d::bench
