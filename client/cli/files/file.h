#ifndef FP8D_CLIENT_CLI_FILES_FILE_H_
#define FP8D_CLIENT_CLI_FILES_FILE_H_

#include <sys/stat.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace fp8d::cli {

// A regular file that is open for reading. Thread-safe. Its errors do not name the path.
class InputFile {
 public:
  static absl::StatusOr<std::unique_ptr<InputFile>> Open(const std::string& path);

  InputFile(const InputFile&) = delete;
  InputFile& operator=(const InputFile&) = delete;
  ~InputFile();

  uint64_t size() const { return status_.st_size; }
  // Whether `other` is this file, under any name or link.
  bool IsSameFile(const struct stat& other) const;

  absl::Status Read(uint64_t offset, std::span<std::byte> to) const;
  // Checks the range against the file's size before it takes memory.
  absl::StatusOr<std::string> ReadString(uint64_t offset, uint64_t length) const;

 private:
  explicit InputFile(int descriptor) : descriptor_(descriptor) {}

  const int descriptor_;
  struct stat status_{};
};

absl::Status CannotWrite(const std::string& path, int error);

// Returns false with errno set if it fails.
bool WriteAll(int descriptor, uint64_t offset, std::span<const std::byte> bytes);

// A file that appears under its name only when it is complete. Until Commit() it has a temporary
// name in the same directory, which destruction, SIGINT, SIGTERM and SIGHUP remove. A process may
// have one at a time.
class OutputFile {
 public:
  // Refuses a path that leads to `input`, if there is one, or to anything but a regular file.
  static absl::StatusOr<std::unique_ptr<OutputFile>> Create(const std::string& path,
                                                            const InputFile* input = nullptr);

  OutputFile(const OutputFile&) = delete;
  OutputFile& operator=(const OutputFile&) = delete;
  ~OutputFile();

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes);
  absl::Status Commit();

 private:
  explicit OutputFile(std::string path);

  const std::string path_;
  const std::string temporary_path_;
  int descriptor_ = -1;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_FILE_H_
