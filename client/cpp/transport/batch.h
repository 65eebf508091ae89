// Cuts a batch into calls that fit the server's limits, and overlaps them.

#ifndef FP8D_CLIENT_CPP_TRANSPORT_BATCH_H_
#define FP8D_CLIENT_CPP_TRANSPORT_BATCH_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "client/cpp/transport/server_binding.h"
#include "client/cpp/transport/tensor_codec.h"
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
  // Validates `view` and counts it. Errors name it as `role`. The first must outlive this object.
  absl::Status AddInput(std::string_view role, const TensorView& view);
  absl::Status AddInput(std::string_view role, const std::optional<TensorView>& view) {
    return view ? AddInput(role, *view) : absl::OkStatus();
  }

  Load request;
  Load response;
  // Stands for all of the item's tensors in judging how they will travel.
  const TensorView* first_input = nullptr;
};

// Has `call` make one call for each run [begin, end) of the batch, and then finishes its codec.
// Several may run at once, on other threads, and one may be made again. A request must not outlive
// the `call` that built it.
absl::Status ForEachCall(
    ServerBinding& binding, std::span<const Cost> costs,
    absl::FunctionRef<absl::Status(TensorCodec& codec, size_t begin, size_t end)> call);

// The same for a session's call that is no batch. It is made once, on this thread.
absl::Status OneCall(ServerBinding& binding, const Cost& cost,
                     absl::FunctionRef<absl::Status(TensorCodec& codec)> call);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_BATCH_H_
