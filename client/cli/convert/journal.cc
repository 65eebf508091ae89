#include "client/cli/convert/journal.h"

#include <sys/stat.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>

#include "absl/crc/crc32c.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/checkpoint/config.h"

namespace fp8d::cli {
namespace {

struct JournalEntry {
  uint64_t Checksum() const {
    const auto* bytes = reinterpret_cast<const char*>(this);
    return static_cast<uint32_t>(absl::ComputeCrc32c({bytes, offsetof(JournalEntry, checksum)}));
  }

  uint64_t piece;
  Loss loss;
  uint64_t checksum;
};

}  // namespace

absl::StatusOr<std::string> JournalHeading(const Checkpoint& source, const Plan& plan,
                                           const ConvertArgs& args) {
  std::string heading =
      absl::StrCat("fp8ctl journal 2\nrelease " FP8D_VERSION "\nscheme ", Name(args.scheme),
                   args.separate_scales ? " separate\n" : "\n");
  if (args.no_sync) {
    // What was never synced is safe only until the machine stops.
    std::string boot;
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
    absl::StrAppend(&heading, "unsynced ", boot, "\n");
  }
  std::set<std::string> inputs = {source.PathOf(kConfigName)};
  for (const Shard& shard : source.shards) inputs.insert(source.PathOf(shard.name));
  for (const Stored& file : plan.other_files) inputs.insert(file.path);
  for (const std::string& path : inputs) {
    struct stat status{};
    if (stat(path.c_str(), &status) != 0) return absl::ErrnoToStatus(errno, path);
    absl::StrAppend(&heading, "input ", status.st_ino, " ", status.st_size, " ",
                    status.st_mtim.tv_sec, " ", status.st_mtim.tv_nsec, "\n");
  }
  for (const PlannedFile& file : plan.files) {
    absl::StrAppend(&heading, "output ", file.size, " ",
                    static_cast<uint32_t>(absl::ComputeCrc32c(file.start)), " ", file.name, "\n");
  }
  return heading + "pieces\n";
}

std::string JournalEntries(const FinishedPieces& pieces) {
  std::string bytes;
  for (const auto& [piece, loss] : pieces) {
    JournalEntry entry{piece, loss, 0};
    entry.checksum = entry.Checksum();
    bytes.append(reinterpret_cast<const char*>(&entry), sizeof entry);
  }
  return bytes;
}

std::optional<FinishedPieces> ParseJournal(std::string_view journal, std::string_view heading) {
  if (!absl::ConsumePrefix(&journal, heading)) return std::nullopt;
  FinishedPieces pieces;
  for (JournalEntry entry{}; journal.size() >= sizeof entry; journal.remove_prefix(sizeof entry)) {
    std::memcpy(&entry, journal.data(), sizeof entry);
    if (entry.checksum != entry.Checksum()) break;
    pieces[entry.piece] = entry.loss;
  }
  return pieces;
}

}  // namespace fp8d::cli
