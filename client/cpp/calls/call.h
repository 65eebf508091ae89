#ifndef FP8D_CLIENT_CPP_CALLS_CALL_H_
#define FP8D_CLIENT_CPP_CALLS_CALL_H_

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/status/statusor.h"
#include "client/cpp/transport/batch.h"
#include "client/cpp/transport/tensor_codec.h"
#include "fp8d/server_tensor.h"

namespace fp8d::client::internal {

struct TensorType {
  static TensorType Of(const Operand& operand);

  // Describes a contiguous tensor of this type at `place`.
  v1::Tensor At(const v1::BufferRange& place) const;
  // An error that names `role`, unless `given` is this type.
  absl::Status Match(std::string_view role, const TensorType& given) const;

  DType dtype = DType::kFp32;
  Shape shape;
};

// What the library does with a ServerTensor, inside its session's gate.
struct Resident {
  static absl::StatusOr<ServerTensor> Allocate(const std::shared_ptr<SessionFailover>& session,
                                               ServerBinding& binding, DType dtype,
                                               const Shape& shape);
  // An error that names `role` if the tensor lay on a server that its session has left.
  static absl::Status Check(std::string_view role, const ServerTensor& tensor,
                            const ServerBinding& binding);
  static absl::Status Write(const ServerTensor& tensor, const TensorView& view,
                            ServerBinding& binding);
};

v1::BufferRange PlaceOf(const ServerTensor& tensor);

// Where the results of a pass over `operand` go.
std::optional<Gpu> GpuOf(const Operand& operand);

// One call in a session. It notes the tensors while the request is written, and places them, inline
// or in buffers, once it knows them all. The first fault in a tensor is Make()'s result. Operands
// and the request must stay where they are until then. Used once, by one thread.
class Call {
 public:
  explicit Call(ServerBinding& binding) : binding_(binding) {}

  void Send(std::string_view role, const Operand& operand, Strides strides, v1::Tensor& to);

  // A result to receive on `gpu` or the host. Unless it is inline, the request's `to()` is filled
  // in.
  void Expect(const TensorType& type, std::function<v1::BufferRange*()> to,
              const std::optional<Gpu>& gpu = std::nullopt);
  // One that can only come back inline.
  void ExpectInline(const TensorType& type);
  // One that stays in the caller's `tensor`, which must be of `type`. Returns its place.
  v1::BufferRange ExpectIn(std::string_view role, const TensorType& type,
                           const ServerTensor& tensor);
  // Bytes of the response that are no tensor.
  void ExpectBytes(uint64_t size) { cost_.response.fixed += size; }

  // Sends `request` and empties it. The tensors that `receive` takes are filled in afterwards, so
  // it must keep them.
  template <typename Request, typename Response, typename Receive>
  absl::Status Make(Method<Request, Response> method, Request& request, Receive receive) {
    ABSL_RETURN_IF_ERROR(status_);
    request.set_session_id(binding_.session_id());
    // A response repeats some of its request's names.
    cost_.request.fixed += request.ByteSizeLong();
    cost_.response.fixed += request.ByteSizeLong();
    return OneCall(binding_, cost_, [&](TensorCodec& codec) -> absl::Status {
      const absl::Cleanup return_borrowed_memory = [&] { request = Request(); };
      ABSL_RETURN_IF_ERROR(Place(codec));
      ABSL_ASSIGN_OR_RETURN(const Response* response, codec.Call(method, request));
      return receive(*response, codec);
    });
  }

  // The same for a response that holds no tensors.
  template <typename Request, typename Response>
  absl::StatusOr<Response> Make(Method<Request, Response> method, Request& request) {
    Response result;
    ABSL_RETURN_IF_ERROR(Make(method, request, [&](const Response& response, TensorCodec&) {
      result = response;
      return absl::OkStatus();
    }));
    return result;
  }

 private:
  struct Input {
    const TensorView* view;
    Strides strides;
    v1::Tensor* to;
  };
  struct Output {
    TensorType type;
    std::function<v1::BufferRange*()> to;
    std::optional<Gpu> gpu;
  };

  absl::Status Place(TensorCodec& codec);

  ServerBinding& binding_;
  absl::Status status_;
  Cost cost_;
  std::vector<Input> inputs_;
  std::vector<Output> outputs_;
};

// Leaves `to` as it is if the response has no such tensor.
absl::Status ReceiveIfAny(const v1::Tensor& from, TensorCodec& codec, Tensor& to,
                          const std::optional<Gpu>& gpu = std::nullopt);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_CALLS_CALL_H_
