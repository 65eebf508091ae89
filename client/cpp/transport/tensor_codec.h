#ifndef FP8D_CLIENT_CPP_TRANSPORT_TENSOR_CODEC_H_
#define FP8D_CLIENT_CPP_TRANSPORT_TENSOR_CODEC_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "client/cpp/tensors/host_memory.h"
#include "client/cpp/transport/server_binding.h"
#include "client/cpp/transport/stripes.h"
#include "fp8d/tensor.h"
#include "google/protobuf/arena.h"

namespace fp8d::client::internal {

// What an operation accepts. Other views are made contiguous on the client.
enum class Strides { kContiguous, kRowsOrColumns };

// Carries the tensors of one call, each by the best means: by reference, through shared memory,
// inline, or in chunks. The order is Send() and Expect(), Call(), Receive(), Finish(). Requests
// borrow the caller's memory, so they must go before this object does. Used by one thread.
class TensorCodec {
 public:
  // The rooms are for inline tensors. `payload` is the size of all that are not resident.
  TensorCodec(ServerBinding& binding, uint64_t request_room, uint64_t response_room,
              uint64_t payload);
  ~TensorCodec();

  // Views must be valid.
  absl::Status Send(const TensorView& view, Strides strides, v1::Tensor& to);
  absl::Status SendInline(const TensorView& view, v1::Tensor& to);
  // Copies `view` to the start of one of the session's buffers, now.
  absl::Status Store(const TensorView& view, const std::string& buffer_id);

  // Makes room for a result that is wanted on `gpu`, or on the host if that is absent. Unless it is
  // to come back inline, fills in the request's `to()`.
  absl::Status Expect(const Shape& shape, size_t element_size, const std::optional<Gpu>& gpu,
                      absl::FunctionRef<v1::BufferRange*()> to);

  // One that lasts as long as this object. A batch's thousands of parts then cost no malloc each.
  template <typename Message>
  Message& NewMessage() {
    return *google::protobuf::Arena::Create<Message>(&messages_);
  }

  // Delivers the inputs, names the session in `request`, and makes the call. The response lasts as
  // long as this object.
  template <typename Request, typename Response>
  absl::StatusOr<const Response*> Call(Method<Request, Response> method, Request& request) {
    request.set_session_id(session_id());
    ABSL_RETURN_IF_ERROR(Deliver());
    auto& response = NewMessage<Response>();
    absl::Status status =
        CallStreaming([&] { return channel_.CallInto(method, request, response); });
    if (MadeRoomAfter(status)) status = channel_.CallInto(method, request, response);
    if (IsUnsettled(status)) Retire();
    ABSL_RETURN_IF_ERROR(status);
    return &response;
  }

  // A result, on `gpu` or the host. Its elements are there once Finish() has succeeded.
  absl::StatusOr<Tensor> Receive(const v1::Tensor& from, const std::optional<Gpu>& gpu);
  absl::Status Finish();

 private:
  struct GpuCopy {
    Gpu gpu;
    std::byte* to;
    std::span<const std::byte> from;
  };

  // One that the server reads while it is being made.
  struct StreamedCopy {
    HostCopy copy;
    uint64_t& progress;
    Segment& segment;
  };

  const std::string& session_id() const;
  // Null for inline, which then takes from `room`.
  absl::StatusOr<std::shared_ptr<Range>> Reserve(size_t size, const std::optional<Gpu>& gpu,
                                                 uint64_t& room);
  absl::StatusOr<std::shared_ptr<Range>> TakeRange(size_t size, const std::optional<Gpu>& gpu,
                                                   bool may_go_inline);
  // A contiguous host copy that lasts as long as this object, unless `view` is that already.
  absl::StatusOr<std::span<const std::byte>> Packed(const TensorView& view);
  absl::StatusOr<std::span<std::byte>> Scratch(size_t size);
  absl::StatusOr<std::span<const std::byte>> OnHost(std::span<const std::byte> bytes,
                                                    const std::optional<Gpu>& gpu);
  void AwaitBeforeCall(const Gpu& gpu);
  absl::Status Deliver();
  // Makes the call while the streamed input is copied, and again if the copy was too slow.
  absl::Status CallStreaming(absl::FunctionRef<absl::Status()> call);
  bool MadeRoomAfter(const absl::Status& status);
  void Retire();
  // The range that holds this place; null for a buffer of the user's.
  std::shared_ptr<Range> RangeAt(const v1::BufferRange& place, size_t size);

  ServerBinding& binding_;
  RetryingChannel& channel_;
  const uint64_t resends_before_ = channel_.resends();
  std::shared_ptr<TransferBuffers> buffers_;
  absl::Status buffers_refusal_;
  bool names_buffers_ = false;
  uint64_t request_room_;
  uint64_t response_room_;
  const uint64_t payload_;
  uint64_t inlined_ = 0;
  uint64_t chunked_ = 0;
  std::vector<std::shared_ptr<Range>> ranges_;
  // Where RangeAt() starts. Results are received in about the order in which they were expected.
  size_t last_found_ = 0;
  std::vector<Tensor> scratch_;
  std::vector<Gpu> streams_;
  std::vector<HostCopy> copies_in_;
  std::optional<StreamedCopy> streamed_;
  std::vector<Piece<const std::byte>> uploads_;
  std::vector<Piece<std::byte>> downloads_;
  std::vector<GpuCopy> copies_out_;
  // In this order, the messages return their loans before the scratch memory goes.
  Lender lender_;
  google::protobuf::Arena messages_;
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_TENSOR_CODEC_H_
