// A Hugging Face model directory, as far as its headers tell.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_CHECKPOINT_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_CHECKPOINT_H_

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/checkpoint/stored.h"
#include "client/cli/files/json.h"

namespace fp8d::cli {

struct Shard {
  // Relative to the directory, like every file's name below.
  std::string name;
  Metadata metadata;
  // In the order of their bytes.
  std::vector<const Stored*> tensors;
};

struct OtherFiles {
  // Each as one tensor of bytes.
  std::vector<Stored> to_copy;
  // Other forms of the model, which a loader might prefer to the converted one, and links to
  // directories.
  std::vector<std::string> left_out;
};

// Move-only, since the shards point into `tensors`. Errors name the path.
struct Checkpoint {
  static absl::StatusOr<Checkpoint> Open(const std::string& directory);

  Checkpoint() = default;
  Checkpoint(Checkpoint&&) = default;

  std::string PathOf(std::string_view name) const;
  // False for a link to a file that is gone.
  bool HasFile(std::string_view name) const;
  // Null if there is no such tensor.
  const Stored* Find(std::string_view name) const;
  bool HasFp8() const;
  // All but the config, the index, the shards and hidden directories.
  absl::StatusOr<OtherFiles> ListOtherFiles() const;

  std::string directory;
  Json config;
  // Null if there is none.
  Json index;
  std::vector<Shard> shards;
  std::map<std::string, Stored, std::less<>> tensors;
  // In words: the tensors that are not where the index says, and those that it leaves out.
  std::vector<std::string> misplaced;
  std::vector<std::string> unindexed;
};

// Its errors name the path.
absl::StatusOr<Json> ReadJsonFile(const std::string& path);

inline constexpr char kSingleShardName[] = "model.safetensors";
// The folder that marks a directory as one that `convert` has not finished.
inline constexpr char kUnfinishedName[] = ".fp8ctl-unfinished";

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_CHECKPOINT_H_
