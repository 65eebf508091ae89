#include "kernels/shared_memory.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>

#include "absl/strings/str_cat.h"

namespace fp8d {
namespace {

struct Memfd : SharedMemory {
  Memfd() = default;
  Memfd(const Memfd&) = delete;
  Memfd& operator=(const Memfd&) = delete;
  ~Memfd() {
    if (data != nullptr) munmap(data, size);
    if (descriptor >= 0) close(descriptor);
  }

  size_t size = 0;
};

}  // namespace

absl::StatusOr<std::shared_ptr<const SharedMemory>> NewSharedHostMemory(size_t bytes) {
  const auto failure = [bytes] {
    const int error = errno;
    return absl::ResourceExhaustedError(
        absl::ErrnoToStatus(error, absl::StrCat("taking ", bytes, " bytes of shared memory"))
            .message());
  };
  auto memory = std::make_shared<Memfd>();
  const int file = memory->descriptor = memfd_create("fp8d", MFD_CLOEXEC | MFD_ALLOW_SEALING);
  // With its pages taken now, a shortage fails this call and not a later access.
  if (file < 0 || fallocate(file, 0, 0, static_cast<off_t>(bytes)) != 0 ||
      fcntl(file, F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return failure();
  }
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, file, 0);
  if (data == MAP_FAILED) return failure();
  memory->data = static_cast<std::byte*>(data);
  memory->size = bytes;
  return memory;
}

}  // namespace fp8d
