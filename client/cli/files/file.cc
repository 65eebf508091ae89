#include "client/cli/files/file.h"

#include <fcntl.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <csignal>
#include <cstdio>
#include <filesystem>
#include <random>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// The temporary file of the open OutputFile.
std::atomic<const char*> unfinished_path = nullptr;

void RemoveUnfinishedAndDie(int signal) {
  if (const char* path = unfinished_path) unlink(path);
  std::signal(signal, SIG_DFL);
  std::raise(signal);
}

void InstallSignalHandlers() {
  for (const int signal : {SIGINT, SIGTERM, SIGHUP}) {
    // A signal that the parent ignores, as nohup does, stays ignored.
    if (std::signal(signal, RemoveUnfinishedAndDie) == SIG_IGN) std::signal(signal, SIG_IGN);
  }
  // A write past `ulimit -f` then fails like any other.
  std::signal(SIGXFSZ, SIG_IGN);
}

absl::Status TruncatedAt(uint64_t size) {
  return absl::DataLossError(absl::StrCat("truncated: the file ends after ", size, " bytes"));
}

}  // namespace

absl::StatusOr<std::unique_ptr<InputFile>> InputFile::Open(const std::string& path) {
  // Without O_NONBLOCK, opening a pipe would wait for a writer.
  const int descriptor = open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "cannot open");
  auto file = absl::WrapUnique(new InputFile(descriptor));
  if (fstat(descriptor, &file->status_) != 0) return absl::ErrnoToStatus(errno, "cannot open");
  if (S_ISDIR(file->status_.st_mode)) {
    return Invalid("a directory; name a .safetensors or .npy file in it");
  }
  if (!S_ISREG(file->status_.st_mode)) {
    return Invalid("not a regular file; pipes and devices cannot be read");
  }
  return file;
}

InputFile::~InputFile() { close(descriptor_); }

bool InputFile::IsSameFile(const struct stat& other) const {
  return other.st_dev == status_.st_dev && other.st_ino == status_.st_ino;
}

absl::Status InputFile::Read(uint64_t offset, std::span<std::byte> to) const {
  while (!to.empty()) {
    const ssize_t count = pread(descriptor_, to.data(), to.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return absl::ErrnoToStatus(errno, "cannot read");
    if (count == 0) return TruncatedAt(offset);
    to = to.subspan(count);
    offset += count;
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> InputFile::ReadString(uint64_t offset, uint64_t length) const {
  if (offset > size() || length > size() - offset) return TruncatedAt(size());
  std::string text(length, '\0');
  ABSL_RETURN_IF_ERROR(Read(offset, std::as_writable_bytes(std::span(text))));
  return text;
}

absl::Status CannotWrite(const std::string& path, int error) {
  return absl::ErrnoToStatus(error, path + ": cannot write");
}

bool WriteAll(int descriptor, uint64_t offset, std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const ssize_t count =
        pwrite(descriptor, bytes.data(), bytes.size(), static_cast<off_t>(offset));
    if (count < 0 && errno == EINTR) continue;
    if (count < 0) return false;
    bytes = bytes.subspan(count);
    offset += count;
  }
  return true;
}

OutputFile::OutputFile(std::string path)
    : path_(std::move(path)),
      temporary_path_(std::filesystem::path(path_).replace_filename(
          absl::StrCat(".fp8ctl-", absl::Hex(std::random_device()()), ".part"))) {}

absl::StatusOr<std::unique_ptr<OutputFile>> OutputFile::Create(const std::string& path,
                                                               const InputFile* input) {
  if (struct stat existing{}; stat(path.c_str(), &existing) == 0) {
    if (input != nullptr && input->IsSameFile(existing)) {
      return Invalid(path, ": the output would overwrite the input; choose another name");
    }
    if (!S_ISREG(existing.st_mode)) {
      return Invalid(path, ": exists and is not a regular file; name a file to write");
    }
  }
  InstallSignalHandlers();
  auto file = absl::WrapUnique(new OutputFile(path));
  unfinished_path = file->temporary_path_.c_str();
  file->descriptor_ = open(unfinished_path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
  if (file->descriptor_ < 0) return CannotWrite(path, errno);
  return file;
}

OutputFile::~OutputFile() {
  if (descriptor_ >= 0) {
    close(descriptor_);
    unlink(temporary_path_.c_str());
  }
  unfinished_path = nullptr;
}

absl::Status OutputFile::Write(uint64_t offset, std::span<const std::byte> bytes) {
  return WriteAll(descriptor_, offset, bytes) ? absl::OkStatus() : CannotWrite(path_, errno);
}

absl::Status OutputFile::Commit() {
  if (fsync(descriptor_) != 0 || std::rename(temporary_path_.c_str(), path_.c_str()) != 0) {
    return CannotWrite(path_, errno);
  }
  close(std::exchange(descriptor_, -1));
  return absl::OkStatus();
}

}  // namespace fp8d::cli
