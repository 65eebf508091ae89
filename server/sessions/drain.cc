#include "server/sessions/drain.h"

#include <algorithm>
#include <optional>

#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d {
namespace {

// The results of a session's last call may lie in a buffer that its client is about to read.
constexpr absl::Duration kLinger = absl::Milliseconds(500);

absl::Status Draining() {
  return WithReason("DRAINING",
                    absl::UnavailableError("the server is stopping, and did not run this call"));
}

absl::Status Moving() {
  return WithReason(
      "DRAINING",
      absl::UnavailableError("the session is being moved, so another server may have a newer copy; "
                             "if none has, call RenewSession with `resume`"));
}

// These leave the session's state alone, and its client needs them to end a call.
bool OutlastsPause(const Call& call) {
  return call.chunk || (call.operations.size() == 1 &&
                        std::holds_alternative<op::DeleteBuffer>(call.operations[0]));
}

bool JustStepped(const Session& session) {
  return session.stepping_from && session.scaling.step() > *session.stepping_from;
}

bool HasSums(const Session& session) {
  return std::ranges::any_of(session.layers,
                             [](const auto& named) { return named.second->sums.count > 0; });
}

}  // namespace

void Drain::Start(absl::Duration patience) {
  deadline_ = MonotonicNow() + patience;
  started_ = true;
}

bool Drain::IsOverdue() const { return started_ && MonotonicNow() >= deadline_; }

absl::Status Drain::CheckOpen() const { return started_ ? Draining() : absl::OkStatus(); }

absl::StatusOr<Drain::Ticket> Drain::Admit(const Call& call,
                                           const std::shared_ptr<Session>& session) const {
  if (session == nullptr) {
    ABSL_RETURN_IF_ERROR(CheckOpen());
    return nullptr;
  }
  const bool transfer = OutlastsPause(call);
  const bool answered = started_ && call.id && session->replies.Applied(*call.id);
  const absl::MutexLock lock(session->mutex);
  if (!transfer && !answered && (IsPaused(*session) || IsOverdue())) {
    return started_ ? Draining() : Moving();
  }
  int& count = transfer ? session->transfers : session->calls;
  ++count;
  if (!transfer)
    session->stepping_from = call.ends_step() ? std::optional(call.step) : std::nullopt;
  return Ticket(nullptr, [session, &count](void*) {
    const absl::MutexLock end_lock(session->mutex);
    --count;
    session->last_call = MonotonicNow();
  });
}

bool Drain::IsPaused(Session& session) const {
  if (session.marks.moving) return true;
  if (!started_ || session.calls > 0) return session.paused;
  // Handles that outlast a Step, such as an unused output's, seldom get a Backward.
  const bool between_passes = session.handles.empty() || JustStepped(session);
  if (IsOverdue() || (between_passes && !HasSums(session))) session.paused = true;
  return session.paused;
}

bool Drain::WaitsFor(Session& session) const {
  const absl::MutexLock lock(session.mutex);
  return session.movable || !IsPaused(session) || session.transfers > 0 ||
         MonotonicNow() - session.last_call < kLinger;
}

}  // namespace fp8d
