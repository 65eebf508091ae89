#ifndef FP8D_CLIENT_CLI_FILES_TENSOR_FILE_H_
#define FP8D_CLIENT_CLI_FILES_TENSOR_FILE_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cli/files/contents.h"
#include "client/cli/files/file.h"
#include "fp8d/tensor.h"

namespace fp8d::cli {

using Bytes = std::vector<std::byte>;

inline constexpr std::string_view kLfsSignature = "version https://git-lfs";
inline constexpr std::string_view kLfsPointer =
    "a Git LFS pointer, not the data; run `git lfs pull`";

bool IsNpyPath(std::string_view path);

// The header of a safetensors file of any size, or what the file is instead.
absl::StatusOr<Contents> ReadSafetensors(const InputFile& file);

// A .safetensors or .npy file, told apart by content. Thread-safe. Errors name the path.
class TensorReader {
 public:
  // Validates the whole header, and reads no tensor.
  static absl::StatusOr<TensorReader> Open(const std::string& path);

  const InputFile& file() const { return *file_; }
  const Contents& contents() const { return contents_; }

  // The elements, little-endian and row-major.
  absl::StatusOr<Bytes> Read(const Entry& entry) const;

  // The same for a type that the server takes, with fp64 rounded to fp32. The view is of `storage`.
  absl::StatusOr<client::TensorView> ReadView(const Entry& entry, Bytes& storage) const;

 private:
  TensorReader() = default;

  std::string path_;
  std::unique_ptr<InputFile> file_;
  Contents contents_;
};

// Writes tensors in any order, as .npy if the path says so and otherwise as safetensors. Nothing
// appears at the path unless Commit() succeeds. Thread-compatible. Errors name the path.
class TensorWriter {
 public:
  // The entries' offsets are ignored.
  static absl::StatusOr<TensorWriter> Create(const std::string& path, Contents contents,
                                             const TensorReader& source);

  // The size that the file will have.
  uint64_t size() const { return size_; }

  // Each entry is written once, with exactly its bytes.
  absl::Status Write(const std::string& name, std::span<const std::byte> bytes);
  absl::Status Copy(const TensorReader& source, std::span<const Entry> entries);
  absl::Status Commit();

 private:
  TensorWriter() = default;

  std::unique_ptr<OutputFile> file_;
  std::map<std::string, Entry> unwritten_;
  uint64_t size_ = 0;
};

// Splits `entries` into runs that are worth a call each, and small enough to hold in memory. An
// entry that is larger than that has a run to itself.
std::vector<std::span<const Entry>> Batches(std::span<const Entry> entries);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_TENSOR_FILE_H_
