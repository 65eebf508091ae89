#include "server/store/write_count.h"

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>

#include "absl/status/status_macros.h"
#include "core/snapshot.h"

namespace fp8d {
namespace {

// The file. It fits in one sector, so a crash cannot tear it.
struct Contents {
  uint32_t Checksum() const {
    Digest digest;
    digest.Add(magic, written, synced, boot_id);
    return digest.value();
  }

  std::array<char, 8> magic = {'f', 'p', '8', 'd', ' ', 's', 'e', 'q'};
  uint64_t written = 0;
  uint64_t synced = 0;
  std::array<char, 36> boot_id = {};
  uint32_t checksum = 0;
};
static_assert(sizeof(Contents) == 64);

// All zeros where the kernel does not tell.
const std::array<char, 36>& BootId() {
  static const std::array<char, 36> boot_id = [] {
    std::array<char, 36> id = {};
    std::ifstream("/proc/sys/kernel/random/boot_id").read(id.data(), id.size());
    return id;
  }();
  return boot_id;
}

}  // namespace

absl::StatusOr<uint64_t> WriteCount::Read(const std::string& path) {
  File file;
  const absl::Status opened = file.Open(path, O_RDONLY);
  if (absl::IsNotFound(opened)) return 0;
  ABSL_RETURN_IF_ERROR(opened);
  Contents contents;
  if (read(file.get(), &contents, sizeof contents) != sizeof contents ||
      contents.checksum != contents.Checksum()) {
    return absl::DataLossError(absl::StrCat(
        Quote(path), " fails its checksum; delete that file to open the store without its check"));
  }
  const bool same_boot = contents.boot_id == BootId() && BootId().front() != 0;
  return same_boot ? contents.written : contents.synced;
}

absl::Status WriteCount::Create(const std::string& path, uint64_t count) {
  const absl::MutexLock lock(mutex_);
  written_ = synced_ = count;
  const std::string draft = path + ".new";
  ABSL_RETURN_IF_ERROR(file_.Open(draft, O_WRONLY | O_CREAT | O_TRUNC));
  if (Save() && fsync(file_.get()) == 0 && rename(draft.c_str(), path.c_str()) == 0) {
    return absl::OkStatus();
  }
  unlink(draft.c_str());
  return absl::ResourceExhaustedError(
      absl::StrCat("the disk is full or has failed at ", Quote(path)));
}

bool WriteCount::NoteWritten(uint64_t count) {
  const absl::MutexLock lock(mutex_);
  written_ = count;
  return Save();
}

bool WriteCount::NoteSynced(uint64_t count) {
  const absl::MutexLock lock(mutex_);
  synced_ = std::max(synced_, count);
  return Save();
}

uint64_t WriteCount::written() const {
  const absl::MutexLock lock(mutex_);
  return written_;
}

bool WriteCount::Save() {
  Contents contents{.written = written_, .synced = synced_, .boot_id = BootId()};
  contents.checksum = contents.Checksum();
  return pwrite(file_.get(), &contents, sizeof contents, 0) == sizeof contents;
}

}  // namespace fp8d
