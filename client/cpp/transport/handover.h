#ifndef FP8D_CLIENT_CPP_TRANSPORT_HANDOVER_H_
#define FP8D_CLIENT_CPP_TRANSPORT_HANDOVER_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace fp8d::client::internal {

struct SharedBuffer {
  std::string session_id;
  std::string id;
  size_t size = 0;
  // This process's ordinal of its GPU; absent for host memory.
  std::optional<int> ordinal;
};

// Fetches the buffer's descriptor from the server's handover socket, and maps it. The mapping
// depends on nothing else. FAILED_PRECONDITION means that another try would fail too.
absl::StatusOr<std::shared_ptr<std::byte>> MapSharedBuffer(const std::string& socket_path,
                                                           const std::string& authorization,
                                                           const SharedBuffer& buffer,
                                                           absl::Duration timeout);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_HANDOVER_H_
