#include "server/store/store.h"

#include <sys/file.h>
#include <sys/stat.h>
#include <sys/statvfs.h>

#include <algorithm>
#include <atomic>
#include <filesystem>
#include <utility>

#include "absl/log/log.h"
#include "absl/synchronization/mutex.h"
#include "server/base/errors.h"
#include "server/store/file.h"
#include "server/store/store_format.h"
#include "server/store/store_schema.h"
#include "server/store/write_count.h"

namespace fp8d {
namespace {

constexpr uint64_t kPageBytes = 4096;
constexpr uint64_t kReserveBytes = 8 << 20;
// SQLite's smallest page. It takes some shorter files for new databases, and deletes their logs.
constexpr uint64_t kLeastDatabaseBytes = 512;

// 0 if it is missing.
uint64_t FileBytes(const std::string& path) {
  std::error_code error;
  const uint64_t bytes = std::filesystem::file_size(path, error);
  return error ? 0 : bytes;
}

class SqliteStore final : public Store {
 public:
  // The paths are absolute, since SQLite takes some names for URIs.
  explicit SqliteStore(const std::filesystem::path& directory)
      : directory_path_(directory),
        path_(directory / "sessions.db"),
        log_path_(path_ + "-wal"),
        count_path_(directory / "sessions.seq") {}

  const std::string& path() const { return path_; }

  absl::Status Lock() {
    std::error_code ignored;  // Opening it names the cause.
    std::filesystem::create_directories(directory_path_, ignored);
    ABSL_RETURN_IF_ERROR(directory_.Open(directory_path_, O_RDONLY | O_DIRECTORY));
    if (flock(directory_.get(), LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
    if (errno != EWOULDBLOCK)
      return absl::ErrnoToStatus(errno, "locking " + Quote(directory_path_));
    return absl::FailedPreconditionError("another server uses " + Quote(directory_path_));
  }

  // It changes no file that has anything in it.
  absl::StatusOr<std::vector<StoredSession>> Read(const Limits& limits) {
    ABSL_ASSIGN_OR_RETURN(const uint64_t acknowledged, WriteCount::Read(count_path_));
    const uint64_t bytes = FileBytes(path_);
    if (bytes < kLeastDatabaseBytes &&
        (bytes > 0 || acknowledged > 0 || FileBytes(log_path_) > 0)) {
      return absl::DataLossError(
          absl::StrCat("it has only ", bytes, " bytes; restore the directory from a backup"));
    }
    // SQLite would let others read it. The log takes after it.
    ABSL_RETURN_IF_ERROR(File().Open(path_, O_RDWR | O_CREAT));
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(database_.Open(path_));
    // Closing would otherwise fold a log that a crash has left into a store that is refused.
    KeepLogOnClose(access(log_path_.c_str(), F_OK) == 0);
    ABSL_RETURN_IF_ERROR(database_.Run("PRAGMA locking_mode = EXCLUSIVE"));
    ABSL_ASSIGN_OR_RETURN(header_, store_schema::Check(database_));
    if (header_.writes < acknowledged) {
      return absl::DataLossError(absl::StrCat(
          "it has only ", header_.writes, " of the ", acknowledged,
          " writes that were acknowledged, so sessions.db-wal is damaged or missing; restore the "
          "directory from a backup, or delete sessions.seq to go on without the rest"));
    }
    return store_format::ReadAll(database_, header_.version, limits);
  }

  // On a full disk the sessions can still be exported, and each write tries this again.
  absl::Status StartUnlessFull() {
    const absl::MutexLock lock(mutex_);
    KeepLogOnClose(false);
    absl::Status started = Start();
    if (absl::IsResourceExhausted(started) && FoldLog()) started = Start();
    if (!absl::IsResourceExhausted(started)) return started;
    ++failed_writes_;
    LOG(WARNING) << "--state_dir cannot be written, so sessions can only be read and exported "
                 << "until it has room: " << started.message();
    return absl::OkStatus();
  }

  absl::Status Add(const SessionHead& head, const Snapshot& state,
                   const LayerRecords& layers) override {
    return Write([&] { return store_format::AddSession(database_, head, state, layers); });
  }

  absl::Status Remove(std::string_view id) override {
    return Write([&] { return store_format::RemoveSession(database_, id); }, /*urgent=*/true);
  }

  absl::Status Mark(std::string_view id, const SessionMarks& marks) override {
    return Write([&] { return store_format::SetMarks(database_, id, marks); }, /*urgent=*/true);
  }

  absl::StatusOr<int64_t> Append(std::string_view id, const ScalingChange& change,
                                 const LayerRecords& layers) override {
    int64_t position = 0;
    ABSL_RETURN_IF_ERROR(Write([&]() -> absl::Status {
      if (!change.empty()) {
        ABSL_ASSIGN_OR_RETURN(position, store_format::AppendChange(database_, id, change));
      }
      return store_format::ChangeLayers(database_, id, layers);
    }));
    return position;
  }

  absl::Status Compact(std::string_view id, const Snapshot& state, int64_t position) override {
    return Write([&] { return store_format::ReplaceSnapshot(database_, id, state, position); });
  }

  absl::Status Sync() override {
    if (!started_) return absl::OkStatus();  // Nothing has been written.
    const uint64_t written = count_.written();
    ABSL_RETURN_IF_ERROR(SyncLog());
    if (!count_.NoteSynced(written)) ++failed_writes_;
    return absl::OkStatus();
  }

  uint64_t failed_writes() const override { return failed_writes_; }

 private:
  using Work = absl::FunctionRef<absl::Status()>;

  void KeepLogOnClose(bool keep) const {
    sqlite3_db_config(database_.handle(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keep ? 1 : 0, nullptr);
  }

  absl::Status Start() {
    if (started_) return absl::OkStatus();
    // Sync() syncs the log itself, so that other sessions can write while it waits for the disk.
    // A delete that overwrote the pages that it frees would need as much room as it gives back.
    ABSL_RETURN_IF_ERROR(database_.RunScript(
        "PRAGMA journal_mode = WAL; PRAGMA synchronous = NORMAL; PRAGMA secure_delete = FAST"));
    if (header_.version < kFormatVersion) {
      ABSL_RETURN_IF_ERROR(
          database_.InTransaction([&] { return store_schema::Migrate(database_); }));
      header_.version = kFormatVersion;
    }
    ABSL_RETURN_IF_ERROR(log_.Open(log_path_, O_RDONLY));
    ABSL_RETURN_IF_ERROR(SyncLog());
    ABSL_RETURN_IF_ERROR(count_.Create(count_path_, header_.writes));
    if (fsync(directory_.get()) != 0) return absl::ErrnoToStatus(errno, "syncing its directory");
    TakeReserve();
    started_ = true;
    return absl::OkStatus();
  }

  absl::Status SyncLog() {
    if (struct stat log{}; fstat(log_.get(), &log) == 0 && log.st_nlink == 0) {
      return absl::UnavailableError("the files in --state_dir have been deleted");
    }
    if (!lost_ && fdatasync(log_.get()) == 0) return absl::OkStatus();
    lost_ = true;  // The kernel reports a failed write only once.
    return absl::UnavailableError("the disk of --state_dir has failed to sync");
  }

  // Holds room in a file without a name, which also frees it for the next start. Where the file
  // system cannot do that, a delete on a full disk fails and says so.
  void TakeReserve() {
    struct statvfs disk{};
    if (fstatvfs(directory_.get(), &disk) != 0 || disk.f_blocks == 0) return;
    const auto wanted = std::min<uint64_t>(kReserveBytes, disk.f_blocks * disk.f_frsize / 4);
    // Folding the log into the database takes as much room as the log, which must fit in this.
    sqlite3_wal_autocheckpoint(database_.handle(), static_cast<int>(wanted / 2 / kPageBytes));
    const auto bytes = std::min<uint64_t>(wanted, disk.f_bavail * disk.f_frsize);
    if (!reserve_.Open(directory_path_, O_TMPFILE | O_WRONLY).ok()) return;
    if (fallocate(reserve_.get(), 0, 0, static_cast<off_t>(bytes)) != 0) reserve_.Close();
  }

  // Gives the log's room back. It fails where even that has no room.
  bool FoldLog() { return database_.Run("PRAGMA wal_checkpoint(TRUNCATE)").ok(); }

  // Whether the database may take more pages than it has, of which deletes leave many free.
  void LetGrow(bool grow) {
    database_.Run(grow ? "PRAGMA max_page_count = 4294967294" : "PRAGMA max_page_count = 1")
        .IgnoreError();
  }

  // On a full disk, any write may borrow the reserve for the log. Only an urgent one may spend it.
  absl::Status Write(Work work, bool urgent = false) {
    const absl::MutexLock lock(mutex_);
    const auto attempt = [&]() -> absl::Status {
      ABSL_RETURN_IF_ERROR(Start());
      return database_.InTransaction([&]() -> absl::Status {
        ABSL_RETURN_IF_ERROR(work());
        return store_schema::SetWrites(database_, header_.writes + 1);
      });
    };
    absl::Status written = attempt();
    if (absl::IsResourceExhausted(written)) {
      reserve_.Close();
      const bool folded = FoldLog();
      LetGrow(urgent);
      if (urgent || folded) written = attempt();
      LetGrow(true);
      if (written.ok()) FoldLog();
      TakeReserve();
      if (!urgent && folded && !written.ok()) written = attempt();
    }
    if (!written.ok() || !count_.NoteWritten(++header_.writes)) ++failed_writes_;
    return In(written, "--state_dir cannot be written");
  }

  const std::string directory_path_;
  const std::string path_;
  const std::string log_path_;
  const std::string count_path_;
  File directory_;
  // These two are ready once `started_` is set.
  File log_;
  WriteCount count_;
  std::atomic<bool> started_ = false;
  std::atomic<bool> lost_ = false;
  std::atomic<uint64_t> failed_writes_ = 0;
  // Guards the rest.
  absl::Mutex mutex_;
  sqlite::Database database_;
  store_schema::Header header_;
  File reserve_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& directory,
                                                   const Limits& limits,
                                                   std::vector<StoredSession>& sessions) {
  auto store = std::make_unique<SqliteStore>(std::filesystem::absolute(directory));
  ABSL_RETURN_IF_ERROR(store->Lock());
  auto read = store->Read(limits);
  if (!read.ok()) {
    return In(read.status(), absl::StrCat(Quote(store->path()),
                                          absl::IsDataLoss(read.status()) ? " is damaged, and" : "",
                                          " was left as it is"));
  }
  ABSL_RETURN_IF_ERROR(In(store->StartUnlessFull(), Quote(store->path())));
  sessions = *std::move(read);
  return store;
}

uint64_t StoredBytes(const ScalingChange& change) {
  uint64_t bytes = 48;
  for (const ScalingChange::Amax& entry : change.amaxes) bytes += 9 + entry.slot.size();
  return bytes;
}

}  // namespace fp8d
