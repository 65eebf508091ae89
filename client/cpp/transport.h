// How tensors' bytes travel. Nothing outside this file and its source knows of chunks.

#ifndef FP8D_CLIENT_CPP_TRANSPORT_H_
#define FP8D_CLIENT_CPP_TRANSPORT_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cpp/connection.h"
#include "fp8d/tensor.h"

namespace fp8d::client::internal {

// What one item of a batch adds to a message, at most.
struct Load {
  // A tensor that can travel through a buffer instead.
  absl::Status AddPayload(const Shape& shape, size_t element_size);
  // A tensor that the protocol carries only inline.
  absl::Status AddInline(const Shape& shape, size_t element_size);

  uint64_t fixed = 0;
  uint64_t payload = 0;
};

struct Cost {
  // Validates `view` and counts it. Errors name it as `role`.
  absl::Status AddInput(std::string_view role, const TensorView& view);
  absl::Status AddInput(std::string_view role, const std::optional<TensorView>& view) {
    return view ? AddInput(role, *view) : absl::OkStatus();
  }

  Load request;
  Load response;
};

// What an operation accepts. Other views are made contiguous on the client.
enum class Strides { kContiguous, kRowsOrColumns };

// Carries the tensors of one call: inline while they fit in its messages, and otherwise through
// server buffers that live as long as this object. Used by one thread.
class Transfer {
 public:
  virtual ~Transfer() = default;

  // The session to name in the request. Ask after the last Send() and Expect(), since the buffers
  // of a call with no session belong to a temporary one.
  virtual const std::string& session_id() const = 0;

  // `view` must have been counted by Cost::AddInput() or, for SendInline(), Load::AddInline().
  virtual absl::Status Send(const TensorView& view, Strides strides, v1::Tensor& to) = 0;
  virtual absl::Status SendInline(const TensorView& view, v1::Tensor& to) = 0;

  // Copies `view`, which must be valid, to the start of one of the session's buffers.
  virtual absl::Status Store(const TensorView& view, const std::string& buffer_id) = 0;

  // Makes room for a result. If it cannot come back inline, fills in the request's `to()`.
  virtual absl::Status Expect(const Shape& shape, size_t element_size,
                              absl::FunctionRef<v1::BufferRange*()> to) = 0;

  // A result's elements, from wherever they lie.
  virtual absl::StatusOr<Tensor> Receive(const v1::Tensor& from) = 0;
};

// Splits a batch into runs [begin, end) that each fit one call, and has `call` make each in turn.
// Requests borrow the caller's memory, and this function waits to get it back, so a request must
// not outlive the `call` that built it. `session_id` is empty for no session.
absl::Status ForEachCall(
    Connection& connection, const std::string& session_id, std::span<const Cost> costs,
    absl::FunctionRef<absl::Status(Transfer& transfer, size_t begin, size_t end)> call);

// The same for a call that is no batch.
absl::Status OneCall(Connection& connection, const std::string& session_id, const Cost& cost,
                     absl::FunctionRef<absl::Status(Transfer& transfer)> call);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_H_
