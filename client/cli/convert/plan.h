// Every byte of the output directory, laid out before any is written.

#ifndef FP8D_CLIENT_CLI_CONVERT_PLAN_H_
#define FP8D_CLIENT_CLI_CONVERT_PLAN_H_

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/checkpoint.h"
#include "client/cli/checkpoint/model_type.h"
#include "client/cli/checkpoint/options.h"
#include "client/cli/checkpoint/weight.h"

namespace fp8d::cli {

struct PlannedFile {
  std::string name;
  // Its first bytes. Jobs write the rest.
  std::string start;
  uint64_t size;
};

// What becomes of one tensor, or of one file that is copied.
struct Job {
  enum class Action { kCopy, kCopyFile, kCast, kRewrite };

  bool copies() const { return action == Action::kCopy || action == Action::kCopyFile; }

  Action action;
  Weight source;
  // In Plan::files.
  size_t file;
  uint64_t offset = 0;
  // For kCopy, and for kRewrite, which widens a weight or moves its values.
  std::string_view reason;
  // For kCast. Under Scheme::kTensor, the jobs of a group have one scale.
  uint64_t scale_offset = 0;
  std::string group;
};

// Pieces are independent of one another, so they run in any order.
struct Piece {
  // In Plan::jobs.
  size_t job;
  // Bytes if the job copies, otherwise rows.
  Range range;
  // Of the source.
  uint64_t bytes;
};

struct Plan {
  // `source` must outlive the result.
  static absl::StatusOr<Plan> Of(const Checkpoint& source, const ModelType& type,
                                 const ConvertArgs& args);

  Plan() = default;
  Plan(Plan&&) = default;

  // Only for a plan that is to run, since it takes memory by the size of the checkpoint.
  std::vector<Piece> Pieces() const;
  uint64_t input_bytes() const;
  uint64_t output_bytes() const;

  Scheme scheme;
  // In the order in which they must appear: config.json is last.
  std::vector<PlannedFile> files;
  std::vector<Job> jobs;
  // The files that jobs copy. They point into it, so a Plan is only moved.
  std::vector<Stored> other_files;
  std::vector<std::string> left_out;
  std::vector<std::string> warnings;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_PLAN_H_
