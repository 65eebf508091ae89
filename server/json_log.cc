#include "server/json_log.h"

#include <nlohmann/json.hpp>

#include <cstdio>
#include <string>

#include "absl/log/globals.h"
#include "absl/log/log_sink.h"
#include "absl/log/log_sink_registry.h"
#include "absl/strings/str_cat.h"
#include "absl/time/time.h"

namespace fp8d {
namespace {

class JsonSink final : public absl::LogSink {
  void Send(const absl::LogEntry& entry) override {
    const nlohmann::ordered_json object = {
        {"time", absl::FormatTime("%Y-%m-%dT%H:%M:%E6SZ", entry.timestamp(), absl::UTCTimeZone())},
        {"severity", absl::LogSeverityName(entry.log_severity())},
        {"source", absl::StrCat(entry.source_basename(), ":", entry.source_line())},
        {"message", entry.text_message()}};
    const std::string line =
        object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + "\n";
    std::fputs(line.c_str(), stderr);
  }
};

}  // namespace

void LogAsJson() {
  absl::AddLogSink(new JsonSink);  // Threads may log until the process has ended.
  absl::SetStderrThreshold(absl::LogSeverityAtLeast::kInfinity);
}

}  // namespace fp8d
