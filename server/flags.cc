#include "server/flags.h"

#include <algorithm>
#include <array>
#include <string>
#include <vector>

#include "absl/flags/flag.h"
#include "absl/flags/parse.h"
#include "absl/flags/usage.h"
#include "absl/flags/usage_config.h"
#include "absl/strings/numbers.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/container.h"
#include "server/base/errors.h"
#include "server/memory_shares.h"

namespace fp8d {
namespace {

// A size such as "4096", "512KiB" or "2GiB".
struct Bytes {
  uint64_t value;
};

constexpr std::array<std::string_view, 5> kUnits = {"", "KiB", "MiB", "GiB", "TiB"};

bool AbslParseFlag(std::string_view text, Bytes* bytes, std::string* error) {
  size_t unit = kUnits.size() - 1;
  while (!absl::ConsumeSuffix(&text, kUnits[unit])) --unit;
  if (!absl::SimpleAtoi(text, &bytes->value) || bytes->value > uint64_t{1} << (60 - 10 * unit)) {
    *error = "give a whole number of bytes, KiB, MiB, GiB or TiB, as in 512MiB";
    return false;
  }
  bytes->value <<= 10 * unit;
  return true;
}

std::string AbslUnparseFlag(Bytes bytes) {
  size_t unit = 0;
  for (; bytes.value > 0 && bytes.value % 1024 == 0 && unit + 1 < kUnits.size(); ++unit) {
    bytes.value /= 1024;
  }
  return absl::StrCat(bytes.value, kUnits[unit]);
}

const Limits kDefaults = DefaultLimits(cpu::ReadContainerLimits().memory_bytes);

}  // namespace
}  // namespace fp8d

using fp8d::Bytes;
using fp8d::kDefaults;

ABSL_FLAG(
    std::vector<std::string>, listen, {"127.0.0.1:50051"},
    "Addresses for gRPC, each HOST:PORT or unix:PATH, with commas between. Port 0 picks one.");
ABSL_FLAG(std::string, metrics_listen, "127.0.0.1:9464",
          "HOST:PORT for Prometheus's /metrics; empty for none.");
ABSL_FLAG(std::string, health_listen, "",
          "HOST:PORT for gRPC health alone, without TLS, for probes.");
ABSL_FLAG(std::string, state_dir, "",
          "A directory where sessions are stored, to outlast a restart.");
ABSL_FLAG(std::string, tls_cert_file, "",
          "The server's certificate chain, in PEM. Turns TLS on for TCP addresses.");
ABSL_FLAG(std::string, tls_key_file, "", "The certificate's private key, in PEM.");
ABSL_FLAG(std::string, tls_client_ca_file, "",
          "Authorities, in PEM, one of which must have signed each client's certificate.");
ABSL_FLAG(std::string, token_file, "",
          "Lines of NAME TOKEN. Each call must have one as its bearer token.");
ABSL_FLAG(bool, allow_unauthenticated, false,
          "Lets other machines connect with neither a token nor a certificate.");
ABSL_FLAG(std::string, log_format, "text", "text or json.");
ABSL_FLAG(std::string, device, "auto",
          "auto, cpu or cuda:N[,N...]. auto takes cuda:0 if it has FP8, and else the CPU.");
ABSL_FLAG(uint16_t, cpu_threads, 0,
          "The most threads for the CPU back end; 0 for one a core, within a container's quota.");
ABSL_FLAG(absl::Duration, shutdown_grace, absl::Seconds(30),
          "How long sessions may take to drain, and calls to end, after SIGTERM.");

ABSL_FLAG(Bytes, max_message_bytes, {kDefaults.max_message_bytes},
          "The size of a request, and of the tensors in a response.");
ABSL_FLAG(uint64_t, max_call_tensors, kDefaults.max_call_tensors,
          "Items, tensors and observations in one call.");
ABSL_FLAG(uint64_t, max_call_operations, kDefaults.max_call_operations,
          "Operations in one Run, and parts in one call's blocks.");
ABSL_FLAG(uint64_t, max_rank, kDefaults.max_rank, "A tensor's dimensions.");
ABSL_FLAG(Bytes, max_name_bytes, {kDefaults.max_name_bytes}, "The length of a name or a label.");
ABSL_FLAG(uint64_t, max_history_len, kDefaults.max_history_len, "A session's history_len.");
ABSL_FLAG(uint64_t, max_slots, kDefaults.max_slots,
          "Scaling slots in one session, and operands of experts in one call.");
ABSL_FLAG(Bytes, max_scaling_bytes, {kDefaults.max_scaling_bytes},
          "Host memory for all sessions' slots and layer records. One session gets a quarter.");
ABSL_FLAG(uint64_t, max_sessions, kDefaults.max_sessions, "Live sessions.");
ABSL_FLAG(Bytes, max_session_bytes, {kDefaults.max_session_bytes},
          "Device memory of one session's layers, handles, buffers and temporaries.");
ABSL_FLAG(uint64_t, max_session_objects, kDefaults.max_session_objects,
          "Layers, handles and buffers in one session.");
ABSL_FLAG(Bytes, max_queued_bytes, {kDefaults.max_queued_bytes},
          "Request bytes that wait for, or run on, one device. One client gets half.");
ABSL_FLAG(Bytes, max_device_bytes, {kDefaults.max_device_bytes},
          "Memory to take on each device; 0 for 90% of a GPU's, or half of the container's or "
          "machine's.");
ABSL_FLAG(Bytes, max_pinned_bytes, {kDefaults.max_pinned_bytes},
          "Host memory for each device's inputs, results and chunks; pinned for a GPU.");
ABSL_FLAG(Bytes, max_unread_bytes, {kDefaults.max_unread_bytes},
          "Response bytes that one client may leave unread before its calls are refused.");
ABSL_FLAG(Bytes, max_kept_bytes, {kDefaults.max_kept_bytes},
          "Responses that are kept in case their calls are sent again.");
ABSL_FLAG(Bytes, max_shared_bytes, {kDefaults.max_shared_bytes},
          "Host memory that each device's sessions share with their clients.");
ABSL_FLAG(uint64_t, max_shared_buffers, kDefaults.max_shared_buffers,
          "Shared buffers, of host or GPU memory, of each device's sessions.");
ABSL_FLAG(absl::Duration, max_receive_time, kDefaults.max_receive_time,
          "How long a request may take to arrive while others wait for its room.");
ABSL_FLAG(absl::Duration, default_lease, kDefaults.default_lease,
          "How long a session keeps its memory without a call, unless it asks otherwise.");
ABSL_FLAG(absl::Duration, max_lease, kDefaults.max_lease, "The longest lease to grant.");
ABSL_FLAG(absl::Duration, keep_expired, kDefaults.keep_expired,
          "How long a session's scaling state is kept after its lease has run out.");

namespace fp8d {

absl::StatusOr<CommandLine> ParseCommandLine(int argc, char** argv) {
  absl::SetProgramUsageMessage("serves FP8 casts, delayed scaling and linear layers over gRPC.");
  absl::FlagsUsageConfig usage;
  usage.contains_help_flags = [](std::string_view file) {
    return file.ends_with("server/flags.cc");
  };
  usage.version_string = [] { return "fp8d " FP8D_VERSION "\n"; };
  absl::SetFlagsUsageConfig(usage);
  if (const std::vector<char*> rest = absl::ParseCommandLine(argc, argv); rest.size() > 1) {
    return Invalid("unexpected argument ", Quote(rest[1]), "; see --help");
  }
  using absl::GetFlag;
  if (GetFlag(FLAGS_listen).empty()) return Invalid("--listen is empty");
  if (std::min(GetFlag(FLAGS_default_lease), GetFlag(FLAGS_max_lease)) <= absl::ZeroDuration()) {
    return Invalid("--default_lease and --max_lease must be above 0");
  }
  if (GetFlag(FLAGS_keep_expired) < absl::ZeroDuration()) {
    return Invalid("--keep_expired must be 0 or more");
  }
  const std::string log_format = GetFlag(FLAGS_log_format);
  if (log_format != "text" && log_format != "json") {
    return Invalid("--log_format is ", Quote(log_format), ", but must be text or json");
  }
  const AccessOptions access{.tls_cert_file = GetFlag(FLAGS_tls_cert_file),
                             .tls_key_file = GetFlag(FLAGS_tls_key_file),
                             .tls_client_ca_file = GetFlag(FLAGS_tls_client_ca_file),
                             .token_file = GetFlag(FLAGS_token_file),
                             .allow_unauthenticated = GetFlag(FLAGS_allow_unauthenticated)};
  const Limits limits{.max_message_bytes = GetFlag(FLAGS_max_message_bytes).value,
                      .max_call_tensors = GetFlag(FLAGS_max_call_tensors),
                      .max_call_operations = GetFlag(FLAGS_max_call_operations),
                      .max_rank = GetFlag(FLAGS_max_rank),
                      .max_name_bytes = GetFlag(FLAGS_max_name_bytes).value,
                      .max_history_len = GetFlag(FLAGS_max_history_len),
                      .max_slots = GetFlag(FLAGS_max_slots),
                      .max_scaling_bytes = GetFlag(FLAGS_max_scaling_bytes).value,
                      .max_sessions = GetFlag(FLAGS_max_sessions),
                      .max_session_bytes = GetFlag(FLAGS_max_session_bytes).value,
                      .max_session_objects = GetFlag(FLAGS_max_session_objects),
                      .max_queued_bytes = GetFlag(FLAGS_max_queued_bytes).value,
                      .max_device_bytes = GetFlag(FLAGS_max_device_bytes).value,
                      .max_pinned_bytes = GetFlag(FLAGS_max_pinned_bytes).value,
                      .max_unread_bytes = GetFlag(FLAGS_max_unread_bytes).value,
                      .max_kept_bytes = GetFlag(FLAGS_max_kept_bytes).value,
                      .max_shared_bytes = GetFlag(FLAGS_max_shared_bytes).value,
                      .max_shared_buffers = GetFlag(FLAGS_max_shared_buffers),
                      .max_receive_time = GetFlag(FLAGS_max_receive_time),
                      .default_lease = GetFlag(FLAGS_default_lease),
                      .max_lease = GetFlag(FLAGS_max_lease),
                      .keep_expired = GetFlag(FLAGS_keep_expired)};
  return CommandLine{.server = {.listen = GetFlag(FLAGS_listen),
                                .metrics_listen = GetFlag(FLAGS_metrics_listen),
                                .health_listen = GetFlag(FLAGS_health_listen),
                                .state_dir = GetFlag(FLAGS_state_dir),
                                .access = access,
                                .device = GetFlag(FLAGS_device),
                                .cpu_threads = GetFlag(FLAGS_cpu_threads),
                                .limits = limits},
                     .shutdown_grace = GetFlag(FLAGS_shutdown_grace),
                     .json_log = log_format == "json"};
}

}  // namespace fp8d
