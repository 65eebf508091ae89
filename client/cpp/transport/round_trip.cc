#include "client/cpp/transport/round_trip.h"

#include <memory>
#include <optional>
#include <stop_token>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client::internal {
namespace {

// The trailer that refines a status. It stays on the absl::Status as a payload of the same name.
constexpr char kReasonKey[] = "fp8d-reason";
// Lets gRPC report a deadline itself, since it knows more of the cause.
constexpr absl::Duration kDeadlineGrace = absl::Milliseconds(20);

absl::Status ToStatus(const grpc::Status& status, const grpc::ClientContext& context) {
  if (status.ok()) return absl::OkStatus();
  absl::Status result(static_cast<absl::StatusCode>(status.error_code()), status.error_message());
  const auto& trailers = context.GetServerTrailingMetadata();
  const auto reason = trailers.find(kReasonKey);
  if (reason == trailers.end()) return result;
  return WithReason({reason->second.data(), reason->second.size()}, std::move(result));
}

// A round trip that its caller may leave.
struct Flight {
  void Land(const absl::Status& status) {
    absl::MutexLock lock(mutex);
    // It holds the channel too.
    context.reset();
    if (!outcome) outcome = status;
  }

  void Cancel(const absl::Status& status) {
    absl::MutexLock lock(mutex);
    if (outcome) return;
    context->TryCancel();
    outcome = status;
  }

  std::optional<absl::Status> Await(absl::Time deadline) {
    const auto ended = [this] { return outcome.has_value(); };
    absl::MutexLock lock(mutex);
    mutex.AwaitWithDeadline(absl::Condition(&ended), deadline);
    return outcome;
  }

  std::optional<grpc::ClientContext> context{std::in_place};
  absl::Mutex mutex;
  std::optional<absl::Status> outcome ABSL_GUARDED_BY(mutex);
};

}  // namespace

absl::Status Attempt(const RoundTrip& send, Metadata metadata) {
  const auto label = [&](grpc::ClientContext& context) {
    for (const auto& [key, value] : metadata) {
      if (!value.empty()) context.AddMetadata(key, std::string(value));
    }
  };
  const Bounds& bounds = Bounds::Current();
  if (!bounds.any()) {
    grpc::ClientContext context;
    label(context);
    return ToStatus(send(context), context);
  }
  ABSL_RETURN_IF_ERROR(bounds.Check());

  // gRPC does not return from a call, even a cancelled one, while its connection is stuck in a
  // write. So another thread waits for gRPC, and this one only until its bounds.
  const auto flight = std::make_shared<Flight>();
  label(*flight->context);
  flight->context->set_deadline(absl::ToChronoTime(bounds.deadline));
  Spawn([flight, send = RoundTrip(send)]() mutable {
    const absl::Status status = ToStatus(send(*flight->context), *flight->context);
    // The caller may go on to end the channel's server, or the process.
    send = nullptr;
    flight->Land(status);
  });
  const std::stop_callback cancel(bounds.stop, [&] { flight->Cancel(bounds.Check()); });
  std::optional<absl::Status> outcome = flight->Await(bounds.deadline + kDeadlineGrace);
  return outcome ? *std::move(outcome) : absl::DeadlineExceededError("the deadline passed");
}

bool HasReason(const absl::Status& status, std::string_view reason) {
  return status.GetPayload(kReasonKey).value_or(absl::Cord()) == reason;
}

absl::Status WithReason(std::string_view reason, absl::Status error) {
  error.SetPayload(kReasonKey, absl::Cord(reason));
  return error;
}

bool IsDisplaced(const absl::Status& status) {
  return absl::IsUnavailable(status) &&
         (HasReason(status, "DRAINING") || HasReason(status, "OTHER_INSTANCE"));
}

absl::Status Displaced(std::string_view message) {
  return WithReason("OTHER_INSTANCE", absl::UnavailableError(message));
}

bool IsOutage(const absl::Status& status) {
  return absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
         absl::IsCancelled(status);
}

bool IsUnsettled(const absl::Status& status) {
  return IsOutage(status) || absl::IsUnknown(status) || absl::IsInternal(status);
}

bool IsAlreadyApplied(const absl::Status& status) { return HasReason(status, "ALREADY_APPLIED"); }

}  // namespace fp8d::client::internal
