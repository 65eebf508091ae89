#ifndef FP8D_CLIENT_CPP_TENSORS_HOST_MEMORY_H_
#define FP8D_CLIENT_CPP_TENSORS_HOST_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>

#include "absl/synchronization/notification.h"

namespace fp8d::client::internal {

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

constexpr size_t RoundUp(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

// Not initialized; null if there is no memory. Large blocks lie in huge pages, and the latest few
// that were freed are used again, since faulting pages in takes longer than filling them.
std::shared_ptr<std::byte> AllocateHost(size_t size);

struct HostCopy {
  std::byte* to;
  std::span<const std::byte> from;
};

// On several threads, if there is enough to copy.
// Raises `progress`, if it is given, to the number of leading bytes that have been copied.
void CopyAll(std::span<const HostCopy> copies, uint64_t* progress = nullptr);

// A copy that runs while its owner goes on, and ends before this object does.
class BackgroundCopy {
 public:
  BackgroundCopy(HostCopy copy, uint64_t& progress);
  ~BackgroundCopy() { ended_.WaitForNotification(); }

 private:
  absl::Notification ended_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TENSORS_HOST_MEMORY_H_
