// What a call asks of the dispatcher, and what it gets back. The types mirror the messages of
// proto/fp8d/v1, which describe the fields.

#ifndef FP8D_SERVER_MESSAGES_OPERATIONS_H_
#define FP8D_SERVER_MESSAGES_OPERATIONS_H_

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

#include "core/recipe.h"
#include "kernels/timeline.h"
#include "server/messages/tensor.h"
#include "server/metrics/metrics.h"

namespace fp8d {

// A result goes into the response unless it has one of these.
using Destination = std::optional<BufferRange>;

struct Delayed {
  std::string slot;
  bool record = true;
  bool guard = false;
};

struct Norm {
  Producer kind = Producer::kRmsNorm;
  float eps = 1e-5f;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  std::optional<Tensor> residual;
  Destination residual_sum_to;
};

struct SwiGlu {
  std::optional<Tensor> up;
};

using ProducerSpec = std::variant<std::monostate, Norm, SwiGlu>;

struct QuantizeItem {
  std::string name;
  Tensor input;
  Format format = Format::kE4M3;
  Group group;
  bool pow2 = false;
  bool row_major = true;
  bool transposed = false;
  std::variant<std::monostate, Delayed, Tensor> scaling;
  ProducerSpec producer;
  bool statistics = false;
  Destination data_to;
  Destination transposed_to;
  Destination scales_to;
};

struct TensorScale {
  float scale;
  float scale_inv;
  float amax;
};

struct GroupScales {
  std::optional<Tensor> scale;
  std::optional<Tensor> scale_inv;
  std::optional<Tensor> amax;
  std::optional<Tensor> e8m0;
};

struct Statistics {
  double flushed_share;
  double clipped_share;
  double sqnr_db;
};

struct QuantizedTensor {
  explicit QuantizedTensor(std::string item_name) : name(std::move(item_name)) {}

  std::string name;
  std::optional<Tensor> data;
  std::optional<Tensor> transposed;
  std::variant<TensorScale, GroupScales> scales;
  Counts counts;
  std::optional<Statistics> statistics;
  std::optional<Tensor> residual_sum;
};

struct DequantizeItem {
  std::string name;
  Tensor data;
  Group group;
  Tensor scale_inv;
  DType dtype = DType::kFp32;
  Destination output_to;
};

struct Observation {
  std::string slot;
  std::optional<Format> format;
  float amax = 0;
};

struct LayerInfo {
  Shape weight_shape() const {
    return experts > 0 ? Shape{experts, out_features, in_features}
                       : Shape{out_features, in_features};
  }

  std::string name;
  Recipe recipe = Recipe::kDelayed;
  // With none empty.
  LayerOptions options;
  int64_t in_features = 0;
  int64_t out_features = 0;
  bool has_bias = false;
  DType weight_dtype = DType::kFp32;
  uint64_t weight_version = 0;
  uint64_t weight_id = 0;
  // 0 unless it is a stack.
  int64_t experts = 0;
};

enum class BufferKind : uint8_t { kPrivate, kSharedHost, kSharedCuda };

enum class WeightGradient : uint8_t { kReturn, kAccumulate, kSkip };

struct FusedProducer {
  std::string handle;
  std::optional<Tensor> grad_residual;
  Destination grad_to;
};

struct BlockPart {
  // A string is a layer's name.
  std::variant<std::string, Norm, SwiGlu> kind;
  std::optional<size_t> residual_from;
};

struct RoutedExperts {
  std::string gate_up;
  std::string down;
  Activation activation = Activation::kSilu;
  Tensor router_weights;
  absl::Cord choices;
};

struct WeightGradientOutput {
  std::optional<DType> dtype;
  Destination to;
};

// A weight and a bias, or their gradients.
struct Parameters {
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
};

namespace op {

struct Quantize {
  std::vector<QuantizeItem> items;
  using Result = std::vector<QuantizedTensor>;
};

struct Dequantize {
  std::vector<DequantizeItem> items;
  using Result = std::vector<Tensor>;
};

struct ComputeScales {
  std::vector<Tensor> tensors;
  Format format = Format::kE4M3;
  bool pow2 = false;
  struct Result {
    std::vector<TensorScale> scales;
    std::vector<uint64_t> nonfinite;
  };
};

struct Observe {
  std::vector<Observation> observations;
  using Result = Counts;
};

struct Report {
  // Without the kernels that this server does not know.
  TrainerReport report;
  uint64_t unknown_kernels = 0;
  std::vector<OperandHealth> worst;
  struct Result {
    uint64_t unknown_kernels;
  };
};

struct Step {
  struct Result {
    uint64_t step;
  };
};

struct CreateLayer {
  struct Restore {
    uint64_t weight_id = 0;
    std::optional<float> weight_scale;
    DType weight_dtype = DType::kBf16;
  };

  std::string name;
  Recipe recipe = Recipe::kDelayed;
  Tensor weight;
  std::optional<Tensor> bias;
  LayerOptions options;
  std::optional<Restore> restore;
  using Result = LayerInfo;
};

struct SetWeights {
  std::string layer;
  std::optional<Tensor> weight;
  std::optional<Tensor> bias;
  std::optional<float> weight_scale;
  using Result = LayerInfo;
};

struct DeleteLayer {
  std::string layer;
  using Result = std::monostate;
};

struct GetWeights {
  std::string layer;
  Destination weight_to;
  struct Result {
    LayerInfo layer;
    Parameters parameters;
  };
};

struct Forward {
  // The names of those that it runs, in order.
  std::vector<std::string_view> layers() const {
    std::vector<std::string_view> names;
    if (!layer.empty()) names.push_back(layer);
    for (const BlockPart& part : block) {
      if (const auto* name = std::get_if<std::string>(&part.kind)) names.push_back(*name);
    }
    if (experts) names.insert(names.end(), {experts->gate_up, experts->down});
    return names;
  }

  std::string layer;
  Tensor input;
  ProducerSpec producer;
  std::optional<DType> output_dtype;
  bool record = true;
  std::string keep_as;
  bool return_residual_sum = false;
  Destination output_to;
  std::vector<BlockPart> block;
  std::vector<uint64_t> weight_ids;
  bool sample_health = false;
  std::optional<RoutedExperts> experts;
  struct Result {
    Tensor output;
    std::optional<Tensor> residual_sum;
    Counts counts;
    std::vector<Observation> recorded;
  };
};

struct Backward {
  std::string handle;
  Tensor grad_output;
  std::optional<FusedProducer> through;
  bool defer_producer = false;
  std::optional<Tensor> grad_residual;
  bool skip_grad_input = false;
  Destination grad_input_to;
  WeightGradient weight_gradient = WeightGradient::kReturn;
  std::optional<DType> grad_weight_dtype;
  Destination grad_weight_to;
  std::vector<WeightGradientOutput> grad_weights;
  bool sample_health = false;
  Destination grad_router_weights_to;
  struct Result {
    std::optional<Tensor> grad_input;
    Parameters layer;
    Parameters norm;
    Parameters through_norm;
    Counts counts;
    std::vector<Observation> recorded;
    std::vector<Parameters> parts;
    std::optional<Tensor> grad_router_weights;
  };
};

struct FetchGradients {
  std::string layer;
  DType dtype = DType::kFp32;
  bool keep = false;
  Destination grad_weight_to;
  bool discard = false;
  bool discard_if_lost = false;
  struct Result {
    Parameters gradients;
    uint64_t count;
  };
};

struct DropHandles {
  std::vector<std::string> handles;
  bool all = false;
  struct Result {
    uint64_t dropped;
  };
};

struct CreateBuffer {
  uint64_t size = 0;
  BufferKind kind = BufferKind::kPrivate;
  struct Result {
    std::string id;
    uint64_t size;
    bool streams;
  };
};

struct WriteBuffer {
  BufferRange to;
  absl::Cord data;
  using Result = std::monostate;
};

struct ReadBuffer {
  BufferRange source;
  uint64_t size = 0;
  using Result = absl::Cord;
};

struct DeleteBuffer {
  std::string id;
  using Result = std::monostate;
};

}  // namespace op

using Operation =
    std::variant<op::Quantize, op::Dequantize, op::ComputeScales, op::Observe, op::Report, op::Step,
                 op::CreateLayer, op::SetWeights, op::DeleteLayer, op::GetWeights, op::Forward,
                 op::Backward, op::FetchGradients, op::DropHandles, op::CreateBuffer,
                 op::DeleteBuffer>;

using Chunk = std::variant<op::WriteBuffer, op::ReadBuffer>;

// Holds the `Result` of an operation's type.
using Result = std::variant<std::monostate, op::Quantize::Result, op::Dequantize::Result,
                            op::ComputeScales::Result, op::Report::Result, op::Step::Result,
                            op::GetWeights::Result, op::Forward::Result, op::Backward::Result,
                            op::FetchGradients::Result, op::DropHandles::Result, Counts, LayerInfo,
                            op::CreateBuffer::Result, absl::Cord>;

// The metadata "fp8d-call-id".
struct CallId {
  uint64_t caller = 0;
  uint64_t number = 0;
};

struct Call {
  // Empty for none.
  std::string session_id;
  uint64_t step = 0;
  std::vector<Operation> operations;
  // In place of operations.
  std::optional<Chunk> chunk;
  // Calls with the same client share its turns and its part of the queue.
  std::string client;
  // Tells a retry from another call, if the call ends with a Step.
  uint32_t digest = 0;
  // Only with a session, and not for a chunk.
  std::optional<CallId> id;
  // The session's, as the caller knows it.
  std::optional<uint64_t> epoch;
  // The request's size, which it holds until it ends.
  uint64_t bytes = 0;
  // Optional. An error from it, when the call's turn comes, ends the call.
  std::function<absl::Status()> check_turn;
  // Optional. Tells whether to drop the rest of the call's work. `spoils` is whether a drop would
  // spoil gradient sums.
  std::function<bool(bool spoils)> is_abandoned;
  // Optional. Gets the tensor bytes of the response, before the call's lane takes another call.
  std::function<void(uint64_t)> on_response;

  bool ends_step() const {
    return !operations.empty() && std::holds_alternative<op::Step>(operations.back());
  }
};

struct Outcome {
  std::vector<Result> results;
  StageTimes stages;
  // Timed from the start of the compute stage.
  std::vector<KernelTime> kernels;
  double host_seconds = 0;
  Counts counts;
  // The tensor bytes in the request and in the response.
  uint64_t bytes_in = 0;
  uint64_t bytes_out = 0;
  SharedBytes shared_bytes;
  // The call has committed the last step before, and so changed nothing this time.
  bool is_retry = false;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_MESSAGES_OPERATIONS_H_
