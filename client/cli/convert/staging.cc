#include "client/cli/convert/staging.h"

#include <fcntl.h>
#include <sys/file.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <ranges>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/files/file.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

namespace fs = std::filesystem;

// `use` returns false with errno set if it fails.
absl::Status WithFile(const fs::path& path, int flags, absl::FunctionRef<bool(int)> use) {
  const int descriptor = open(path.c_str(), flags | O_CLOEXEC, 0666);
  if (descriptor < 0) return CannotWrite(path, errno);
  int error = use(descriptor) ? 0 : errno;
  if (close(descriptor) != 0 && error == 0) error = errno;
  return error == 0 ? absl::OkStatus() : CannotWrite(path, error);
}

absl::Status MakeFolder(const fs::path& path) {
  std::error_code error;
  fs::create_directories(path, error);
  return error ? CannotWrite(path, error.value()) : absl::OkStatus();
}

absl::Status CreateFile(const fs::path& path, std::string_view start, uint64_t size) {
  ABSL_RETURN_IF_ERROR(MakeFolder(path.parent_path()));
  return WithFile(path, O_WRONLY | O_CREAT | O_EXCL, [&](int descriptor) {
    const auto length = static_cast<off_t>(size);
    // Not every file system can reserve space.
    return (fallocate(descriptor, 0, 0, length) == 0 ||
            (errno != ENOSPC && ftruncate(descriptor, length) == 0)) &&
           WriteAll(descriptor, 0, std::as_bytes(std::span(start)));
  });
}

absl::Status CheckEmpty(const fs::path& directory) {
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; it != end; it.increment(error)) {
    const std::string name = it->path().filename();
    if (name == kUnfinishedName || name == "lost+found") continue;
    const bool is_model = fs::exists(directory / kConfigName, error);
    return absl::AlreadyExistsError(absl::StrCat(directory.string(), ": not empty, it holds ",
                                                 is_model ? "a finished model" : Quote(name),
                                                 "; name a new or empty directory"));
  }
  return error ? CannotWrite(directory, error.value()) : absl::OkStatus();
}

}  // namespace

absl::Status Staging::CheckOutput(const ConvertArgs& args) {
  std::error_code error;
  const fs::path output = args.output;
  for (fs::path part = fs::weakly_canonical(fs::absolute(output, error), error);
       part.has_relative_path(); part = part.parent_path()) {
    if (!fs::equivalent(part, args.input, error)) continue;
    return Invalid(args.output +
                   ": the output would be written into the input; name a directory outside it");
  }
  if (!fs::exists(output, error)) return absl::OkStatus();
  if (!fs::is_directory(output, error)) {
    return Invalid(args.output + ": not a directory; name a new one");
  }
  const bool unfinished =
      fs::exists(output / kUnfinishedName, error) && !fs::exists(output / kConfigName, error);
  return unfinished ? absl::OkStatus() : CheckEmpty(output);
}

Staging::Staging(const ConvertArgs& args, const Plan& plan)
    : plan_(plan),
      directory_(args.output),
      hidden_(directory_ / kUnfinishedName),
      files_(hidden_ / "files"),
      journal_(hidden_ / "journal"),
      sync_(!args.no_sync) {}

Staging::~Staging() {
  if (lock_ >= 0) close(lock_);
}

absl::StatusOr<std::unique_ptr<Staging>> Staging::Open(const ConvertArgs& args, const Plan& plan,
                                                       const std::string& heading) {
  // A write past `ulimit -f` then fails like any other.
  std::signal(SIGXFSZ, SIG_IGN);
  auto staging = absl::WrapUnique(new Staging(args, plan));
  ABSL_RETURN_IF_ERROR(MakeFolder(args.output));
  staging->lock_ = open(args.output.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (staging->lock_ < 0) return CannotWrite(args.output, errno);
  // A file system that has no locks is used without.
  if (flock(staging->lock_, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK) {
    return absl::FailedPreconditionError(args.output +
                                         ": another fp8ctl is writing it; wait for that one");
  }
  if (!staging->Resume(heading)) {
    ABSL_RETURN_IF_ERROR(staging->StartOver(heading));
  }
  return staging;
}

bool Staging::Resume(const std::string& heading) {
  const auto file = InputFile::Open(journal_);
  if (!file.ok()) return false;
  const std::string journal = (*file)->ReadString(0, (*file)->size()).value_or("");
  std::optional<FinishedPieces> pieces = ParseJournal(journal, heading);
  if (!pieces) {
    PrintNote("starting over: the unfinished conversion had another input, options or release");
    return false;
  }
  bool whole = true;
  for (const PlannedFile& planned : plan_.files | std::views::reverse) {
    std::error_code error;
    const fs::path staged = files_ / planned.name;
    // Publish() may have been cut short.
    if (!fs::exists(staged, error)) fs::rename(directory_ / planned.name, staged, error);
    whole &= fs::file_size(staged, error) == planned.size;
  }
  if (!whole) return false;
  resumed_ = *std::move(pieces);
  journal_size_ = heading.size() + JournalEntries(resumed_).size();
  // Whole entries may follow a torn one, and would be counted twice.
  return truncate(journal_.c_str(), static_cast<off_t>(journal_size_)) == 0;
}

absl::Status Staging::StartOver(const std::string& heading) {
  ABSL_RETURN_IF_ERROR(CheckEmpty(directory_));
  std::error_code error;
  // First, so that it never speaks for other files than its own.
  if (!fs::is_symlink(hidden_, error)) fs::remove(journal_, error);
  fs::remove_all(hidden_, error);
  if (error) return CannotWrite(hidden_, error.value());
  const fs::space_info space = fs::space(directory_, error);
  // Some network file systems give no sizes.
  if (!error && space.capacity > 0 && space.available < plan_.output_bytes()) {
    return absl::ResourceExhaustedError(
        absl::StrCat(directory_.string(), ": needs ", FormatBytes(plan_.output_bytes()),
                     ", but its disk has ", FormatBytes(space.available), " free"));
  }
  for (const PlannedFile& file : plan_.files) {
    ABSL_RETURN_IF_ERROR(CreateFile(files_ / file.name, file.start, file.size));
  }
  for (const PlannedFile& file : plan_.files) ABSL_RETURN_IF_ERROR(Sync(files_ / file.name));
  journal_size_ = heading.size();
  return CreateFile(journal_, heading, heading.size());
}

absl::Status Staging::Sync(const fs::path& path) const {
  if (!sync_) return absl::OkStatus();
  // EINVAL comes from a file system that cannot sync a directory.
  return WithFile(path, O_RDONLY, [](int file) { return fsync(file) == 0 || errno == EINVAL; });
}

absl::Status Staging::Write(size_t file, uint64_t offset, std::span<const std::byte> bytes) {
  ABSL_RETURN_IF_ERROR(WithFile(files_ / plan_.files[file].name, O_WRONLY, [&](int descriptor) {
    if (!WriteAll(descriptor, offset, bytes)) return false;
    // The disk then works beside the casts. Small writes share their pages with later ones.
    if (sync_ && bytes.size() >= (1 << 18)) {
      sync_file_range(descriptor, static_cast<off_t>(offset), static_cast<off_t>(bytes.size()),
                      SYNC_FILE_RANGE_WRITE);
    }
    return true;
  }));
  const absl::MutexLock lock(mutex_);
  unsynced_.insert(file);
  return absl::OkStatus();
}

void Staging::Finish(size_t piece, const Loss& loss) {
  const absl::MutexLock lock(mutex_);
  unsaved_[piece] = loss;
}

absl::Status Staging::Save() {
  FinishedPieces pieces;
  std::set<size_t> files;
  {
    const absl::MutexLock lock(mutex_);
    pieces.swap(unsaved_);
    files.swap(unsynced_);
  }
  for (const size_t file : files) saved_.Update(Sync(files_ / plan_.files[file].name));
  ABSL_RETURN_IF_ERROR(saved_);
  // The journal needs no sync: a lost entry only means that its piece is done again.
  const std::string entries = JournalEntries(pieces);
  saved_ = WithFile(journal_, O_WRONLY, [&](int descriptor) {
    return WriteAll(descriptor, journal_size_, std::as_bytes(std::span(entries)));
  });
  journal_size_ += entries.size();
  return saved_;
}

absl::Status Staging::Publish() {
  ABSL_RETURN_IF_ERROR(Save());
  std::set<fs::path> folders;
  std::error_code error;
  for (const PlannedFile& file : plan_.files) {
    const fs::path path = directory_ / file.name;
    if (&file == &plan_.files.back()) {
      for (const fs::path& folder : folders) ABSL_RETURN_IF_ERROR(Sync(folder));
    }
    if (folders.insert(path.parent_path()).second) {
      ABSL_RETURN_IF_ERROR(MakeFolder(path.parent_path()));
    }
    fs::rename(files_ / file.name, path, error);
    if (error) return CannotWrite(path, error.value());
  }
  fs::remove_all(hidden_, error);
  return error ? CannotWrite(hidden_, error.value()) : Sync(directory_);
}

}  // namespace fp8d::cli
