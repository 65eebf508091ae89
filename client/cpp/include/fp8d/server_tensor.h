#ifndef FP8D_SERVER_TENSOR_H_
#define FP8D_SERVER_TENSOR_H_

#include <memory>
#include <string>
#include <variant>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "fp8d/tensor.h"

namespace fp8d::client {

namespace internal {
class SessionFailover;
struct Resident;
}  // namespace internal

// A contiguous tensor in a buffer on its session's device; made by Session. Layers and blocks read
// and write it where it lies. Copies share the buffer, and the last one frees it. Thread-safe.
//
// It does not outlast a restart of the server or a move: each use then gives DATA_LOSS.
class ServerTensor {
 public:
  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  // It changes if a connection is cut during Write().
  std::string buffer_id() const;

  absl::StatusOr<Tensor> Read() const;
  // `view` must have this tensor's type and shape.
  absl::Status Write(const TensorView& view) const;

 private:
  friend struct internal::Resident;
  struct Buffer;
  ServerTensor(std::shared_ptr<const Buffer> buffer, DType dtype, Shape shape);

  std::shared_ptr<const Buffer> buffer_;
  DType dtype_;
  Shape shape_;
};

// An input that lies in this process or on the server.
using Operand = std::variant<TensorView, ServerTensor>;

}  // namespace fp8d::client

#endif  // FP8D_SERVER_TENSOR_H_
