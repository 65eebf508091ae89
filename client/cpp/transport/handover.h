#ifndef FP8D_CLIENT_CPP_TRANSPORT_HANDOVER_H_
#define FP8D_CLIENT_CPP_TRANSPORT_HANDOVER_H_

#include <cstddef>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "fp8d/v1/buffer.pb.h"

namespace fp8d::client::internal {

// Fetches the buffer's descriptor from the server's handover socket, and maps it. The mapping
// depends on nothing else. FAILED_PRECONDITION means that another try would fail too. `ordinal` is
// this process's for the buffer's GPU, and absent for host memory.
absl::StatusOr<std::shared_ptr<std::byte>> MapSharedBuffer(const std::string& socket_path,
                                                           const v1::HandoverRequest& request,
                                                           size_t size, std::optional<int> ordinal,
                                                           absl::Duration timeout);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_HANDOVER_H_
