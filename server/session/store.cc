#include "server/session/store.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include <atomic>
#include <filesystem>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "server/errors.h"
#include "server/session/store_format.h"

namespace fp8d {
namespace {

class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() {
    if (descriptor_ >= 0) close(descriptor_);
  }

  absl::Status Open(const std::string& path, int flags) {
    descriptor_ = open(path.c_str(), flags | O_CLOEXEC, 0600);
    return descriptor_ < 0 ? absl::ErrnoToStatus(errno, "opening " + Quote(path))
                           : absl::OkStatus();
  }
  int get() const { return descriptor_; }

 private:
  int descriptor_ = -1;
};

class SqliteStore final : public Store {
 public:
  absl::Status Lock(const std::string& directory) {
    std::error_code ignored;  // Opening it names the cause.
    std::filesystem::create_directories(directory, ignored);
    ABSL_RETURN_IF_ERROR(directory_.Open(directory, O_RDONLY | O_DIRECTORY));
    if (flock(directory_.get(), LOCK_EX | LOCK_NB) == 0) return absl::OkStatus();
    if (errno != EWOULDBLOCK) return absl::ErrnoToStatus(errno, "locking " + Quote(directory));
    return absl::FailedPreconditionError(absl::StrCat("another server uses ", Quote(directory)));
  }

  absl::StatusOr<std::vector<StoredSession>> Read(const std::string& path, const Limits& limits) {
    // Session ids grant access, so the file is its owner's alone. The log takes after it.
    ABSL_RETURN_IF_ERROR(File().Open(path, O_RDWR | O_CREAT));
    const absl::MutexLock lock(mutex_);
    ABSL_RETURN_IF_ERROR(database_.Open(path));
    // Closing would otherwise fold a log that a crash has left into a store that is refused.
    KeepLogOnClose(access((path + "-wal").c_str(), F_OK) == 0);
    ABSL_RETURN_IF_ERROR(database_.Run("PRAGMA locking_mode = EXCLUSIVE"));
    return store_format::ReadAll(database_, limits);
  }

  absl::Status StartWriting(const std::string& path) {
    const absl::MutexLock lock(mutex_);
    KeepLogOnClose(false);
    // Sync() syncs the log itself, so that other sessions can write while it waits for the disk.
    ABSL_RETURN_IF_ERROR(database_.Run("PRAGMA journal_mode = WAL"));
    ABSL_RETURN_IF_ERROR(database_.Run("PRAGMA synchronous = NORMAL"));
    ABSL_RETURN_IF_ERROR(
        database_.InTransaction([&] { return store_format::CreateTables(database_); }));
    ABSL_RETURN_IF_ERROR(log_.Open(path + "-wal", O_RDONLY));
    return fsync(directory_.get()) == 0 ? Sync()
                                        : absl::ErrnoToStatus(errno, "syncing its directory");
  }

  absl::Status Add(const SessionHead& head, const Snapshot& state) override {
    return Write([&] { return store_format::AddSession(database_, head, state); });
  }

  absl::Status Remove(std::string_view id) override {
    return Write([&] { return store_format::RemoveSession(database_, id); });
  }

  absl::StatusOr<int64_t> Append(std::string_view id, const ScalingChange& change) override {
    absl::StatusOr<int64_t> position;
    ABSL_RETURN_IF_ERROR(Write([&] {
      position = store_format::AppendChange(database_, id, change);
      return position.status();
    }));
    return position;
  }

  absl::Status Compact(std::string_view id, const Snapshot& state, int64_t position) override {
    return Write([&] { return store_format::ReplaceSnapshot(database_, id, state, position); });
  }

  absl::Status Sync() override {
    if (!lost_ && fdatasync(log_.get()) == 0) return absl::OkStatus();
    lost_ = true;  // The kernel reports a failed write only once.
    return absl::UnavailableError("the disk of --state_dir has failed to sync");
  }

  uint64_t failed_writes() const override { return failed_writes_; }

 private:
  void KeepLogOnClose(bool keep) const {
    sqlite3_db_config(database_.handle(), SQLITE_DBCONFIG_NO_CKPT_ON_CLOSE, keep ? 1 : 0, nullptr);
  }

  absl::Status Write(absl::FunctionRef<absl::Status()> work) {
    const absl::MutexLock lock(mutex_);
    const absl::Status written = database_.InTransaction(work);
    if (!written.ok()) ++failed_writes_;
    return In(written, "--state_dir cannot be written");
  }

  File directory_;
  File log_;
  std::atomic<bool> lost_ = false;
  std::atomic<uint64_t> failed_writes_ = 0;
  absl::Mutex mutex_;
  sqlite::Database database_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Store>> Store::Open(const std::string& directory,
                                                   const Limits& limits,
                                                   std::vector<StoredSession>& sessions) {
  auto store = std::make_unique<SqliteStore>();
  ABSL_RETURN_IF_ERROR(store->Lock(directory));
  // Absolute, since SQLite takes some names for URIs.
  const std::string path = std::filesystem::absolute(directory) / "sessions.db";
  auto read = store->Read(path, limits);
  if (!read.ok()) {
    return In(read.status(),
              absl::StrCat(Quote(path), absl::IsDataLoss(read.status()) ? " is damaged, and" : "",
                           " was left as it is"));
  }
  ABSL_RETURN_IF_ERROR(In(store->StartWriting(path), Quote(path)));
  sessions = *std::move(read);
  return store;
}

uint64_t StoredBytes(const ScalingChange& change) {
  uint64_t bytes = 48;
  for (const ScalingChange::Amax& entry : change.amaxes) bytes += 9 + entry.slot.size();
  return bytes;
}

}  // namespace fp8d
