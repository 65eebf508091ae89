// The record from which a conversion resumes: a heading that says which conversion it is, then an
// entry for each piece that is safely written.

#ifndef FP8D_CLIENT_CLI_CONVERT_JOURNAL_H_
#define FP8D_CLIENT_CLI_CONVERT_JOURNAL_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/checkpoint.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/checkpoint/values.h"
#include "client/cli/convert/plan.h"

namespace fp8d::cli {

// By their index in Plan::Pieces().
using FinishedPieces = std::map<size_t, Loss>;

// It changes with the release, the plan, and each input file's size and time of writing.
absl::StatusOr<std::string> JournalHeading(const Checkpoint& source, const Plan& plan,
                                           const ConvertArgs& args);

std::string JournalEntries(const FinishedPieces& pieces);

// Absent if it has another heading. It ends at the first entry that a crash has torn.
std::optional<FinishedPieces> ParseJournal(std::string_view journal, std::string_view heading);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_JOURNAL_H_
