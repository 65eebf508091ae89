#include "client/cpp/transport/batch.h"

#include <algorithm>
#include <memory>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client::internal {
namespace {

// Bounds on the bytes around a tensor's elements: its tags, lengths, buffer id, counts and
// statistics. A dimension and its stride take up to two 10-byte varints.
constexpr uint64_t kTensorOverhead = 192;
constexpr uint64_t kDimensionOverhead = 20;
// The bytes that one call stages. Copies on a GPU are too fast to gain from small waves.
constexpr uint64_t kHostWaveBytes = uint64_t{64} << 20;
constexpr uint64_t kGpuWaveBytes = uint64_t{1} << 30;
// One wave's upload overlaps another's kernels and download.
constexpr size_t kWavesInFlight = 2;

struct Wave {
  size_t begin = 0;
  size_t end = 0;
  uint64_t request_bytes = 0;
  uint64_t response_bytes = 0;
  uint64_t staged_bytes = 0;
};

// An item that lies in shared memory stages nothing, and its results stay where they are written.
uint64_t StagedBytes(const TransferBuffers* buffers, const Cost& cost) {
  const TensorView* input = cost.first_input;
  if (buffers != nullptr && input != nullptr && buffers->Holds(*input)) return 0;
  return cost.request.payload + cost.response.payload;
}

std::vector<Wave> PlanWaves(const ServerBinding& binding, std::span<const Cost> costs,
                            uint64_t room) {
  const RetryingChannel& channel = *binding.channel();
  const std::shared_ptr<TransferBuffers> buffers = binding.buffers();
  // Leaves most of a small quota to the session's layers.
  const uint64_t quota_share = channel.limits().max_session_bytes / (4 * kWavesInFlight);
  std::vector<Wave> waves;
  for (size_t i = 0; i < costs.size(); ++i) {
    const Cost& cost = costs[i];
    const uint64_t staged = StagedBytes(buffers.get(), cost);
    const bool on_gpu = channel.may_share() && cost.first_input && cost.first_input->gpu;
    const uint64_t limit = std::min(quota_share, on_gpu ? kGpuWaveBytes : kHostWaveBytes);
    const auto has_room = [&](const Wave& wave) {
      return wave.end - wave.begin < channel.limits().max_call_tensors &&
             wave.request_bytes + cost.request.fixed <= room &&
             wave.response_bytes + cost.response.fixed <= room &&
             (staged == 0 || wave.staged_bytes + staged <= limit);
    };
    if (waves.empty() || !has_room(waves.back())) waves.push_back({.begin = i});
    Wave& wave = waves.back();
    wave.end = i + 1;
    wave.request_bytes += cost.request.fixed;
    wave.response_bytes += cost.response.fixed;
    wave.staged_bytes += staged;
  }
  return waves;
}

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
  if (first_input == nullptr) first_input = &view;
  return request.AddPayload(view.shape, ElementSize(view.dtype));
}

absl::Status ForEachCall(
    ServerBinding& binding, std::span<const Cost> costs,
    absl::FunctionRef<absl::Status(TensorCodec& codec, size_t begin, size_t end)> call) {
  const uint64_t room = binding.channel()->message_room();
  for (const Cost& cost : costs) {
    if (const uint64_t fixed = std::max(cost.request.fixed, cost.response.fixed); fixed > room) {
      return absl::ResourceExhaustedError(absl::StrCat(
          "what cannot travel through a buffer (names, shapes, given scales, choices of experts, "
          "the gradients of biases and norms) takes ",
          fixed, " bytes, but a message has room for ", room, "; raise --max_message_bytes"));
    }
  }
  const std::vector<Wave> waves = PlanWaves(binding, costs, room);
  return ParallelFor(waves.size(), kWavesInFlight, [&](size_t index, size_t) {
    const Wave& wave = waves[index];
    return binding.RetryIfSessionLost([&]() -> absl::Status {
      TensorCodec codec(binding, room - wave.request_bytes, room - wave.response_bytes,
                        wave.staged_bytes);
      ABSL_RETURN_IF_ERROR(call(codec, wave.begin, wave.end));
      return codec.Finish();
    });
  });
}

absl::Status OneCall(ServerBinding& binding, const Cost& cost,
                     absl::FunctionRef<absl::Status(TensorCodec& codec)> call) {
  return ForEachCall(binding, {&cost, 1},
                     [call](TensorCodec& codec, size_t, size_t) { return call(codec); });
}

}  // namespace fp8d::client::internal
