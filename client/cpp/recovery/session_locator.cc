#include "client/cpp/recovery/session_locator.h"

#include <algorithm>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"

namespace fp8d::client::internal {

namespace {

// A paused session holds no passes, so it needs more memory than it has.
constexpr uint64_t kRoomForPasses = 2;
// See `generation` in session.proto.
constexpr uint32_t kRebuildGenerations = 1 << 16;

// The device that takes a session from `device`: the one of that name, or else another GPU for a
// GPU's, since products differ in their last bits between the back ends. Null if there is none.
const DeviceInfo* DeviceLike(const std::string& device, const RetryingChannel& server) {
  const std::vector<DeviceInfo>& devices = server.devices();
  const auto same = std::ranges::find(devices, device, &DeviceInfo::name);
  if (same != devices.end()) return &*same;
  return device == "cpu" || devices.empty() || devices[0].name == "cpu" ? nullptr : &devices[0];
}

}  // namespace

SessionLocator::SessionLocator(Servers& servers, std::shared_ptr<RetryingChannel> channel,
                               const v1::Session& session)
    : servers_(servers), seen_(Progress::Of(session)), last_(std::move(channel)) {
  import_.set_session_id(session.id());
  import_.set_label(session.label());
  import_.set_lease_seconds(session.lease_seconds());
  import_.set_device(session.device());
  import_.set_generation(session.generation());
}

std::shared_ptr<RetryingChannel> SessionLocator::last() const {
  absl::MutexLock lock(mutex_);
  return last_;
}

std::shared_ptr<const v1::SessionState> SessionLocator::carried() const {
  absl::MutexLock lock(mutex_);
  return carried_;
}

Progress SessionLocator::seen() const {
  absl::MutexLock lock(mutex_);
  return seen_;
}

void SessionLocator::SeeStep(uint64_t step) {
  absl::MutexLock lock(mutex_);
  seen_.step = std::max(seen_.step, step);
}

absl::StatusOr<Sighting> SessionLocator::Locate(bool opener) {
  const Survey survey = servers_.Look(import_.session_id());
  const Sighting* own = survey.Of(*last());
  drained_ |= own != nullptr && own->draining;
  const Sighting* holder = survey.Holder(seen());
  // Only the opener moves the session, so any other copy is stale unless a move has begun.
  if (own != nullptr && own->session.ok() && !own->session->moving() &&
      (opener || !own->draining)) {
    holder = own;
  }
  // Other holders may be using the copy that an import made, though its answer was lost.
  if (importing_ != nullptr && !survey.silence.ok() &&
      std::ranges::none_of(survey.servers, [&](const Sighting& server) {
        return server.channel->target() == importing_->target();
      })) {
    return absl::UnavailableError(absl::StrCat("the session may have moved to ",
                                               importing_->target(), ", and ",
                                               survey.silence.message()));
  }

  if (const auto state = carried(); state != nullptr && (holder == nullptr || holder != own)) {
    ABSL_ASSIGN_OR_RETURN(const Sighting placed, Place(*state, survey),
                          _.SetPrepend() << "the session waits for a server to take it: ");
    return Arrive(placed);
  }
  if (holder == nullptr) {
    absl::Status absence = survey.Absence();
    if (!absl::IsNotFound(absence)) return absence;
    if (MayTurnUp(survey, opener)) return absl::UnavailableError(absence.message());
    if (IsSessionExpired(absence)) return absence;
    return absl::Status(absence.code(), absl::StrCat("the session did not outlast its server; go ",
                                                     "on from an export: ", absence.message()));
  }
  if (holder->session->generation() / kRebuildGenerations >
      seen().generation / kRebuildGenerations) {
    return absl::DataLossError(
        "the session was lost with its server, and another holder has made it again from a copy "
        "that may lack this one's work; attach to it again");
  }
  if (holder->session->expired() && holder->channel->target() != last()->target()) {
    ABSL_RETURN_IF_ERROR(survey.CheckNewest(*holder));
  }
  if (holder != own) Arrive(*holder);
  if (opener && holder->session->moving() && !holder->draining) {
    // The move was cut short, and no import has made another copy.
    Sighting resumed = *holder;
    ABSL_ASSIGN_OR_RETURN(
        resumed.session,
        holder->channel->RenewSession(import_.session_id(), std::nullopt, /*resume=*/true));
    return resumed;
  }
  if (opener && holder->session->paused()) return Move(*holder, survey);
  if (holder->session->paused() || (holder == own && holder->draining)) {
    return absl::UnavailableError(
        "the session's server is stopping or has stopped in mid-move, and the session's opener has "
        "not finished the move");
  }
  return *holder;
}

std::shared_ptr<RetryingChannel> SessionLocator::FindStranded() const {
  const Survey survey = servers_.Look(import_.session_id());
  const Sighting* holder = survey.Holder(seen());
  const bool stranded = survey.silence.ok() && holder != nullptr && holder->session->moving();
  return stranded ? holder->channel : nullptr;
}

absl::StatusOr<Sighting> SessionLocator::Move(const Sighting& holder, Survey survey) {
  RetryingChannel& from = *holder.channel;
  if (from.stores_sessions()) {
    // Waiting for the restart is better than starving the sessions of another server.
    std::erase_if(survey.servers, [&](const Sighting& server) {
      return !server.draining && server.load > 0 &&
             server.free_memory / kRoomForPasses < holder.session->memory_bytes();
    });
  }
  std::shared_ptr<const v1::SessionState> state = carried();
  if (state == nullptr && (!from.stores_sessions() || survey.Vacant().ok())) {
    v1::ExportSessionRequest request;
    request.set_session_id(import_.session_id());
    request.set_for_move(true);
    ABSL_ASSIGN_OR_RETURN(auto response, from.Ask(&Stub::ExportSession, request));
    state = std::make_shared<v1::SessionState>(std::move(*response.mutable_state()));
    // A stored session comes back with its server, and must not be imported as well by then.
    if (absl::MutexLock lock(mutex_); !from.stores_sessions()) carried_ = state;
  }
  absl::StatusOr<Sighting> placed =
      state != nullptr ? Place(*state, survey) : survey.Vacant().status();
  if (placed.ok()) {
    Arrive(*placed);
    from.DeleteSession(import_.session_id()).IgnoreError();
    return placed;
  }
  // An import that was cut off is worth the server's wait, and no target is not.
  if (importing_ == nullptr || !survey.Vacant().ok()) {
    from.RenewSession(import_.session_id(), /*movable=*/false, /*resume=*/importing_ == nullptr)
        .IgnoreError();
  }
  return absl::UnavailableError(absl::StrCat(
      "the session's server is stopping, and no other takes it: ", placed.status().message()));
}

absl::StatusOr<Sighting> SessionLocator::Place(const v1::SessionState& state,
                                               const Survey& survey) {
  std::vector<Sighting> targets = survey.servers;
  std::erase_if(targets, [](const Sighting& server) { return server.draining; });
  // Going where a copy is leaves none behind for other holders to find.
  std::ranges::stable_partition(targets,
                                [](const Sighting& server) { return server.session.ok(); });
  absl::Status refusal = survey.Vacant().status();
  for (Sighting& target : targets) {
    target.session = Import(state, target);
    if (target.session.ok()) return target;
    refusal = target.session.status();
    if (IsOutage(refusal)) break;
    importing_ = nullptr;
  }
  return absl::UnavailableError(refusal.message());
}

absl::StatusOr<v1::Session> SessionLocator::Import(const v1::SessionState& state,
                                                   const Sighting& target) {
  RetryingChannel& to = *target.channel;
  const DeviceInfo* device = DeviceLike(import_.device(), to);
  if (device == nullptr) {
    return absl::FailedPreconditionError(
        absl::StrCat("the server has no device like ", import_.device()));
  }
  if (target.session.ok()) {
    if ((importing_ != nullptr && importing_->IsSameRun(to)) ||
        target.session->generation() > seen().generation || target.session->step() > state.step())
      return target.session;
    ABSL_RETURN_IF_ERROR(to.DeleteSession(import_.session_id()));
  }
  importing_ = target.channel;
  import_.set_generation(import_.generation() + 1);
  v1::ImportSessionRequest request = import_;
  *request.mutable_state() = state;
  if (device->name != request.device()) request.clear_device();
  const auto response = to.Ask(&Stub::ImportSession, request);
  if (response.ok()) return response->session();
  if (!absl::IsAlreadyExists(response.status())) return response.status();
  // Either this call was sent twice, or the stale copy's last calls are ending.
  absl::StatusOr<v1::Session> session = to.GetSession(import_.session_id());
  return session.ok() ? session : absl::UnavailableError(response.status().message());
}

bool SessionLocator::MayTurnUp(const Survey& survey, bool opener) const {
  const std::shared_ptr<RetryingChannel> server = last();
  // Another holder cannot see a state that the opener carries.
  if (!opener && drained_) return true;
  // A server that restarts may have no address for a while.
  if (server->stores_sessions()) return servers_.may_roam() && survey.Of(*server) == nullptr;
  return !survey.silence.ok() && (!opener || survey.Of(*server) == nullptr);
}

Sighting SessionLocator::Arrive(const Sighting& server) {
  drained_ = server.draining;
  importing_ = nullptr;
  import_.set_generation(std::max(import_.generation(), server.session->generation()));
  absl::MutexLock lock(mutex_);
  seen_ = std::max(seen_, Progress::Of(*server.session));
  last_ = server.channel;
  carried_ = nullptr;
  return server;
}

}  // namespace fp8d::client::internal
