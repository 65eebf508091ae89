// What the commands' output has in common.

#ifndef FP8D_CLIENT_CLI_REPORT_H_
#define FP8D_CLIENT_CLI_REPORT_H_

#include <nlohmann/json.hpp>
#include <span>
#include <string>
#include <vector>

#include "client/cli/contents.h"

namespace fp8d::cli {

// For --json. Keys keep the order in which they are written.
using Report = nlohmann::ordered_json;

// Writes ASCII to stdout, so that no name can act on a terminal. Infinities become null.
void PrintReport(const Report& report);

// The name, dtype and shape: as an object, as a list of those, and as a row that goes on with
// `rest`.
Report EntryReport(const Entry& entry);
Report EntriesReport(std::span<const Entry> entries);
std::vector<std::string> EntryCells(const Entry& entry, std::vector<std::string> rest);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_REPORT_H_
