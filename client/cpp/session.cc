#include "fp8d/session.h"

#include <algorithm>
#include <atomic>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/batch.h"
#include "client/cpp/call.h"
#include "client/cpp/casts.h"
#include "client/cpp/chain.h"
#include "client/cpp/connection.h"
#include "client/cpp/origin.h"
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

Session::Session(const std::shared_ptr<internal::Connection>& connection, const SessionInfo& info,
                 bool owned, bool keep_alive)
    : state_(new internal::SessionState{.connection = connection,
                                        .id = info.id,
                                        .step = info.step,
                                        .owned = owned,
                                        .renewal = keep_alive ? connection->KeepAlive(info) : 0,
                                        .origin = {connection, info}}) {}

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
  return internal::Quantize(state_->origin, step(), items);
}

absl::StatusOr<Tensor> Session::Dequantize(const QuantizedTensor& tensor, DType dtype) const {
  return internal::Only(DequantizeBatch({tensor.ToDequantizeItem(dtype)}));
}

absl::StatusOr<std::vector<Tensor>> Session::DequantizeBatch(
    absl::Span<const DequantizeItem> items) const {
  return internal::Dequantize(state_->origin, items);
}

absl::StatusOr<std::vector<TensorScale>> Session::ComputeScales(
    absl::Span<const TensorView> tensors, const ScaleOptions& options) const {
  return internal::ComputeScales(state_->origin, tensors, options);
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
  std::atomic<uint64_t> nonfinite = 0;
  ABSL_RETURN_IF_ERROR(internal::ForEachCall(
      state_->origin, costs, [&](Transfer&, size_t begin, size_t end) -> absl::Status {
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
  return nonfinite.load();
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

absl::StatusOr<Linear> Session::CreateLinear(std::string_view name, const Operand& weight,
                                             const LinearOptions& options) const {
  v1::CreateLayerRequest request;
  request.set_name(name);
  request.set_recipe(internal::ToProto(options.recipe));
  *request.mutable_options() = internal::ToProto(options.options);
  internal::Call call(*state_);
  if (options.bias) call.Send("bias", *options.bias, Strides::kContiguous, *request.mutable_bias());
  call.Send("weight", weight, Strides::kRowsOrColumns, *request.mutable_weight());
  ABSL_ASSIGN_OR_RETURN(const auto response, call.Make(&Stub::CreateLayer, request));
  return Linear(state_, internal::FromProto(response.layer()));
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

absl::StatusOr<Block> Session::CreateBlock(absl::Span<const Stage> stages) const {
  for (const Stage& stage : stages) {
    const auto* layer = std::get_if<Linear>(&stage);
    if (layer != nullptr && layer->session_->id != id()) {
      return absl::InvalidArgumentError(absl::StrCat(
          "the layer \"", absl::Utf8SafeCEscape(layer->name()), "\" belongs to another session"));
    }
  }
  ABSL_ASSIGN_OR_RETURN(internal::Chain chain, internal::Chain::Of(state_, stages));
  return Block(std::make_shared<const internal::Chain>(std::move(chain)));
}

absl::StatusOr<uint64_t> Session::DropHandles() const {
  v1::DropHandlesRequest request;
  request.set_session_id(id());
  request.set_all(true);
  ABSL_ASSIGN_OR_RETURN(const auto response, state_->connection->Call(&Stub::DropHandles, request));
  return response.dropped();
}

absl::StatusOr<ServerTensor> Session::Allocate(DType dtype, Shape shape) const {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  const auto create = [&] {
    return state_->connection->CreateBuffer(id(), std::max<size_t>(size, 1),
                                            v1::BUFFER_KIND_PRIVATE);
  };
  absl::StatusOr<v1::CreateBufferResponse> buffer = create();
  if (absl::IsResourceExhausted(buffer.status()) && state_->origin.workspace()->Trim()) {
    buffer = create();
  }
  ABSL_RETURN_IF_ERROR(buffer.status());
  return ServerTensor(state_, buffer->buffer_id(), dtype, std::move(shape));
}

absl::StatusOr<ServerTensor> Session::Upload(const TensorView& view) const {
  ABSL_RETURN_IF_ERROR(view.Validate());
  ABSL_ASSIGN_OR_RETURN(ServerTensor tensor, Allocate(view.dtype, view.shape));
  ABSL_RETURN_IF_ERROR(tensor.Write(view));
  return tensor;
}

absl::StatusOr<TransportChoice> Session::GetTransport(const std::optional<Gpu>& gpu) const {
  return state_->origin.ChooseTransport(gpu);
}

absl::StatusOr<Tensor> Session::Empty(DType dtype, Shape shape,
                                      const std::optional<Gpu>& gpu) const {
  return state_->origin.Empty(dtype, std::move(shape), gpu);
}

void Session::Trim() const { state_->origin.Trim(); }

internal::Strand& Session::strand() const { return state_->strand; }

absl::StatusOr<std::string> Session::Export() const {
  v1::ExportSessionRequest request;
  request.set_session_id(id());
  ABSL_ASSIGN_OR_RETURN(const auto response,
                        state_->connection->Call(&Stub::ExportSession, request));
  return response.state().SerializeAsString();
}

absl::Status Session::Close() {
  if (state_ == nullptr) return absl::OkStatus();
  state_->connection->renewer().Remove(state_->renewal.exchange(0));
  if (!state_->owned.exchange(false)) return absl::OkStatus();
  state_->origin.workspace()->Abandon();
  return state_->connection->DeleteSession(id());
}

void Session::Release() { state_->owned = false; }

}  // namespace fp8d::client
