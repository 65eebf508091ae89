#include <iostream>
#include <string>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/commands/commands.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

Report LimitsReport(const client::ServerLimits& limits) {
  return {{"max_message_bytes", limits.max_message_bytes},
          {"max_call_tensors", limits.max_call_tensors},
          {"max_call_operations", limits.max_call_operations},
          {"max_rank", limits.max_rank},
          {"max_name_bytes", limits.max_name_bytes},
          {"max_history_len", limits.max_history_len},
          {"max_slots", limits.max_slots},
          {"max_sessions", limits.max_sessions},
          {"max_session_bytes", limits.max_session_bytes},
          {"max_session_objects", limits.max_session_objects},
          {"max_queued_bytes", limits.max_queued_bytes},
          {"max_unread_bytes", limits.max_unread_bytes},
          {"max_shared_buffers", limits.max_shared_buffers},
          {"max_lease_seconds", absl::ToDoubleSeconds(limits.max_lease)}};
}

Report InfoReport(const std::string& server, const client::ServerInfo& info,
                  const client::TransportChoice& choice) {
  Report devices = Report::array();
  for (const client::DeviceInfo& device : info.devices) {
    devices.push_back({{"name", device.name},
                       {"description", device.description},
                       {"memory_used_bytes", device.memory_used_bytes},
                       {"memory_limit_bytes", device.memory_limit_bytes}});
  }
  return {{"server", server},
          {"version", info.version},
          {"transport", Name(choice.transport)},
          {"transport_reason", choice.reason},
          {"session_count", info.session_count},
          {"devices", devices},
          {"limits", LimitsReport(info.limits)}};
}

void PrintInfo(const std::string& server, const client::ServerInfo& info,
               const client::TransportChoice& choice) {
  Table("ll")
      .Add({"server", server})
      .Add({"version", info.version})
      .Add({"transport", absl::StrCat(Name(choice.transport), " (", choice.reason, ")")})
      .Add({"sessions", absl::StrCat(info.session_count)})
      .Print();

  Table devices("llrr");
  devices.Add({"DEVICE", "DESCRIPTION", "USED", "LIMIT"});
  for (const client::DeviceInfo& device : info.devices) {
    devices.Add({device.name, device.description, FormatBytes(device.memory_used_bytes),
                 FormatBytes(device.memory_limit_bytes)});
  }
  std::cout << '\n';
  devices.Print();

  Table limits("lr");
  limits.Add({"LIMIT", "VALUE"});
  const Report values = LimitsReport(info.limits);
  for (const auto& [name, value] : values.items()) {
    limits.Add({name, name.ends_with("_bytes")  ? FormatBytes(value.get<uint64_t>())
                      : value.is_number_float() ? absl::StrCat(value.get<double>())
                                                : value.dump()});
  }
  std::cout << '\n';
  limits.Print();
}

}  // namespace

absl::Status RunInfo(const GlobalOptions& global) {
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Open(global));
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo info, endpoint.client.GetServerInfo());
  // Second, so that the self-test's session and buffer are not counted.
  ABSL_ASSIGN_OR_RETURN(const client::TransportChoice choice, endpoint.client.GetTransport());
  const std::string server = global.server.value_or("embedded");
  if (global.json) {
    PrintReport(InfoReport(server, info, choice));
  } else {
    PrintInfo(server, info, choice);
  }
  return absl::OkStatus();
}

}  // namespace fp8d::cli
