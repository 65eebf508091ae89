// What the commands' output has in common.

#ifndef FP8D_CLIENT_CLI_OUTPUT_REPORT_H_
#define FP8D_CLIENT_CLI_OUTPUT_REPORT_H_

#include <nlohmann/json.hpp>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "client/cli/files/contents.h"
#include "fp8d/info.h"

namespace fp8d::cli {

// For --json. Keys keep the order in which they are written.
using Report = nlohmann::ordered_json;

// Writes ASCII to stdout, so that no name can act on a terminal. Infinities become null.
void PrintReport(const Report& report);

template <typename T>
Report OrNull(const std::optional<T>& value) {
  return value ? Report(*value) : Report();
}

// The name, dtype and shape: as an object, as a list of those, and as a row that goes on with
// `rest`.
Report EntryReport(const Entry& entry);
Report EntriesReport(std::span<const Entry> entries);
std::vector<std::string> EntryCells(const Entry& entry, std::vector<std::string> rest);

// Whether a layer with these applied options has its guard on; absent if no operand is delayed.
std::optional<bool> GuardOf(const client::LayerOptions& options);
// The same as "on", "off" or "unused".
std::string_view GuardName(const client::LayerOptions& options);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_OUTPUT_REPORT_H_
