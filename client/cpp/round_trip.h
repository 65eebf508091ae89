#ifndef FP8D_CLIENT_CPP_ROUND_TRIP_H_
#define FP8D_CLIENT_CPP_ROUND_TRIP_H_

#include <grpcpp/client_context.h>

#include <functional>
#include <string_view>

#include "absl/status/status.h"

namespace fp8d::client::internal {

// Makes one blocking gRPC call.
using RoundTrip = std::function<grpc::Status(grpc::ClientContext&)>;

// Runs `send` within the thread's bounds. If there are any, a copy of `send` may still be running
// after a failure, so it must own all that it uses.
absl::Status Attempt(const RoundTrip& send);

// Whether the server's "fp8d-reason" trailer was `reason`.
bool HasReason(const absl::Status& status, std::string_view reason);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_ROUND_TRIP_H_
