#include "client/cpp/transport.h"

#include <algorithm>
#include <cstring>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/notification.h"
#include "client/cpp/strided.h"
#include "client/cpp/wire.h"

namespace fp8d::client::internal {
namespace {

// Bounds on the bytes around the elements: a call's ids and step, and a tensor's tags, lengths,
// buffer id, counts and statistics. A dimension and its stride take up to two 10-byte varints.
constexpr uint64_t kCallOverhead = 256;
constexpr uint64_t kTensorOverhead = 192;
constexpr uint64_t kDimensionOverhead = 20;
// Protobuf cannot encode 2 GiB, whatever the server allows.
constexpr uint64_t kLargestMessage = uint64_t{1} << 30;
constexpr uint64_t kChunkBytes = uint64_t{4} << 20;
// Below this, a copy is cheaper than keeping track of a loan.
constexpr size_t kSmallestLoan = 4096;
// Short, so that a client that dies in mid-call does not hold the device's memory for long.
constexpr absl::Duration kTemporaryLease = absl::Minutes(1);

std::string_view AsChars(std::span<const std::byte> bytes) {
  return {reinterpret_cast<const char*>(bytes.data()), bytes.size()};
}

absl::Status CopyOut(const absl::Cord& from, std::span<std::byte> to) {
  if (from.size() != to.size()) {
    return absl::DataLossError(
        absl::StrCat("the server sent ", from.size(), " bytes where ", to.size(), " were due"));
  }
  for (const std::string_view chunk : from.Chunks()) {
    std::memcpy(to.data(), chunk.data(), chunk.size());
    to = to.subspan(chunk.size());
  }
  return absl::OkStatus();
}

// Whether the server reads `view` where it lies, with no bytes sent but its elements.
bool IsDenseTranspose(const TensorView& view) {
  return view.shape.size() == 2 && view.strides == std::vector<int64_t>{1, view.shape[0]};
}

// The bytes that the items of one message may take.
uint64_t MessageRoom(const Connection& connection) {
  uint64_t limit = kLargestMessage;
  for (const uint64_t other :
       {connection.limits().max_message_bytes, connection.limits().max_queued_bytes,
        connection.options().max_message_bytes}) {
    if (other != 0) limit = std::min(limit, other);
  }
  return limit - std::min(limit, kCallOverhead);
}

class GrpcTransfer final : public Transfer {
 public:
  GrpcTransfer(Connection& connection, std::string session_id, uint64_t request_room,
               uint64_t response_room)
      : connection_(connection),
        session_id_(std::move(session_id)),
        request_room_(request_room),
        response_room_(response_room),
        chunk_bytes_(std::min(kChunkBytes, MessageRoom(connection))) {}

  // What cannot be deleted here is freed when its session ends.
  ~GrpcTransfer() override {
    if (temporary_session_) {
      connection_.leases().Remove(session_id_);
      connection_.DeleteSession(session_id_).IgnoreError();
    } else {
      for (const std::string& id : buffers_)
        connection_.DeleteBuffer(session_id_, id).IgnoreError();
    }
    // gRPC, or a server in this process, may drop the last reference after the call has returned.
    loan_.reset();
    loans_returned_.WaitForNotification();
  }

  const std::string& session_id() const override { return session_id_; }

  absl::Status Send(const TensorView& view, Strides strides, v1::Tensor& to) override {
    ABSL_ASSIGN_OR_RETURN(absl::Cord bytes, Describe(view, strides, to));
    if (bytes.size() <= request_room_) {
      request_room_ -= bytes.size();
      to.set_data(bytes);
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(*to.mutable_buffer(), NewBuffer(bytes.size()));
    return WriteChunks(bytes, to.buffer().buffer_id());
  }

  absl::Status SendInline(const TensorView& view, v1::Tensor& to) override {
    ABSL_ASSIGN_OR_RETURN(const absl::Cord bytes, Describe(view, Strides::kContiguous, to));
    to.set_data(bytes);
    return absl::OkStatus();
  }

  absl::Status Store(const TensorView& view, const std::string& buffer_id) override {
    v1::Tensor description;
    ABSL_ASSIGN_OR_RETURN(const absl::Cord bytes,
                          Describe(view, Strides::kContiguous, description));
    return WriteChunks(bytes, buffer_id);
  }

  absl::Status Expect(const Shape& shape, size_t element_size,
                      absl::FunctionRef<v1::BufferRange*()> to) override {
    ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, element_size));
    if (size <= response_room_) {
      response_room_ -= size;
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(*to(), NewBuffer(size));
    return absl::OkStatus();
  }

  absl::StatusOr<Tensor> Receive(const v1::Tensor& from) override {
    ABSL_ASSIGN_OR_RETURN(Tensor tensor,
                          Tensor::Allocate(static_cast<DType>(from.dtype()),
                                           Shape(from.shape().begin(), from.shape().end())));
    const std::span<std::byte> bytes = tensor.mutable_bytes();
    if (!from.has_buffer()) {
      ABSL_RETURN_IF_ERROR(CopyOut(from.data(), bytes));
      return tensor;
    }
    v1::ReadBufferRequest request;
    request.set_session_id(session_id_);
    *request.mutable_source() = from.buffer();
    for (uint64_t offset = 0; offset < bytes.size(); offset += chunk_bytes_) {
      request.mutable_source()->set_offset(from.buffer().offset() + offset);
      request.set_size(std::min(chunk_bytes_, bytes.size() - offset));
      ABSL_ASSIGN_OR_RETURN(const auto response, connection_.Call(&Stub::ReadBuffer, request));
      ABSL_RETURN_IF_ERROR(CopyOut(response.data(), bytes.subspan(offset, request.size())));
    }
    return tensor;
  }

 private:
  // Fills in all of `to` but its storage, and returns the bytes to store.
  absl::StatusOr<absl::Cord> Describe(const TensorView& view, Strides strides, v1::Tensor& to) {
    to.set_dtype(ToProto(view.dtype));
    to.mutable_shape()->Assign(view.shape.begin(), view.shape.end());
    if (!IsContiguous(view)) {
      if (strides == Strides::kContiguous || !IsDenseTranspose(view)) {
        ABSL_ASSIGN_OR_RETURN(Tensor copy, Tensor::CopyOf(view));
        const std::string_view bytes = AsChars(copy.bytes());
        return absl::MakeCordFromExternal(bytes, [owner = std::move(copy)] {});
      }
      to.mutable_strides()->Assign(view.strides.begin(), view.strides.end());
    }
    const std::string_view bytes = AsChars(view.bytes.first(Extent(view).value()));
    // Waiting for a stalled connection to return a loan could outlast a deadline.
    const bool has_deadline = connection_.options().call_timeout != absl::InfiniteDuration();
    if (has_deadline || bytes.size() < kSmallestLoan) return absl::Cord(bytes);
    return absl::MakeCordFromExternal(bytes, [loan = loan_] {});
  }

  absl::Status WriteChunks(const absl::Cord& bytes, const std::string& buffer_id) {
    v1::WriteBufferRequest request;
    request.set_session_id(session_id_);
    request.mutable_to()->set_buffer_id(buffer_id);
    for (uint64_t offset = 0; offset < bytes.size(); offset += chunk_bytes_) {
      request.mutable_to()->set_offset(offset);
      request.set_data(bytes.Subcord(offset, chunk_bytes_));
      ABSL_RETURN_IF_ERROR(connection_.Call(&Stub::WriteBuffer, request).status());
    }
    return absl::OkStatus();
  }

  absl::StatusOr<v1::BufferRange> NewBuffer(uint64_t size) {
    if (session_id_.empty()) {
      ABSL_RETURN_IF_ERROR(OpenTemporarySession());
    }
    ABSL_ASSIGN_OR_RETURN(std::string id, connection_.CreateBuffer(session_id_, size));
    v1::BufferRange range;
    range.set_buffer_id(buffers_.emplace_back(std::move(id)));
    return range;
  }

  absl::Status OpenTemporarySession() {
    const absl::Duration lease = std::min(kTemporaryLease, connection_.limits().max_lease);
    v1::CreateSessionRequest request;
    request.set_label("transfer");
    request.set_lease_seconds(absl::ToDoubleSeconds(lease));
    request.mutable_options()->set_history_len(1);
    ABSL_ASSIGN_OR_RETURN(const auto response, connection_.Call(&Stub::CreateSession, request));
    session_id_ = response.session().id();
    temporary_session_ = true;
    connection_.leases().Add(session_id_, lease);
    return absl::OkStatus();
  }

  Connection& connection_;
  std::string session_id_;
  bool temporary_session_ = false;
  uint64_t request_room_;
  uint64_t response_room_;
  const uint64_t chunk_bytes_;
  std::vector<std::string> buffers_;
  absl::Notification loans_returned_;
  // Each Cord that points into the caller's memory holds a copy.
  std::shared_ptr<absl::Notification> loan_{&loans_returned_,
                                            [](absl::Notification* done) { done->Notify(); }};
};

Load operator+(const Load& a, const Load& b) { return {a.fixed + b.fixed, a.payload + b.payload}; }

}  // namespace

absl::Status Load::AddPayload(const Shape& shape, size_t element_size) {
  ABSL_ASSIGN_OR_RETURN(const size_t size, ByteSize(shape, element_size));
  fixed += kTensorOverhead + kDimensionOverhead * shape.size();
  payload += size;
  return absl::OkStatus();
}

absl::Status Load::AddInline(const Shape& shape, size_t element_size) {
  Load tensor;
  ABSL_RETURN_IF_ERROR(tensor.AddPayload(shape, element_size));
  fixed += tensor.fixed + tensor.payload;
  return absl::OkStatus();
}

absl::Status Cost::AddInput(std::string_view role, const TensorView& view) {
  ABSL_RETURN_IF_ERROR(view.Validate()).SetPrepend() << role << ": ";
  return request.AddPayload(view.shape, ElementSize(view.dtype));
}

absl::Status ForEachCall(
    Connection& connection, const std::string& session_id, std::span<const Cost> costs,
    absl::FunctionRef<absl::Status(Transfer& transfer, size_t begin, size_t end)> call) {
  const uint64_t room = MessageRoom(connection);
  for (const Cost& cost : costs) {
    if (const uint64_t fixed = std::max(cost.request.fixed, cost.response.fixed); fixed > room) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "what cannot travel through a buffer (names, shapes, given scales, the gradients of "
          "biases and norms) takes ",
          fixed, " bytes, but a message has room for ", room, "; raise --max_message_bytes"));
    }
  }
  const auto fits = [room](const Load& load) { return load.fixed + load.payload <= room; };
  for (size_t begin = 0, end = 0; begin < costs.size(); begin = end) {
    Cost total = costs[end++];
    while (end < costs.size() && end - begin < connection.limits().max_call_tensors) {
      const Cost more{total.request + costs[end].request, total.response + costs[end].response};
      if (!fits(more.request) || !fits(more.response)) break;
      total = more;
      ++end;
    }
    GrpcTransfer transfer(connection, session_id, room - total.request.fixed,
                          room - total.response.fixed);
    ABSL_RETURN_IF_ERROR(call(transfer, begin, end));
  }
  return absl::OkStatus();
}

absl::Status OneCall(Connection& connection, const std::string& session_id, const Cost& cost,
                     absl::FunctionRef<absl::Status(Transfer& transfer)> call) {
  return ForEachCall(connection, session_id, {&cost, 1},
                     [call](Transfer& transfer, size_t, size_t) { return call(transfer); });
}

}  // namespace fp8d::client::internal
