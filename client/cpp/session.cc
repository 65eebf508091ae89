#include "fp8d/session.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/casts.h"
#include "client/cpp/connection.h"
#include "client/cpp/transport.h"
#include "client/cpp/wire.h"

namespace fp8d::client {
namespace {

// Steps never go back, even when the answers to two threads arrive out of order.
void AdvanceStep(internal::SessionState& state, uint64_t step) {
  uint64_t known = state.step;
  while (known < step && !state.step.compare_exchange_weak(known, step)) {
  }
}

}  // namespace

using internal::Cost;
using internal::Strides;
using internal::Stub;
using internal::Transfer;

Session::Session(std::shared_ptr<internal::Connection> connection, const SessionInfo& info,
                 bool owned, bool keep_alive)
    : state_(new internal::SessionState{std::move(connection), info.id, info.step, owned,
                                        keep_alive}) {
  if (keep_alive) state_->connection->leases().Add(info.id, info.lease);
}

Session& Session::operator=(Session&& other) noexcept {
  if (this != &other) {
    Close().IgnoreError();
    state_ = std::move(other.state_);
  }
  return *this;
}

Session::~Session() { Close().IgnoreError(); }

const std::string& Session::id() const { return state_->id; }

uint64_t Session::step() const { return state_->step; }

absl::StatusOr<QuantizedTensor> Session::Quantize(const TensorView& input,
                                                  const QuantizeOptions& options) const {
  return internal::Only(QuantizeBatch({{.input = input, .options = options}}));
}

absl::StatusOr<std::vector<QuantizedTensor>> Session::QuantizeBatch(
    absl::Span<const QuantizeItem> items) const {
  return internal::Quantize(*state_->connection, id(), step(), items);
}

absl::StatusOr<uint64_t> Session::Observe(absl::Span<const Observation> observations) const {
  // The tags, lengths, format and amax around a slot's name.
  constexpr uint64_t kObservationOverhead = 24;
  std::vector<Cost> costs;
  costs.reserve(observations.size());
  for (const Observation& observation : observations) {
    costs.push_back({.request = {.fixed = observation.slot.size() + kObservationOverhead}});
  }
  const uint64_t open_step = step();
  uint64_t nonfinite = 0;
  ABSL_RETURN_IF_ERROR(internal::ForEachCall(
      *state_->connection, id(), costs, [&](Transfer&, size_t begin, size_t end) -> absl::Status {
        v1::ObserveRequest request;
        request.set_session_id(id());
        request.set_step(open_step);
        for (const Observation& from : observations.subspan(begin, end - begin)) {
          v1::Observation& to = *request.add_observations();
          to.set_slot(from.slot);
          to.set_amax(from.amax);
          if (from.format) to.set_format(internal::ToProto(*from.format));
        }
        ABSL_ASSIGN_OR_RETURN(const auto response,
                              state_->connection->Call(&Stub::Observe, request));
        nonfinite += response.nonfinite();
        return absl::OkStatus();
      }));
  return nonfinite;
}

absl::Status Session::Step() {
  v1::StepRequest request;
  request.set_session_id(id());
  request.set_step(step());
  ABSL_ASSIGN_OR_RETURN(const auto response, state_->connection->Call(&Stub::Step, request));
  AdvanceStep(*state_, response.step());
  return absl::OkStatus();
}

absl::Status Session::Refresh() {
  ABSL_ASSIGN_OR_RETURN(const SessionInfo info, state_->connection->RenewSession(id()));
  AdvanceStep(*state_, info.step);
  return absl::OkStatus();
}

absl::StatusOr<Linear> Session::CreateLinear(std::string_view name, const TensorView& weight,
                                             const LinearOptions& options) const {
  Cost cost{.request = {.fixed = name.size()}};
  ABSL_RETURN_IF_ERROR(cost.AddInput("weight", weight));
  ABSL_RETURN_IF_ERROR(cost.AddInput("bias", options.bias));
  LayerInfo layer;
  ABSL_RETURN_IF_ERROR(
      internal::OneCall(*state_->connection, id(), cost, [&](Transfer& transfer) -> absl::Status {
        v1::CreateLayerRequest request;
        request.set_session_id(id());
        request.set_name(name);
        request.set_recipe(internal::ToProto(options.recipe));
        if (options.bias) {
          ABSL_RETURN_IF_ERROR(
              transfer.Send(*options.bias, Strides::kContiguous, *request.mutable_bias()));
        }
        ABSL_RETURN_IF_ERROR(
            transfer.Send(weight, Strides::kRowsOrColumns, *request.mutable_weight()));
        ABSL_ASSIGN_OR_RETURN(const auto response,
                              state_->connection->Call(&Stub::CreateLayer, request));
        layer = internal::FromProto(response.layer());
        return absl::OkStatus();
      }));
  return Linear(state_, layer);
}

absl::StatusOr<Linear> Session::GetLinear(std::string_view name) const {
  v1::GetSessionRequest request;
  request.set_session_id(id());
  ABSL_ASSIGN_OR_RETURN(const auto response, state_->connection->Call(&Stub::GetSession, request));
  for (const v1::Layer& layer : response.layers()) {
    if (layer.name() == name) return Linear(state_, internal::FromProto(layer));
  }
  return absl::NotFoundError(
      absl::StrCat("the session has no layer \"", absl::Utf8SafeCEscape(name), "\""));
}

absl::StatusOr<std::string> Session::Export() const {
  v1::ExportSessionRequest request;
  request.set_session_id(id());
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        state_->connection->Call(&Stub::ExportSession, request));
  return response.state().SerializeAsString();
}

absl::Status Session::Close() {
  if (state_ == nullptr) return absl::OkStatus();
  if (state_->kept_alive.exchange(false)) state_->connection->leases().Remove(id());
  return state_->owned.exchange(false) ? state_->connection->DeleteSession(id()) : absl::OkStatus();
}

void Session::Release() { state_->owned = false; }

}  // namespace fp8d::client
