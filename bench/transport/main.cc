// Times each transport of the C++ client, as a caller sees it, beside its ceiling.

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <filesystem>
#include <iostream>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_split.h"
#include "bench/transport/child.h"
#include "bench/transport/tables.h"

namespace fp8d::bench {
namespace {

constexpr char kUsage[] = R"(usage: fp8d_transport_bench --server-binary PATH [FLAGS]
  --device cpu|cuda      the server's; default: cpu, with smaller tensors
  --json                 print a list of {"title", "rows"}
  --table NAME           only network, shared_memory, shards or latency
  --connections N[,N...] with the next two, the client's network settings. The network table has
  --chunk-kib N[,N...]   a row for each combination
  --in-flight N[,N...]
  --echo-arg NAME=N      one more gRPC channel argument for both ends of the echo; repeatable
)";

struct Flags {
  std::string server_binary;
  std::string device = "cpu";
  std::string table;
  bool json = false;
  bool serve_echo = false;
  std::vector<int> connections = {client::ClientOptions().connections};
  std::vector<int> chunk_kib = {static_cast<int>(client::ClientOptions().chunk_bytes >> 10)};
  std::vector<int> in_flight = {client::ClientOptions().calls_in_flight};
  ChannelArguments echo_arguments;
};

bool ParseList(std::string_view text, std::vector<int>& list) {
  list.clear();
  for (const std::string_view item : absl::StrSplit(text, ',')) {
    if (!absl::SimpleAtoi(item, &list.emplace_back()) || list.back() < 1) return false;
  }
  return true;
}

bool ParseFlag(std::string_view name, std::string_view value, Flags& flags) {
  if (name == "--server-binary") return !(flags.server_binary = value).empty();
  if (name == "--device") return (flags.device = value) == "cpu" || value == "cuda";
  if (name == "--table") return !(flags.table = value).empty();
  if (name == "--connections") return ParseList(value, flags.connections);
  if (name == "--chunk-kib") return ParseList(value, flags.chunk_kib);
  if (name == "--in-flight") return ParseList(value, flags.in_flight);
  const std::pair<std::string, std::string> argument = absl::StrSplit(value, '=');
  return name == "--echo-arg" &&
         absl::SimpleAtoi(argument.second, &flags.echo_arguments[argument.first]);
}

absl::StatusOr<Flags> ParseFlags(int argc, char** argv) {
  Flags flags;
  for (int i = 1; i < argc; ++i) {
    const std::string_view word = argv[i];
    if (word == "--json" || word == "--serve-echo") {
      (word == "--json" ? flags.json : flags.serve_echo) = true;
      continue;
    }
    std::pair<std::string_view, std::string_view> flag =
        absl::StrSplit(word, absl::MaxSplits('=', 1));
    if (flag.first == word && i + 1 < argc) flag.second = argv[++i];
    if (!ParseFlag(flag.first, flag.second, flags)) {
      return absl::InvalidArgumentError(absl::StrCat("cannot read ", word, "\n", kUsage));
    }
  }
  if (flags.server_binary.empty() && !flags.serve_echo) return absl::InvalidArgumentError(kUsage);
  return flags;
}

absl::Status SweepNetwork(const Flags& flags, Setup setup, Table& table) {
  for (const int connections : flags.connections) {
    for (const int chunk_kib : flags.chunk_kib) {
      for (const int in_flight : flags.in_flight) {
        setup.options.connections = connections;
        setup.options.chunk_bytes = static_cast<uint64_t>(chunk_kib) << 10;
        setup.options.calls_in_flight = in_flight;
        ABSL_RETURN_IF_ERROR(MeasureNetwork(setup, table));
        setup.plain_call = false;
      }
    }
  }
  return absl::OkStatus();
}

void PrintText(const Table& table) {
  std::cout << table["title"].get<std::string>() << '\n';
  for (const Table& row : table["rows"]) {
    for (const auto& [heading, value] : row.items()) {
      std::cout << "  " << heading << ": "
                << (value.is_number_float() ? absl::StrFormat("%.2f", value.get<double>())
                                            : value.dump());
    }
    std::cout << '\n';
  }
}

// Prints each table as soon as it is whole, and goes on after one has failed.
absl::Status RunTables(const Flags& flags, const Setup& setup) {
  const auto network = [&](const Setup& base, Table& to) { return SweepNetwork(flags, base, to); };
  using Measure = absl::FunctionRef<absl::Status(const Setup&, Table&)>;
  const std::pair<std::string_view, Measure> tables[] = {{"network", network},
                                                         {"shared_memory", MeasureSharedMemory},
                                                         {"shards", MeasureShards},
                                                         {"latency", MeasureLatency}};
  absl::Status status;
  int printed = 0;
  for (const auto& [name, measure] : tables) {
    if (!flags.table.empty() && flags.table != name) continue;
    Table table = {{"title", name}, {"rows", Table::array()}};
    if (const absl::Status result = measure(setup, table); !result.ok()) {
      table["rows"].push_back({{"Error", result.ToString()}});
      status.Update(result);
    }
    if (flags.json) {
      std::cout << (printed == 0 ? "[" : ",\n") << table.dump();
    } else {
      PrintText(table);
    }
    std::cout.flush();
    ++printed;
  }
  if (printed == 0) return absl::InvalidArgumentError(absl::StrCat("no such table\n", kUsage));
  if (flags.json) std::cout << "]\n";
  return status;
}

absl::Status Run(int argc, char** argv) {
  ABSL_ASSIGN_OR_RETURN(const Flags flags, ParseFlags(argc, argv));
  if (flags.serve_echo) return ServeEcho(flags.echo_arguments);
  std::string folder = std::filesystem::temp_directory_path() / "fp8d-bench-XXXXXX";
  if (mkdtemp(folder.data()) == nullptr) return absl::ErrnoToStatus(errno, folder);
  const absl::Cleanup remove_folder = [&] { std::filesystem::remove_all(folder); };

  Setup setup{.unix_address = absl::StrCat("unix:", folder, "/socket"),
              .echo_arguments = flags.echo_arguments};
  if (flags.device == "cuda") setup.gpu = client::Gpu{};
  ABSL_ASSIGN_OR_RETURN(const auto server,
                        Child::Start({flags.server_binary, "--metrics_listen=", "--minloglevel=1",
                                      "--listen=127.0.0.1:0," + setup.unix_address,
                                      setup.gpu ? "--device=cuda:0" : "--device=cpu"}));
  std::vector<std::string> command = {"/proc/self/exe", "--serve-echo"};
  for (const auto& [name, value] : flags.echo_arguments) {
    command.push_back(absl::StrCat("--echo-arg=", name, "=", value));
  }
  ABSL_ASSIGN_OR_RETURN(const auto echo, Child::Start(command));
  setup.tcp_address = server->address();
  setup.echo_address = echo->address();
  return RunTables(flags, setup);
}

}  // namespace
}  // namespace fp8d::bench

int main(int argc, char** argv) {
  const absl::Status status = fp8d::bench::Run(argc, argv);
  if (!status.ok()) std::cerr << status.message() << '\n';
  return status.ok() ? 0 : 1;
}
