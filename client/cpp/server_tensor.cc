#include "fp8d/server_tensor.h"

#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/batch.h"
#include "client/cpp/call.h"
#include "client/cpp/connection.h"

namespace fp8d::client {

struct ServerTensor::Buffer {
  // What cannot be deleted here is freed when its session ends.
  ~Buffer() { session->connection->DeleteBuffer(session->id, id).IgnoreError(); }

  const std::shared_ptr<internal::SessionState> session;
  const std::string id;
};

ServerTensor::ServerTensor(std::shared_ptr<internal::SessionState> session, std::string buffer_id,
                           DType dtype, Shape shape)
    : buffer_(new Buffer{std::move(session), std::move(buffer_id)}),
      dtype_(dtype),
      shape_(std::move(shape)) {}

const std::string& ServerTensor::buffer_id() const { return buffer_->id; }

absl::StatusOr<Tensor> ServerTensor::Read() const {
  const v1::Tensor stored = internal::TensorType::Of(*this).At(internal::PlaceOf(*this));
  const internal::SessionState& session = *buffer_->session;
  Tensor tensor;
  ABSL_RETURN_IF_ERROR(internal::OneCall(session, {}, [&](internal::Transfer& transfer) {
    return internal::ReceiveIfAny(stored, transfer, tensor);
  }));
  return tensor;
}

absl::Status ServerTensor::Write(const TensorView& view) const {
  ABSL_RETURN_IF_ERROR(view.Validate());
  ABSL_RETURN_IF_ERROR(internal::TensorType::Of(*this).Match("values", {view.dtype, view.shape}));
  const internal::SessionState& session = *buffer_->session;
  return internal::OneCall(
      session, {}, [&](internal::Transfer& transfer) { return transfer.Store(view, buffer_id()); });
}

}  // namespace fp8d::client
