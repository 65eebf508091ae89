#ifndef FP8D_SERVER_STORE_WRITE_COUNT_H_
#define FP8D_SERVER_STORE_WRITE_COUNT_H_

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "server/store/file.h"

namespace fp8d {

// A small file beside the database that counts its acknowledged transactions. SQLite takes a
// damaged log for one that a crash cut short, and drops the rest of it; a database that has fewer
// transactions than this file says is how that shows. Thread-safe.
class WriteCount {
 public:
  // The transactions that the database must have: all that were written if the machine has not
  // restarted since, and else those that were synced. 0 if there is no file.
  static absl::StatusOr<uint64_t> Read(const std::string& path);

  // Replaces the file in one step. The database has synced `count` transactions.
  absl::Status Create(const std::string& path, uint64_t count);

  // These write in place, so they need no room on the disk. If one fails, the file keeps a lower
  // count, which refuses nothing.
  bool NoteWritten(uint64_t count);
  bool NoteSynced(uint64_t count);

  uint64_t written() const;

 private:
  bool Save() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  mutable absl::Mutex mutex_;
  File file_ ABSL_GUARDED_BY(mutex_);
  uint64_t written_ ABSL_GUARDED_BY(mutex_) = 0;
  uint64_t synced_ ABSL_GUARDED_BY(mutex_) = 0;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_STORE_WRITE_COUNT_H_
