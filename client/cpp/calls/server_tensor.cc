#include "fp8d/server_tensor.h"

#include <algorithm>
#include <string>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/calls/call.h"
#include "client/cpp/recovery/session_failover.h"
#include "client/cpp/transport/batch.h"

namespace fp8d::client {

using internal::Resident;
using internal::ServerBinding;

struct ServerTensor::Buffer {
  ~Buffer() { Replace(""); }

  // What cannot be deleted here is freed when its session ends.
  void Replace(std::string other) const {
    {
      absl::MutexLock lock(mutex);
      id.swap(other);
    }
    if (session->IsOn(*channel)) channel->DeleteBuffer(session->id(), other).IgnoreError();
  }

  const std::shared_ptr<internal::SessionFailover> session;
  const std::shared_ptr<internal::RetryingChannel> channel;
  mutable std::string id ABSL_GUARDED_BY(mutex);
  mutable absl::Mutex mutex;
};

ServerTensor::ServerTensor(std::shared_ptr<const Buffer> buffer, DType dtype, Shape shape)
    : buffer_(std::move(buffer)), dtype_(dtype), shape_(std::move(shape)) {}

std::string ServerTensor::buffer_id() const {
  absl::MutexLock lock(buffer_->mutex);
  return buffer_->id;
}

absl::StatusOr<Tensor> ServerTensor::Read() const {
  const v1::Tensor stored = internal::TensorType::Of(*this).At(internal::PlaceOf(*this));
  Tensor tensor;
  ABSL_RETURN_IF_ERROR(buffer_->session->Run([&](ServerBinding& binding) -> absl::Status {
    ABSL_RETURN_IF_ERROR(Resident::Check("to read", *this, binding));
    return internal::OneCall(binding, {}, [&](internal::TensorCodec& codec) {
      return internal::ReceiveIfAny(stored, codec, tensor);
    });
  }));
  return tensor;
}

absl::Status ServerTensor::Write(const TensorView& view) const {
  ABSL_RETURN_IF_ERROR(view.Validate());
  ABSL_RETURN_IF_ERROR(internal::TensorType::Of(*this).Match("values", {view.dtype, view.shape}));
  return buffer_->session->Run(
      [&](ServerBinding& binding) { return Resident::Write(*this, view, binding); });
}

namespace internal {

namespace {

absl::StatusOr<std::string> NewResidentBuffer(ServerBinding& binding, DType dtype,
                                              const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, ElementSize(dtype)));
  const auto create = [&] {
    return binding.channel()->CreateBuffer(binding.session_id(), std::max<size_t>(size, 1),
                                           v1::BUFFER_KIND_PRIVATE);
  };
  absl::StatusOr<v1::CreateBufferResponse> buffer = create();
  if (absl::IsResourceExhausted(buffer.status()) && binding.buffers()->Trim()) buffer = create();
  ABSL_RETURN_IF_ERROR(buffer.status());
  return buffer->buffer_id();
}

}  // namespace

absl::StatusOr<ServerTensor> Resident::Allocate(const std::shared_ptr<SessionFailover>& session,
                                                ServerBinding& binding, DType dtype,
                                                const Shape& shape) {
  ABSL_ASSIGN_OR_RETURN(std::string id, NewResidentBuffer(binding, dtype, shape));
  return ServerTensor(
      std::make_shared<ServerTensor::Buffer>(session, binding.channel(), std::move(id)), dtype,
      shape);
}

absl::Status Resident::Check(std::string_view role, const ServerTensor& tensor,
                             const ServerBinding& binding) {
  const ServerTensor::Buffer& buffer = *tensor.buffer_;
  // The server refuses another session's.
  if (buffer.channel->epoch() == binding.channel()->epoch() ||
      buffer.session->id() != binding.session_id()) {
    return absl::OkStatus();
  }
  return Lost(absl::StrCat("the server tensor ", Name(tensor.dtype()), " ",
                           ToString(tensor.shape()), " (", role, ")"),
              "make another with Allocate() or Upload()");
}

absl::Status Resident::Write(const ServerTensor& tensor, const TensorView& view,
                             ServerBinding& binding) {
  ABSL_RETURN_IF_ERROR(Check("to write", tensor, binding));
  const RetryingChannel& channel = *binding.channel();
  const auto stays = [] { return false; };
  RetryBudget retry_budget(channel.options().reconnect, stays);
  while (true) {
    const uint64_t resends = channel.resends();
    ABSL_RETURN_IF_ERROR(OneCall(
        binding, {}, [&](TensorCodec& codec) { return codec.Store(view, tensor.buffer_id()); }));
    if (channel.resends() == resends) return absl::OkStatus();
    // A chunk's first copy could land after the tensor's next values.
    ABSL_RETURN_IF_ERROR(retry_budget.Pause(absl::UnavailableError("connections keep being cut")));
    ABSL_ASSIGN_OR_RETURN(std::string id,
                          NewResidentBuffer(binding, tensor.dtype(), tensor.shape()));
    tensor.buffer_->Replace(std::move(id));
  }
}

}  // namespace internal
}  // namespace fp8d::client
