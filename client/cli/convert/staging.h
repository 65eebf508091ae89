// The output directory while it is being written.

#ifndef FP8D_CLIENT_CLI_CONVERT_STAGING_H_
#define FP8D_CLIENT_CLI_CONVERT_STAGING_H_

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/convert/journal.h"
#include "client/cli/convert/plan.h"

namespace fp8d::cli {

// Files grow in a hidden folder of the directory, beside the journal, so the process may be killed
// at any moment. Errors name the path.
class Staging {
 public:
  // Refuses an output that is in the input, or that holds anything but an unfinished conversion.
  static absl::Status CheckOutput(const ConvertArgs& args);

  // Locks the directory. It resumes from a journal with this heading, and otherwise starts over.
  // `plan` must outlive the result.
  static absl::StatusOr<std::unique_ptr<Staging>> Open(const ConvertArgs& args, const Plan& plan,
                                                       const std::string& heading);
  ~Staging();

  // The pieces that earlier runs finished.
  const FinishedPieces& resumed() const { return resumed_; }

  // These two are thread-safe. `file` is an index of Plan::files.
  absl::Status Write(size_t file, uint64_t offset, std::span<const std::byte> bytes);
  void Finish(size_t piece, const Loss& loss);

  // Syncs the finished pieces, and only then enters them in the journal.
  absl::Status Save();
  // Once every piece is finished: moves the files into the directory, config.json last.
  absl::Status Publish();

 private:
  Staging(const ConvertArgs& args, const Plan& plan);

  bool Resume(const std::string& heading);
  absl::Status StartOver(const std::string& heading);
  absl::Status Sync(const std::filesystem::path& path) const;

  const Plan& plan_;
  const std::filesystem::path directory_;
  const std::filesystem::path hidden_;
  const std::filesystem::path files_;
  const std::filesystem::path journal_;
  const bool sync_;
  int lock_ = -1;
  FinishedPieces resumed_;
  uint64_t journal_size_ = 0;
  // After a failed sync, a later one may succeed although the bytes are lost.
  absl::Status saved_;

  absl::Mutex mutex_;
  FinishedPieces unsaved_ ABSL_GUARDED_BY(mutex_);
  std::set<size_t> unsynced_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_STAGING_H_
