#include "client/cpp/calls/call.h"

#include <utility>
#include <variant>

#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/wire.h"

namespace fp8d::client::internal {

TensorType TensorType::Of(const Operand& operand) {
  if (const auto* view = std::get_if<TensorView>(&operand)) return {view->dtype, view->shape};
  const auto& tensor = std::get<ServerTensor>(operand);
  return {tensor.dtype(), tensor.shape()};
}

v1::Tensor TensorType::At(const v1::BufferRange& place) const {
  v1::Tensor tensor;
  tensor.set_dtype(ToProto(dtype));
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  *tensor.mutable_buffer() = place;
  return tensor;
}

absl::Status TensorType::Match(std::string_view role, const TensorType& given) const {
  if (given.dtype == dtype && given.shape == shape) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrCat(role, ": ", Name(given.dtype), " ",
                                                 ToString(given.shape), " given, but ", Name(dtype),
                                                 " ", ToString(shape), " is needed"));
}

v1::BufferRange PlaceOf(const ServerTensor& tensor) {
  v1::BufferRange place;
  place.set_buffer_id(tensor.buffer_id());
  return place;
}

std::optional<Gpu> GpuOf(const Operand& operand) {
  const auto* view = std::get_if<TensorView>(&operand);
  return view == nullptr ? std::nullopt : view->gpu;
}

void Call::Send(std::string_view role, const Operand& operand, Strides strides, v1::Tensor& to) {
  if (const auto* view = std::get_if<TensorView>(&operand)) {
    status_.Update(cost_.AddInput(role, *view));
    inputs_.push_back({view, strides, &to});
  } else {
    const auto& tensor = std::get<ServerTensor>(operand);
    status_.Update(Resident::Check(role, tensor, binding_));
    to = TensorType::Of(operand).At(PlaceOf(tensor));
  }
}

void Call::Expect(const TensorType& type, std::function<v1::BufferRange*()> to,
                  const std::optional<Gpu>& gpu) {
  status_.Update(cost_.response.AddPayload(type.shape, ElementSize(type.dtype)));
  outputs_.push_back({type, std::move(to), gpu});
}

void Call::ExpectInline(const TensorType& type) {
  status_.Update(cost_.response.AddInline(type.shape, ElementSize(type.dtype)));
}

v1::BufferRange Call::ExpectIn(std::string_view role, const TensorType& type,
                               const ServerTensor& tensor) {
  status_.Update(type.Match(role, TensorType::Of(tensor)));
  status_.Update(Resident::Check(role, tensor, binding_));
  // Only its description comes back.
  status_.Update(cost_.response.AddInline(type.shape, /*element_size=*/0));
  return PlaceOf(tensor);
}

absl::Status Call::Place(TensorCodec& codec) {
  for (const auto& [view, strides, to] : inputs_) {
    ABSL_RETURN_IF_ERROR(codec.Send(*view, strides, *to));
  }
  for (const auto& [type, to, gpu] : outputs_) {
    ABSL_RETURN_IF_ERROR(codec.Expect(type.shape, ElementSize(type.dtype), gpu, to));
  }
  return absl::OkStatus();
}

absl::Status ReceiveIfAny(const v1::Tensor& from, TensorCodec& codec, Tensor& to,
                          const std::optional<Gpu>& gpu) {
  if (from.dtype() == v1::DATA_TYPE_UNSPECIFIED) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(to, codec.Receive(from, gpu));
  return absl::OkStatus();
}

}  // namespace fp8d::client::internal
