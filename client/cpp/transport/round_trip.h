#ifndef FP8D_CLIENT_CPP_TRANSPORT_ROUND_TRIP_H_
#define FP8D_CLIENT_CPP_TRANSPORT_ROUND_TRIP_H_

#include <grpcpp/client_context.h>

#include <functional>
#include <span>
#include <string_view>
#include <utility>

#include "absl/status/status.h"

namespace fp8d::client::internal {

// Makes one blocking gRPC call.
using RoundTrip = std::function<grpc::Status(grpc::ClientContext&)>;

// Keys and values. Those with an empty value are left out.
using Metadata = std::span<const std::pair<const char*, std::string_view>>;

// Runs `send` within the thread's bounds. If there are any, a copy of `send` may still be running
// after a failure, so it must own all that it uses.
absl::Status Attempt(const RoundTrip& send, Metadata metadata);

// Whether the server's "fp8d-reason" trailer was `reason`.
bool HasReason(const absl::Status& status, std::string_view reason);
absl::Status WithReason(std::string_view reason, absl::Status error);

// The call belongs on another server, since its own is draining or has been replaced.
bool IsDisplaced(const absl::Status& status);
absl::Status Displaced(std::string_view message);
// The server was not reached, gave no answer in time, or is displaced.
bool IsOutage(const absl::Status& status);
// gRPC can give these while the server is still at work.
bool IsUnsettled(const absl::Status& status);
// The call has taken effect, but its response is gone.
bool IsAlreadyApplied(const absl::Status& status);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_ROUND_TRIP_H_
