#include "client/cpp/recovery/session_failover.h"

#include <algorithm>
#include <optional>
#include <vector>

#include "absl/status/status_macros.h"
#include "client/cpp/tensors/wire.h"
#include "client/cpp/transport/batch.h"

namespace fp8d::client::internal {
namespace {

constexpr absl::Duration kDrainPollPeriod = absl::Seconds(1);
// A renewal also notices a restart, and other holders wait only 10 s for this one's layers.
constexpr absl::Duration kRestartPollPeriod = absl::Seconds(3);

}  // namespace

absl::StatusOr<uint64_t> Observe(ServerBinding& binding, uint64_t step,
                                 absl::Span<const Observation> observations) {
  // The tags, lengths, format and amax around a slot's name.
  constexpr uint64_t kObservationOverhead = 24;
  std::vector<Cost> costs;
  costs.reserve(observations.size());
  for (const Observation& observation : observations) {
    costs.push_back({.request = {.fixed = observation.slot.size() + kObservationOverhead}});
  }
  std::atomic<uint64_t> nonfinite = 0;
  ABSL_RETURN_IF_ERROR(
      ForEachCall(binding, costs, [&](TensorCodec&, size_t begin, size_t end) -> absl::Status {
        v1::ObserveRequest request;
        request.set_session_id(binding.session_id());
        request.set_step(step);
        for (const Observation& from : observations.subspan(begin, end - begin)) {
          v1::Observation& to = *request.add_observations();
          to.set_slot(from.slot);
          to.set_amax(from.amax);
          if (from.format) to.set_format(ToProto(*from.format));
        }
        ABSL_ASSIGN_OR_RETURN(const auto response,
                              binding.channel()->Call(&Stub::Observe, request));
        nonfinite += response.nonfinite();
        return absl::OkStatus();
      }));
  return nonfinite.load();
}

SessionFailover::SessionFailover(const std::shared_ptr<Servers>& servers,
                                 const std::shared_ptr<RetryingChannel>& channel,
                                 const v1::Session& session, bool opener, bool keep_alive,
                                 RestoreLayer restore)
    : Failover(servers, std::make_shared<ServerBinding>(channel, FromProto(session))),
      id_(session.id()),
      step_(session.step()),
      opener_(opener),
      owned_(opener),
      movable_(opener && keep_alive && (servers->may_roam() || !channel->stores_sessions())),
      locator_(*servers, channel, session) {
  if (!keep_alive) return;
  OfferToMove(*channel);
  const absl::Duration period = RenewalPeriod(absl::Seconds(session.lease_seconds()));
  renewal_ =
      servers->renewer().Add(std::min(period, movable_ ? kDrainPollPeriod : kRestartPollPeriod),
                             [this] { return Tend(); });
  // A chore of its own, since uploading weights may take longer than a lease.
  restoring_ = servers->renewer().Add(std::min(period, kDrainPollPeriod), [this, restore] {
    RestoreLayers(restore);
    return true;
  });
}

void SessionFailover::AdvanceStep(uint64_t step) {
  locator_.SeeStep(step);
  // Steps never go back, even when the answers to two threads arrive out of order.
  for (uint64_t known = step_; known < step && !step_.compare_exchange_weak(known, step);) {
  }
}

bool SessionFailover::IsOn(const RetryingChannel& channel) const {
  return binding()->channel()->epoch() == channel.epoch();
}

void SessionFailover::OfferToMove(RetryingChannel& channel) {
  // Tend() says it again.
  if (movable_) channel.RenewSession(id_, /*movable=*/true).IgnoreError();
}

bool SessionFailover::HasLeft(const RetryingChannel& channel, bool silent) {
  if (!servers()->may_roam() || ended_ || (opener_ && !silent)) return false;
  const Survey survey = servers()->Look(id_);
  const Sighting* own = survey.Of(channel);
  if (own != nullptr && own->session.ok()) return false;
  // A server that drains deletes a session which has moved, perhaps to one that is away.
  if (!silent && !survey.silence.ok() && (own == nullptr || own->draining)) return true;
  return survey.Holder(locator_.seen()) != nullptr;
}

absl::StatusOr<std::shared_ptr<ServerBinding>> SessionFailover::Recover(
    const std::shared_ptr<ServerBinding>& old) {
  if (ended_) return absl::NotFoundError("the session has been closed");
  ABSL_ASSIGN_OR_RETURN(const Sighting server, locator_.Locate(opener_));
  if (old->channel()->IsInEpoch(*server.session)) return old;
  old->buffers()->Abandon();
  OfferToMove(*server.channel);
  auto next = std::make_shared<ServerBinding>(server.channel->ForSession(*server.session),
                                              FromProto(*server.session));
  const uint64_t open_step = server.session->step();
  const ScopedDeadline deadline(servers()->options().connect_timeout);
  absl::Status status = Observe(*next, open_step, recovery_state_.AmaxesOf(open_step)).status();
  // Another holder may have committed the step meanwhile.
  if (!status.ok() && !absl::IsAborted(status)) return status;
  return next;
}

bool SessionFailover::Tend() {
  const ScopedBounds bounds({.stop = closing_.get_token()});
  if (!shut()) {
    const std::shared_ptr<ServerBinding> here = binding();
    const absl::StatusOr<v1::Session> session =
        here->channel()->RenewSession(id_, movable_ ? std::optional(true) : std::nullopt);
    const absl::Status& status = session.status();
    if (session.ok()) {
      locator_.SeeStep(session->step());
      if (!session->paused() && here->channel()->IsInEpoch(*session)) return true;
    } else if (!IsDisplaced(status) && !HasLeft(*here->channel(), IsOutage(status))) {
      // Another thread may just have moved it.
      return !absl::IsNotFound(status) || shut() || binding() != here;
    }
    Shut(*here);
  }
  return !absl::IsNotFound(Reopen());
}

void SessionFailover::RestoreLayers(RestoreLayer restore) {
  const ScopedBounds bounds({.stop = closing_.get_token()});
  const std::string epoch = binding()->channel()->epoch();
  if (epoch == restored_epoch_) return;
  for (const std::string& name : recovery_state_.RestorableLayers(epoch)) {
    // After a refusal, the layer's next use tries again, and reports it.
    if (IsOutage(Run([&](ServerBinding& here) { return restore(recovery_state_, here, name); }))) {
      return;
    }
  }
  restored_epoch_ = epoch;
}

absl::StatusOr<std::string> SessionFailover::Export() {
  const auto serialize = [](v1::SessionState state) {
    state.clear_layer_records();
    return state.SerializeAsString();
  };
  if (const auto state = locator_.carried()) return serialize(*state);
  v1::ExportSessionRequest request;
  request.set_session_id(id_);
  request.set_for_move(false);
  auto response = Run([&](ServerBinding& binding) {
    return binding.channel()->Call(&Stub::ExportSession, request);
  });
  if (absl::IsUnavailable(response.status())) {
    if (const auto state = locator_.carried()) return serialize(*state);
    if (const auto server = locator_.FindStranded()) {
      response = server->Ask(&Stub::ExportSession, request);
    }
  }
  ABSL_RETURN_IF_ERROR(response.status());
  return serialize(response->state());
}

absl::Status SessionFailover::Close() {
  closing_.request_stop();
  servers()->renewer().Remove(renewal_.exchange(0));
  servers()->renewer().Remove(restoring_.exchange(0));
  opener_ = false;
  const bool awaited = movable_.exchange(false);
  if (owned_.exchange(false)) {
    ended_ = true;
    binding()->buffers()->Abandon();
    return locator_.last()->DeleteSession(id_);
  }
  const ScopedBounds unbounded({});
  if (awaited)
    locator_.last()->RenewSession(id_, /*movable=*/false, /*resume=*/false).IgnoreError();
  return absl::OkStatus();
}

}  // namespace fp8d::client::internal
