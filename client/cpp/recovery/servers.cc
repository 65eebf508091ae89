#include "client/cpp/recovery/servers.h"

#include <algorithm>
#include <random>
#include <stop_token>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/transport/retry_budget.h"

namespace fp8d::client::internal {
namespace {

absl::Status CheckOptions(const ClientOptions& options) {
  constexpr int kMostLanes = 256;
  const auto [fewest, most] = std::minmax(options.connections, options.calls_in_flight);
  if (fewest < 1 || most > kMostLanes || options.chunk_bytes == 0) {
    return absl::InvalidArgumentError(
        absl::StrCat("connections and calls_in_flight must be from 1 to ", kMostLanes,
                     ", and chunk_bytes above 0"));
  }
  if (options.reconnect < absl::ZeroDuration()) {
    return absl::InvalidArgumentError("reconnect is negative; give zero to fail at once");
  }
  return absl::OkStatus();
}

// A refusal, as of the token, says more than any number of servers that are down.
void AddSilence(const absl::Status& cause, absl::Status& silence) {
  constexpr size_t kLongestMessage = 1000;
  if (silence.ok() || (IsOutage(silence) && !IsOutage(cause))) {
    silence = cause;
  } else if (IsOutage(silence) && silence.message().size() < kLongestMessage) {
    silence = {silence.code(), absl::StrCat(silence.message(), "; ", cause.message())};
  }
}

Sighting SightingOf(std::shared_ptr<RetryingChannel> channel,
                    const v1::GetServerInfoResponse& info) {
  uint64_t free_memory = UINT64_MAX;
  for (const auto& device : info.devices()) {
    const uint64_t limit = device.memory_limit_bytes();
    free_memory = std::min(free_memory, limit - std::min(limit, device.memory_used_bytes()));
  }
  return {std::move(channel), info.draining(),
          static_cast<double>(info.session_count()) / std::max(info.devices_size(), 1),
          free_memory};
}

}  // namespace

const Sighting* Survey::Of(const RetryingChannel& channel) const {
  const auto found = std::ranges::find_if(
      servers, [&](const Sighting& server) { return server.channel->IsSameRun(channel); });
  return found == servers.end() ? nullptr : &*found;
}

const Sighting* Survey::Holder(Progress seen) const {
  const auto rank = [](const Sighting& server) {
    return std::pair(Progress::Of(*server.session), !server.session->paused());
  };
  const Sighting* best = nullptr;
  for (const Sighting& server : servers) {
    if (!server.session.ok() || Progress::Of(*server.session) < seen) continue;
    if (best == nullptr || rank(server) > rank(*best)) best = &server;
  }
  return best;
}

absl::Status Survey::CheckNewest(const Sighting& holder) const {
  if (silence.ok() || (!holder.session->moving() && !holder.session->expired())) {
    return absl::OkStatus();
  }
  return absl::UnavailableError(absl::StrCat(
      "the only copy of the session in reach may be out of date, and ", silence.message()));
}

absl::StatusOr<std::shared_ptr<RetryingChannel>> Survey::Vacant() const {
  const auto found = std::ranges::find(servers, false, &Sighting::draining);
  if (found != servers.end()) return found->channel;
  if (servers.empty()) return silence;
  return absl::UnavailableError("every server that answers is stopping");
}

absl::Status Survey::Absence() const {
  if (servers.empty()) return silence;
  absl::Status absence;
  for (const Sighting& server : servers) {
    const absl::Status& status = server.session.status();
    if (IsSessionExpired(status)) return status;
    absence.Update(status);
  }
  if (absence.ok()) absence = absl::NotFoundError("the only copies of the session are out of date");
  if (silence.ok()) return absence;
  return {absence.code(), absl::StrCat(absence.message(), "; and ", silence.message())};
}

Servers::Servers(std::vector<std::string> addresses, ClientOptions options,
                 std::shared_ptr<Credentials> credentials,
                 std::shared_ptr<grpc::Channel> grpc_channel)
    : addresses_(std::move(addresses)),
      options_(std::move(options)),
      credentials_(std::move(credentials)),
      grpc_channel_(std::move(grpc_channel)),
      may_roam_(addresses_.size() > 1 || IsHostName(addresses_.front())) {}

absl::StatusOr<Sighting> Servers::Greet(const Address& address) {
  std::shared_ptr<RetryingChannel> known;
  if (absl::MutexLock lock(mutex_); channels_.contains(address.target)) {
    known = channels_[address.target];
  }
  if (known != nullptr) {
    const auto info = known->Ask(&Stub::GetServerInfo, {});
    if (info.ok()) return SightingOf(known, *info);
  }
  // A new channel does not wait out the old one's backoff.
  auto made = std::make_shared<RetryingChannel>(address, options_, credentials_, grpc_channel_);
  ABSL_ASSIGN_OR_RETURN(const v1::GetServerInfoResponse info, made->Handshake());
  absl::MutexLock lock(mutex_);
  std::shared_ptr<RetryingChannel>& latest = channels_[address.target];
  if (latest == nullptr || !latest->IsSameRun(*made)) latest.swap(made);
  return SightingOf(latest, info);
}

absl::StatusOr<Sighting> Servers::Probe(const Address& address,
                                        const std::optional<std::string>& session_id) {
  const ScopedDeadline deadline(options_.connect_timeout);
  ABSL_ASSIGN_OR_RETURN(Sighting server, Greet(address));
  if (!session_id) return server;
  server.session = server.channel->GetSession(*session_id);
  if (IsOutage(server.session.status())) return server.session.status();
  return server;
}

std::vector<absl::StatusOr<Sighting>> Servers::ProbeAll(
    const std::vector<Address>& addresses, const std::optional<std::string>& session_id) {
  if (addresses.size() == 1) return {Probe(addresses.front(), session_id)};
  std::vector<absl::StatusOr<Sighting>> answers(addresses.size());
  std::stop_source enough;
  const std::stop_callback pass_on(Bounds::Current().stop, [&] { enough.request_stop(); });
  absl::Mutex mutex;
  size_t pending = addresses.size();
  bool of_use = false;
  const auto watch = [&] {
    const auto ended = [&] { return pending == 0; };
    const auto served = [&] { return of_use || ended(); };
    absl::MutexLock lock(mutex, absl::Condition(&served));
    mutex.AwaitWithTimeout(absl::Condition(&ended), options_.connect_timeout / 5);
  };
  ParallelFor(addresses.size() + 1, addresses.size() + 1, [&](size_t index, size_t) {
    if (index == addresses.size()) {
      watch();
      enough.request_stop();
      return absl::OkStatus();
    }
    const ScopedBounds bounds({Bounds::Current().deadline, enough.get_token()});
    const absl::StatusOr<Sighting>& answer = answers[index] = Probe(addresses[index], session_id);
    absl::MutexLock lock(mutex);
    --pending;
    of_use |= answer.ok() && (session_id ? answer->session.ok() : !answer->draining);
    return absl::OkStatus();
  }).IgnoreError();
  return answers;
}

Survey Servers::Look(const std::optional<std::string>& session_id) {
  Survey survey;
  std::vector<Address> addresses;
  for (const std::string& name : addresses_) {
    const absl::StatusOr<std::vector<Address>> resolved = Resolve(name);
    if (resolved.ok()) {
      addresses.insert(addresses.end(), resolved->begin(), resolved->end());
    } else {
      AddSilence(resolved.status(), survey.silence);
    }
  }
  for (absl::StatusOr<Sighting>& answer : ProbeAll(addresses, session_id)) {
    if (!answer.ok()) {
      AddSilence(answer.status(), survey.silence);
    } else if (survey.Of(*answer->channel) == nullptr) {
      survey.servers.push_back(*std::move(answer));
    }
  }
  // Clients that start together must not all take the first of equals.
  thread_local std::minstd_rand random(std::random_device{}());
  std::ranges::shuffle(survey.servers, random);
  std::ranges::stable_sort(survey.servers, {}, &Sighting::load);

  absl::MutexLock lock(mutex_);
  std::erase_if(channels_, [&](const auto& known) {
    return std::ranges::find(addresses, known.first, &Address::target) == addresses.end();
  });
  return survey;
}

absl::StatusOr<std::shared_ptr<RetryingChannel>> Servers::Connect() {
  ABSL_RETURN_IF_ERROR(CheckOptions(options_));
  const ScopedDeadline deadline(options_.connect_timeout);
  while (true) {
    const Survey survey = Look();
    if (!survey.servers.empty()) return survey.Vacant().value_or(survey.servers[0].channel);
    if (!options_.wait_for_server || !IsOutage(survey.silence)) return survey.silence;
    if (const absl::Status end = SleepAbout(absl::Milliseconds(100)); !end.ok()) {
      return absl::Status(end.code(), survey.silence.message());
    }
  }
}

absl::Status Servers::Persist(absl::FunctionRef<absl::Status()> work) const {
  const ScopedDeadline deadline(options_.call_timeout);
  const auto never = [] { return false; };
  RetryBudget retry_budget(options_.reconnect, never);
  while (true) {
    absl::Status status = work();
    if (!IsOutage(status)) return status;
    ABSL_RETURN_IF_ERROR(retry_budget.Pause(status));
  }
}

}  // namespace fp8d::client::internal
