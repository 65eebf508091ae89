#ifndef FP8D_SERVER_STORE_FILE_H_
#define FP8D_SERVER_STORE_FILE_H_

#include <fcntl.h>
#include <unistd.h>

#include <cerrno>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "core/errors.h"

namespace fp8d {

// Owns a file descriptor.
class File {
 public:
  File() = default;
  File(const File&) = delete;
  File& operator=(const File&) = delete;
  ~File() { Close(); }

  // Session ids grant access, so a file that this makes is its owner's alone.
  absl::Status Open(const std::string& path, int flags) {
    Close();
    descriptor_ = open(path.c_str(), flags | O_CLOEXEC, 0600);
    if (descriptor_ >= 0) return absl::OkStatus();
    const int cause = errno;
    return absl::ErrnoToStatus(cause, "opening " + Quote(path));
  }

  void Close() {
    if (descriptor_ >= 0) close(std::exchange(descriptor_, -1));
  }

  int get() const { return descriptor_; }

 private:
  int descriptor_ = -1;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_STORE_FILE_H_
