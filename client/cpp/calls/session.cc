#include "fp8d/session.h"

#include <exception>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/calls/call.h"
#include "client/cpp/calls/casts.h"
#include "client/cpp/calls/chain.h"
#include "client/cpp/calls/layers.h"
#include "client/cpp/recovery/session_failover.h"

namespace fp8d::client {

using internal::Layers;
using internal::Resident;
using internal::ServerBinding;
using internal::Stub;

Session::Session(std::shared_ptr<internal::SessionFailover> state) : state_(std::move(state)) {}

Session& Session::operator=(Session&& other) noexcept {
  if (this != &other) {
    Close().IgnoreError();
    state_ = std::move(other.state_);
  }
  return *this;
}

Session::~Session() {
  if (state_ != nullptr && std::uncaught_exceptions() > 0) Release();
  Close().IgnoreError();
}

const std::string& Session::id() const { return state_->id(); }

uint64_t Session::step() const { return state_->step(); }

absl::StatusOr<QuantizedTensor> Session::Quantize(const TensorView& input,
                                                  const QuantizeOptions& options) const {
  return internal::Only(QuantizeBatch({{.input = input, .options = options}}));
}

absl::StatusOr<std::vector<QuantizedTensor>> Session::QuantizeBatch(
    absl::Span<const QuantizeItem> items) const {
  const uint64_t open_step = step();
  return state_->Run([&](ServerBinding& binding) {
    auto results = internal::Quantize(binding, open_step, items);
    for (size_t i = 0; results.ok() && i < items.size(); ++i) {
      const QuantizeOptions& options = items[i].options;
      const auto* delayed = std::get_if<Delayed>(&options.scaling);
      if (delayed == nullptr || !delayed->record) continue;
      for (const float amax : (*results)[i].amax.floats()) {
        state_->recovery_state().AddAmax(open_step, delayed->slot, options.format, amax);
      }
    }
    return results;
  });
}

absl::StatusOr<Tensor> Session::Dequantize(const QuantizedTensor& tensor, DType dtype) const {
  return internal::Only(DequantizeBatch({tensor.ToDequantizeItem(dtype)}));
}

absl::StatusOr<std::vector<Tensor>> Session::DequantizeBatch(
    absl::Span<const DequantizeItem> items) const {
  return state_->Run([&](ServerBinding& binding) { return internal::Dequantize(binding, items); });
}

absl::StatusOr<std::vector<TensorScale>> Session::ComputeScales(
    absl::Span<const TensorView> tensors, const ScaleOptions& options) const {
  return state_->Run(
      [&](ServerBinding& binding) { return internal::ComputeScales(binding, tensors, options); });
}

absl::StatusOr<uint64_t> Session::Observe(absl::Span<const Observation> observations) const {
  const uint64_t open_step = step();
  return state_->Run([&](ServerBinding& binding) -> absl::StatusOr<uint64_t> {
    ABSL_ASSIGN_OR_RETURN(const uint64_t dropped,
                          internal::Observe(binding, open_step, observations));
    for (const auto& [slot, amax, format] : observations) {
      state_->recovery_state().AddAmax(open_step, slot, format, amax);
    }
    return dropped;
  });
}

absl::Status Session::Step() {
  v1::StepRequest request;
  request.set_session_id(id());
  request.set_step(step());
  return state_->Run([&](ServerBinding& binding) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto response, binding.channel()->Call(&Stub::Step, request));
    state_->AdvanceStep(response.step());
    return absl::OkStatus();
  });
}

absl::Status Session::RestartStep() {
  return state_->Run([&](ServerBinding& binding) {
    return Layers(state_->recovery_state(), binding).DiscardPasses();
  });
}

absl::Status Session::Refresh() {
  v1::RenewSessionRequest request;
  request.set_session_id(id());
  return state_->Run([&](ServerBinding& binding) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(const auto response,
                          binding.channel()->Call(&Stub::RenewSession, request));
    state_->AdvanceStep(response.session().step());
    return absl::OkStatus();
  });
}

absl::StatusOr<Linear> Session::CreateLinear(std::string_view name, const Operand& weight,
                                             const LinearOptions& options) const {
  ABSL_ASSIGN_OR_RETURN(const LayerInfo info, state_->Run([&](ServerBinding& binding) {
    return Layers(state_->recovery_state(), binding).Create(name, weight, options);
  }));
  return Linear(state_, info);
}

absl::StatusOr<Linear> Session::GetLinear(std::string_view name) const {
  ABSL_ASSIGN_OR_RETURN(const LayerInfo info, state_->Run([&](ServerBinding& binding) {
    return Layers(state_->recovery_state(), binding).Get(name);
  }));
  return Linear(state_, info);
}

absl::StatusOr<Block> Session::CreateBlock(absl::Span<const Stage> stages) const {
  for (const Stage& stage : stages) {
    const auto* layer = std::get_if<Linear>(&stage);
    if (layer != nullptr && layer->session_->id() != id()) {
      return absl::InvalidArgumentError(
          absl::StrCat("the ", internal::LayerLabel(layer->name()), " belongs to another session"));
    }
  }
  ABSL_ASSIGN_OR_RETURN(internal::Chain chain, internal::Chain::Of(state_, stages));
  return Block(std::make_shared<const internal::Chain>(std::move(chain)));
}

absl::StatusOr<Experts> Session::CreateExperts(const Linear& gate_up, const Linear& down,
                                               Activation activation) const {
  const Shape first =
      internal::WeightShape(gate_up.experts(), gate_up.out_features(), gate_up.in_features());
  const Shape second =
      internal::WeightShape(down.experts(), down.out_features(), down.in_features());
  if (first != Shape{down.experts(), 2 * down.in_features(), down.out_features()}) {
    return absl::InvalidArgumentError(absl::StrCat(
        "gate_up is ", ToString(first), " and down is ", ToString(second),
        ", but they must be [experts, 2 * hidden, width] and [experts, width, hidden]"));
  }
  ABSL_ASSIGN_OR_RETURN(const Block block, CreateBlock({gate_up, down}));
  return Experts(block.chain_, activation);
}

absl::StatusOr<uint64_t> Session::DropHandles() const {
  v1::DropHandlesRequest request;
  request.set_session_id(id());
  request.set_all(true);
  ABSL_ASSIGN_OR_RETURN(const auto response, state_->Run([&](ServerBinding& binding) {
    return binding.channel()->Call(&Stub::DropHandles, request);
  }));
  return response.dropped();
}

absl::StatusOr<ServerTensor> Session::Allocate(DType dtype, Shape shape) const {
  return state_->Run(
      [&](ServerBinding& binding) { return Resident::Allocate(state_, binding, dtype, shape); });
}

absl::StatusOr<ServerTensor> Session::Upload(const TensorView& view) const {
  ABSL_RETURN_IF_ERROR(view.Validate());
  return state_->Run([&](ServerBinding& binding) -> absl::StatusOr<ServerTensor> {
    ABSL_ASSIGN_OR_RETURN(ServerTensor tensor,
                          Resident::Allocate(state_, binding, view.dtype, view.shape));
    ABSL_RETURN_IF_ERROR(Resident::Write(tensor, view, binding));
    return tensor;
  });
}

absl::StatusOr<TransportChoice> Session::GetTransport(const std::optional<Gpu>& gpu) const {
  return state_->Run([&](ServerBinding& binding) { return binding.ChooseTransport(gpu); });
}

absl::StatusOr<Tensor> Session::Empty(DType dtype, Shape shape,
                                      const std::optional<Gpu>& gpu) const {
  return state_->Run([&](ServerBinding& binding) { return binding.Empty(dtype, shape, gpu); });
}

void Session::Trim() const { state_->binding()->Trim(); }

internal::Strand& Session::strand() const { return state_->strand(); }

absl::StatusOr<std::string> Session::Export() const { return state_->Export(); }

absl::Status Session::Close() { return state_ == nullptr ? absl::OkStatus() : state_->Close(); }

void Session::Release() { state_->Release(); }

}  // namespace fp8d::client
