// The options and results of forward and backward passes, for Linear, Block and Experts alike.

#ifndef FP8D_PASS_H_
#define FP8D_PASS_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "fp8d/server_tensor.h"
#include "fp8d/tensor.h"

namespace fp8d::client {

namespace internal {
struct KeptPass;
}

// Owns what a forward pass kept on the server, which counts against the session's memory until a
// backward pass uses it up or this object drops it. Move-only and thread-compatible.
class Handle {
 public:
  // Holds nothing.
  Handle();
  Handle(Handle&& other) noexcept;
  // Both call Drop() and ignore its result: the session's end frees what cannot be reached.
  Handle& operator=(Handle&& other) noexcept;
  ~Handle();

  bool empty() const { return kept_ == nullptr; }

  // Frees what was kept, and leaves this object empty.
  absl::Status Drop();

 private:
  friend struct internal::KeptPass;

  std::unique_ptr<const internal::KeptPass> kept_;
};

struct KernelTiming {
  // The `kernel` label of the server's metrics.
  std::string name;
  // From the start of the call's first kernel.
  absl::Duration start;
  absl::Duration duration;
};

// Where a call's time on the server went.
struct Timing {
  absl::Duration queue;
  absl::Duration copy_in;
  // From the first kernel to the last.
  absl::Duration compute;
  absl::Duration copy_out;
  // Validating the call, launching it and collecting its results.
  absl::Duration host;
  // In launch order.
  std::vector<KernelTiming> kernels;
};

struct ForwardOptions {
  // The input's type if absent.
  std::optional<DType> output_dtype;
  // False for evaluation: uses the slots' scales and leaves no trace. Not with `keep`.
  bool record = true;
  // Keeps what a backward pass needs.
  bool keep = false;
  // Leaves the output here, and does not return it. It must have the output's type and shape.
  std::optional<ServerTensor> output_to;
  bool timing = false;
};

struct ForwardResult {
  Tensor output;
  // Empty without ForwardOptions::keep.
  Handle handle;
  // Both count over the operands that this call cast.
  uint64_t nonfinite = 0;
  uint64_t clipped = 0;
  // The operands that the guard cast again. They add nothing to `clipped`.
  uint64_t recasts = 0;
  std::optional<Timing> timing;
};

// What becomes of the layers' dW and db.
enum class WeightGradient {
  kReturn = 1,
  // Added to fp32 sums on the server, which Linear::FetchGradients reads.
  kAccumulate,
  // Not computed, as for frozen layers.
  kSkip,
};

struct BackwardOptions {
  // A norm's gradients are returned whatever this says.
  WeightGradient weight_gradient = WeightGradient::kReturn;
  // The type of a returned dW and db; each weight's own if absent.
  std::optional<DType> grad_weight_dtype;
  // Computes no gradient for the input, and so none for a norm that is the first stage.
  bool skip_grad_input = false;
  // Leaves the input's gradient here, and does not return it.
  std::optional<ServerTensor> grad_input_to;
  // The same for dW: empty, or one for each layer, in order. Each sets its gradient's type.
  std::vector<ServerTensor> grad_weights_to;
  bool timing = false;
};

// A stage's weight and bias, or their gradients. One that does not exist is empty.
struct Parameters {
  Tensor weight;
  Tensor bias;
};

struct BackwardResult {
  // In the shape and type of the forward pass's input.
  Tensor grad_input;
  // One for each stage, of which a Linear has one. A norm's are fp32.
  std::vector<Parameters> gradients;
  // Only for Experts: in the shape and type of the forward pass's `router_weights`.
  Tensor grad_router_weights;
  // Both count over the output gradients that this call cast.
  uint64_t nonfinite = 0;
  uint64_t clipped = 0;
  // The output gradients that the guard cast again. They add nothing to `clipped`.
  uint64_t recasts = 0;
  std::optional<Timing> timing;
};

}  // namespace fp8d::client

#endif  // FP8D_PASS_H_
