#ifndef FP8D_SESSION_H_
#define FP8D_SESSION_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "absl/types/span.h"
#include "fp8d/async.h"
#include "fp8d/block.h"
#include "fp8d/experts.h"
#include "fp8d/info.h"
#include "fp8d/linear.h"
#include "fp8d/quantize.h"
#include "fp8d/server_tensor.h"
#include "fp8d/tensor.h"
#include "fp8d/transport.h"

namespace fp8d::client {

namespace internal {
class SessionFailover;
}

struct SessionOptions {
  // Shown in listings.
  std::string label;
  // How long the session keeps its memory without a call; zero takes the server's default.
  absl::Duration lease;
  // Renews the lease in the background while the Session object is open. It also moves an idle
  // session off a server that drains, or carries it across the restart of one without a store.
  bool keep_alive = true;
  // One of the server's, as in "cuda:1"; by default the one that has the fewest sessions.
  std::string device;
};

// An amax that was found elsewhere, such as on another rank.
struct Observation {
  std::string slot;
  float amax = 0;
  // If absent, a slot keeps its format and a new one gets E4M3.
  std::optional<Format> format;
};

// Whether a call failed because its session had been erased, --keep_expired after its lease ran
// out.
bool IsSessionExpired(const absl::Status& status);
// Whether a call failed for want of a forward pass, of accumulated gradients or of its own
// response, so that RestartStep() and repeating the step's passes will mend it.
bool NeedsRestartStep(const absl::Status& status);

// Delayed-scaling state and layers on a server; made by Client, which it may outlive. It sends the
// open step's number with each call, so a process that missed a Step gets ABORTED.
//
// Move-only; a moved-from Session can only be destroyed or assigned to. Thread-safe, but a Step()
// that races with casts makes them fail with ABORTED.
class Session {
 public:
  Session(Session&&) = default;
  // Closes this session first.
  Session& operator=(Session&& other) noexcept;
  // Calls Close() and ignores its result: the lease frees a session that cannot be reached. While
  // an exception unwinds the stack it calls Release() first, so a handler can attach and export.
  ~Session();

  const std::string& id() const;
  // The open step's number, as this object knows it.
  uint64_t step() const;

  // As Client::Quantize, and Delayed scaling works.
  absl::StatusOr<QuantizedTensor> Quantize(const TensorView& input,
                                           const QuantizeOptions& options = {}) const;
  absl::StatusOr<std::vector<QuantizedTensor>> QuantizeBatch(
      absl::Span<const QuantizeItem> items) const;

  // As the client's, but they read this session's shared tensors and results in place.
  absl::StatusOr<Tensor> Dequantize(const QuantizedTensor& tensor,
                                    DType dtype = DType::kFp32) const;
  absl::StatusOr<std::vector<Tensor>> DequantizeBatch(absl::Span<const DequantizeItem> items) const;
  absl::StatusOr<std::vector<TensorScale>> ComputeScales(absl::Span<const TensorView> tensors,
                                                         const ScaleOptions& options = {}) const;

  // Merges amaxes into the open step. Returns how many were dropped as NaN or infinite.
  absl::StatusOr<uint64_t> Observe(absl::Span<const Observation> observations) const;

  // Commits the open step's amaxes and opens the next step. Safe to repeat after a failure.
  absl::Status Step();

  // Discards the forward passes and the accumulated gradients of this object's layers and blocks,
  // whether they were lost or not, so that the open step can be repeated after DATA_LOSS.
  absl::Status RestartStep();

  // Takes the open step's number from the server, after another process has called Step().
  absl::Status Refresh();

  // `weight` is [out_features, in_features], or [experts, out_features, in_features] for a stack.
  absl::StatusOr<Linear> CreateLinear(std::string_view name, const Operand& weight,
                                      const LinearOptions& options = {}) const;
  absl::StatusOr<Linear> GetLinear(std::string_view name) const;

  // Checks the chain, and calls no server. Its layers must be this session's.
  absl::StatusOr<Block> CreateBlock(absl::Span<const Stage> stages) const;
  // The same for two stacks with one recipe and the same options. `gate_up` is
  // [experts, 2 * hidden, width], each expert's gate first, and `down` is [experts, width, hidden].
  absl::StatusOr<Experts> CreateExperts(const Linear& gate_up, const Linear& down,
                                        Activation activation = Activation::kSilu) const;

  // Frees what every forward pass of this session has kept, in this process or in another. Returns
  // how many of the server's handles that was.
  absl::StatusOr<uint64_t> DropHandles() const;

  // Memory on the session's device: zeroed, or a contiguous copy of `view`.
  absl::StatusOr<ServerTensor> Allocate(DType dtype, Shape shape) const;
  absl::StatusOr<ServerTensor> Upload(const TensorView& view) const;

  // As the client's, for the calls of this session and of its layers and blocks.
  absl::StatusOr<TransportChoice> GetTransport(const std::optional<Gpu>& gpu = std::nullopt) const;
  absl::StatusOr<Tensor> Empty(DType dtype, Shape shape,
                               const std::optional<Gpu>& gpu = std::nullopt) const;
  void Trim() const;

  // As Client::Async, but each work begins when the one submitted before it has ended, in failure
  // too. Calls outside Async() do not wait for them.
  template <typename Work>
  FutureOf<Work> Async(Work work, absl::Duration timeout = absl::InfiniteDuration()) const {
    return {std::move(work), timeout, &strand()};
  }

  // The scaling state, without layers, as opaque bytes for Client::ImportSession on any server.
  absl::StatusOr<std::string> Export() const;

  // Stops renewing the lease, and ends the session unless it was attached or released. Later calls
  // of Close() do nothing. It does not wait for a server to come back.
  absl::Status Close();

  // Leaves the session on the server when this object closes. Its memory lasts for its lease, and
  // its scaling state for the server's --keep_expired after that.
  void Release();

 private:
  friend class Client;
  explicit Session(std::shared_ptr<internal::SessionFailover> state);

  internal::Strand& strand() const;

  std::shared_ptr<internal::SessionFailover> state_;
};

}  // namespace fp8d::client

#endif  // FP8D_SESSION_H_
