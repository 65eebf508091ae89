#include "tests/fuzz/request_maker.h"

#include <cstdint>
#include <string_view>
#include <utility>
#include <vector>

#include "tests/fuzz/vandal.h"

namespace fp8d::fuzz {
namespace {

Dims ScalesShape(const Dims& shape, v1::Granularity granularity) {
  const int64_t rows = RowsOf(shape);
  const int64_t columns = ColumnsOf(shape);
  switch (granularity) {
    case v1::GRANULARITY_ROW:
      return {rows, 1};
    case v1::GRANULARITY_COLUMN:
      return {1, columns};
    case v1::GRANULARITY_BLOCK_1X128:
      return {rows, (columns + 127) / 128};
    case v1::GRANULARITY_BLOCK_128X1:
      return {(rows + 127) / 128, columns};
    case v1::GRANULARITY_BLOCK_128X128:
      return {(rows + 127) / 128, (columns + 127) / 128};
    case v1::GRANULARITY_MX:
      return {rows, (columns + 31) / 32};
    default:
      return {};
  }
}

}  // namespace

std::string RequestMaker::LayerName() {
  return layers_.empty() ? "a" : choices_.Among(layers_).first;
}

Dims RequestMaker::Batch(int64_t columns) {
  if (!choices_.OneIn(4)) return {height_, columns};
  const int64_t rows = tensors_.Dimension();
  return choices_.Among<Dims>({{rows, columns}, {2, rows, columns}, {0, columns}, {columns}});
}

void RequestMaker::Make(int64_t columns, v1::Norm& norm) {
  norm.set_kind(choices_.Among({v1::NORM_KIND_LAYER, v1::NORM_KIND_RMS}));
  if (choices_.OneIn(2)) tensors_.Rows(tensors_.WideType(), {columns}, *norm.mutable_weight());
  if (choices_.OneIn(2)) tensors_.Rows(tensors_.WideType(), {columns}, *norm.mutable_bias());
}

template <typename Request>
Dims RequestMaker::Source(Dims shape, bool produced, Request& request) {
  const v1::DataType dtype = tensors_.WideType();
  if (!produced || shape.empty()) {
    tensors_.Any(dtype, shape, *request.mutable_input());
    return shape;
  }
  if (choices_.OneIn(3)) {
    v1::SwiGlu& swiglu = *request.mutable_swiglu();
    if (choices_.OneIn(4)) {
      tensors_.Rows(dtype, shape, *swiglu.mutable_up());
    } else {
      shape.back() *= 2;
    }
  } else {
    v1::Norm& norm = *request.mutable_norm();
    Make(shape.back(), norm);
    if (choices_.OneIn(2)) tensors_.Rows(dtype, shape, *norm.mutable_residual());
    if (norm.has_residual() && tensors_.Stays()) {
      tensors_.Destination(*norm.mutable_residual_sum_to());
    }
  }
  tensors_.Rows(dtype, shape, *request.mutable_input());
  return shape;
}

void RequestMaker::Make(v1::QuantizeItem& item) {
  Dims shape = Batch(Width());
  if (choices_.OneIn(8)) shape = choices_.Among<Dims>({{}, {0}, {height_, 0}, {0, 0}});
  Source(shape, choices_.OneIn(3), item);
  item.set_layout(choices_.UpTo(v1::Layout_MAX));
  item.set_statistics(choices_.OneIn(4));
  if (choices_.OneIn(3)) {
    item.mutable_delayed()->set_slot(Name());
    item.mutable_delayed()->set_read_only(choices_.OneIn(4));
    item.mutable_delayed()->set_guard(choices_.OneIn(2));
  } else {
    item.set_format(choices_.UpTo(v1::Format_MAX));
    item.set_granularity(choices_.UpTo(v1::Granularity_MAX));
    item.set_pow2(choices_.OneIn(4));
    if (choices_.OneIn(6)) {
      tensors_.Scales(v1::DATA_TYPE_FP32, ScalesShape(shape, item.granularity()),
                      *item.mutable_scale());
    }
  }
  const bool transposed = item.layout() >= v1::LAYOUT_TRANSPOSED;
  if (item.layout() != v1::LAYOUT_TRANSPOSED && tensors_.Stays()) {
    tensors_.Destination(*item.mutable_data_to());
  }
  if (transposed && tensors_.Stays()) tensors_.Destination(*item.mutable_transposed_to());
  if (item.granularity() > v1::GRANULARITY_TENSOR && tensors_.Stays()) {
    tensors_.InBuffer(*item.mutable_scales_to());
  }
}

void RequestMaker::Make(v1::DequantizeItem& item) {
  const Dims shape = Batch(Width());
  item.set_granularity(choices_.UpTo(v1::Granularity_MAX));
  item.set_dtype(tensors_.WideType());
  tensors_.Any(choices_.Among({v1::DATA_TYPE_E4M3, v1::DATA_TYPE_E5M2}), shape,
               *item.mutable_data());
  const bool mx = item.granularity() == v1::GRANULARITY_MX;
  tensors_.Rows(mx ? v1::DATA_TYPE_E8M0 : v1::DATA_TYPE_FP32,
                ScalesShape(shape, item.granularity()), *item.mutable_scale_inv());
  if (tensors_.Stays()) tensors_.Destination(*item.mutable_output_to());
}

v1::CreateLayerRequest RequestMaker::CreateLayer() {
  v1::CreateLayerRequest request;
  request.set_name(Name());
  request.set_recipe(choices_.UpTo(v1::Recipe_MAX));
  const Dims shape = {Width() * (1 + choices_.Below(2)), Width()};
  layers_.emplace(request.name(), shape);
  tensors_.Any(tensors_.WideType(), shape, *request.mutable_weight());
  if (choices_.OneIn(2)) tensors_.Any(tensors_.WideType(), {shape[0]}, *request.mutable_bias());
  if (request.recipe() <= v1::RECIPE_TENSORWISE) {
    v1::LayerOptions& options = *request.mutable_options();
    options.set_input_scaling(choices_.UpTo(v1::Scaling_MAX));
    options.set_weight_scaling(choices_.UpTo(v1::Scaling_MAX));
    options.set_grad_output_scaling(choices_.UpTo(v1::Scaling_MAX));
  }
  if (choices_.OneIn(3)) request.mutable_options()->set_guard(choices_.OneIn(4));
  return request;
}

std::array<v1::CreateLayerRequest, 2> RequestMaker::CreateStacks() {
  const int64_t count = 1 + choices_.Below(2);
  const int64_t width = choices_.Among({16, 32, 144});
  const int64_t hidden = choices_.Among({16, 32});
  v1::CreateLayerRequest shared;
  shared.set_recipe(
      choices_.Among({v1::RECIPE_DELAYED, v1::RECIPE_TENSORWISE, v1::RECIPE_BLOCKWISE}));
  shared.mutable_options()->set_guard(!choices_.OneIn(4));
  const auto stack = [&](const std::string& name, const Dims& shape) {
    v1::CreateLayerRequest request = shared;
    request.set_name(name);
    layers_.emplace(name, shape);
    tensors_.Any(tensors_.WideType(), shape, *request.mutable_weight());
    return request;
  };
  return {stack("gate_up", {count, 2 * hidden, width}), stack("down", {count, width, hidden})};
}

void RequestMaker::Make(v1::SetWeightsRequest& request) {
  request.set_layer(LayerName());
  const Dims& shape = layers_.at(request.layer());
  if (choices_.OneIn(4)) request.set_weight_scale(AwkwardFloat(choices_));
  if (!choices_.OneIn(8)) {
    tensors_.Any(request.has_weight_scale() ? v1::DATA_TYPE_E4M3 : tensors_.WideType(), shape,
                 *request.mutable_weight());
  }
  if (choices_.OneIn(4)) tensors_.Any(tensors_.WideType(), {shape[0]}, *request.mutable_bias());
}

RequestMaker::Pass RequestMaker::MakeStage(v1::ForwardRequest& request) {
  Pass pass{.has_layer = !layers_.empty() && !choices_.OneIn(4)};
  pass.has_producer = !pass.has_layer || choices_.OneIn(2);
  if (pass.has_layer) request.set_layer(LayerName());
  pass.output = Batch(pass.has_layer ? layers_.at(request.layer())[1] : Width());
  pass.input = Source(pass.output, pass.has_producer, request);
  pass.dtype = request.input().dtype();
  if (pass.has_layer) pass.output.back() = layers_.at(request.layer())[0];
  return pass;
}

RequestMaker::Pass RequestMaker::MakeBlock(v1::ForwardRequest& request) {
  Pass pass{.input = Batch(layers_.empty() ? Width() : layers_.at(LayerName())[1]),
            .dtype = tensors_.WideType()};
  tensors_.Rows(pass.dtype, pass.input, *request.mutable_input());
  pass.output = pass.input;
  int64_t& width = pass.output.back();
  int layers = 0;
  // By width, the latest norm that is not yet the source of a residual.
  std::map<int64_t, int> sources;
  for (int i = 0, count = 1 + choices_.Below(6); i < count; ++i) {
    v1::BlockPart& part = *request.add_block();
    const std::string name = LayerName();
    if (!layers_.empty() && layers_.at(name)[1] == width && !choices_.OneIn(3)) {
      part.set_layer(name);
      width = layers_.at(name)[0];
      ++layers;
    } else if (width % 2 == 0 && choices_.OneIn(2)) {
      part.mutable_swiglu();
      width /= 2;
    } else {
      Make(width, *part.mutable_norm());
      if (sources.contains(width) && !choices_.OneIn(3)) part.set_residual_from(sources[width]);
      if (!sources.contains(width) || part.has_residual_from() || choices_.OneIn(2)) {
        sources[width] = i;
      }
    }
  }
  pass.block_layers = layers;
  return pass;
}

RequestMaker::Pass RequestMaker::MakeExperts(v1::ForwardRequest& request) {
  const Dims& down = layers_.at("down");
  Dims shape = Batch(down[1]);
  const Pass pass{.input = shape,
                  .output = shape,
                  .dtype = tensors_.WideType(),
                  .block_layers = 2,
                  .has_experts = true};
  tensors_.Any(pass.dtype, shape, *request.mutable_input());
  v1::RoutedExperts& experts = *request.mutable_experts();
  experts.set_gate_up("gate_up");
  experts.set_down("down");
  experts.set_activation(choices_.UpTo(v1::Activation_MAX));
  shape.back() = 1 + choices_.Below(3);
  tensors_.Any(tensors_.WideType(), shape, *experts.mutable_router_weights());
  std::vector<int64_t> numbers(RowsOf(shape) * shape.back());
  const int period = 1 + choices_.Below(8);
  for (size_t i = 0; i < numbers.size(); ++i)
    numbers[i] = static_cast<int64_t>(i / period) % down[0];
  if (!numbers.empty() && choices_.OneIn(8)) {
    numbers.back() = choices_.Among<int64_t>({-1, down[0], int64_t{1} << 32, INT64_MIN});
  }
  experts.set_choices(std::string_view(reinterpret_cast<const char*>(numbers.data()),
                                       numbers.size() * sizeof(int64_t)));
  return pass;
}

void RequestMaker::Make(v1::ForwardRequest& request) {
  Pass pass;
  if (layers_.contains("down") && !choices_.OneIn(4)) {
    pass = MakeExperts(request);
  } else {
    pass = choices_.OneIn(3) ? MakeBlock(request) : MakeStage(request);
  }
  request.set_output_dtype(choices_.UpTo(v1::DATA_TYPE_FP16));
  request.set_return_residual_sum(request.norm().has_residual() && choices_.OneIn(2));
  if (tensors_.Stays()) tensors_.Destination(*request.mutable_output_to());
  request.set_read_only(choices_.OneIn(8));
  if (request.read_only() || request.swiglu().has_up()) return;
  request.set_keep_as(Name());
  passes_[request.keep_as()] = std::move(pass);
}

void RequestMaker::MakeBlockBackward(const Pass& pass, v1::BackwardRequest& request) {
  tensors_.Any(choices_.OneIn(4) ? tensors_.WideType() : pass.dtype, pass.output,
               *request.mutable_grad_output());
  request.set_weight_gradient(choices_.UpTo(v1::WeightGradient_MAX));
  request.set_grad_weight_dtype(choices_.UpTo(v1::DATA_TYPE_FP16));
  if (request.weight_gradient() <= v1::WEIGHT_GRADIENT_RETURN && choices_.OneIn(2)) {
    for (int i = 0; i < pass.block_layers; ++i) {
      v1::WeightGradientOutput& output = *request.add_grad_weights();
      output.set_dtype(choices_.UpTo(v1::DATA_TYPE_FP16));
      if (tensors_.Stays()) tensors_.Destination(*output.mutable_to());
    }
  }
  if (pass.has_experts && tensors_.Stays())
    tensors_.Destination(*request.mutable_grad_router_weights_to());
  if (choices_.OneIn(4)) return request.set_skip_grad_input(true);
  if (tensors_.Stays()) tensors_.Destination(*request.mutable_grad_input_to());
}

void RequestMaker::Make(v1::BackwardRequest& request) {
  request.set_handle(choices_.Among(passes_).first);
  Pass pass = passes_.extract(request.handle()).mapped();
  if (pass.block_layers) return MakeBlockBackward(pass, request);
  Pass last = pass;
  for (const auto& [name, next] : passes_) {
    if (!pass.has_layer || next.has_layer || next.block_layers || next.input != pass.output)
      continue;
    v1::FusedProducer& through = *request.mutable_through();
    through.set_handle(name);
    if (choices_.OneIn(4)) tensors_.Any(next.dtype, next.input, *through.mutable_grad_residual());
    if (tensors_.Stays()) tensors_.Destination(*through.mutable_grad_to());
    last = passes_.extract(through.handle()).mapped();
    break;
  }
  tensors_.Any(choices_.OneIn(4) ? tensors_.WideType() : last.dtype, last.output,
               *request.mutable_grad_output());
  request.set_weight_gradient(choices_.UpTo(v1::WeightGradient_MAX));
  request.set_grad_weight_dtype(choices_.UpTo(v1::DATA_TYPE_FP16));
  if (pass.has_layer && request.weight_gradient() <= v1::WEIGHT_GRADIENT_RETURN &&
      tensors_.Stays()) {
    tensors_.Destination(*request.mutable_grad_weight_to());
  }
  if (pass.has_layer && choices_.OneIn(8)) return request.set_skip_grad_input(true);
  if (pass.has_layer && pass.has_producer && choices_.OneIn(3)) {
    request.set_defer_producer(true);
    passes_[request.handle()] = {pass.input, pass.input, pass.dtype, false, true};
  } else if (pass.has_producer && choices_.OneIn(3)) {
    tensors_.Any(pass.dtype, pass.input, *request.mutable_grad_residual());
  }
  if (tensors_.Stays()) tensors_.Destination(*request.mutable_grad_input_to());
}

void RequestMaker::Make(v1::ReportRequest& request) {
  request.set_device(choices_.Among({v1::DEVICE_KIND_CPU, v1::DEVICE_KIND_CUDA}));
  request.set_elements(choices_.Any<uint64_t>());
  request.set_recasts(choices_.Below(4));
  for (int i = choices_.Below(3); i > 0; --i) {
    v1::KernelSample& sample = *request.add_kernels();
    sample.set_kernel(choices_.Among({"cast", "matmul", "recast", "of a newer engine", ""}));
    sample.set_seconds(choices_.OneIn(4) ? AwkwardFloat(choices_) : 1e-4);
    sample.set_flops(choices_.Any<uint8_t>());
  }
}

void RequestMaker::Make(v1::Operation& operation) {
  if (!passes_.empty() && choices_.OneIn(2)) return Make(*operation.mutable_backward());
  switch (choices_.Below(layers_.empty() ? 8 : 16)) {
    case 0:
    case 1:
    case 2:
      for (int i = choices_.Below(2); i >= 0; --i) Make(*operation.mutable_quantize()->add_items());
      return;
    case 3:
      return Make(*operation.mutable_dequantize()->add_items());
    case 4: {
      const Dims shape = Batch(Width());
      return tensors_.Any(tensors_.WideType(), shape,
                          *operation.mutable_compute_scales()->add_tensors());
    }
    case 5: {
      v1::Observation& observation = *operation.mutable_observe()->add_observations();
      observation.set_slot(choices_.Among({"a", "b", "a/input", "a/weight", "a/grad_output"}));
      return observation.set_amax(AwkwardFloat(choices_));
    }
    case 6:
      operation.mutable_drop_handles()->add_handles(Name());
      return operation.mutable_drop_handles()->set_all(choices_.OneIn(4));
    case 8:
      return Make(*operation.mutable_set_weights());
    case 9: {
      v1::GetWeightsRequest& request = *operation.mutable_get_weights();
      if (tensors_.Stays()) tensors_.Destination(*request.mutable_weight_to());
      return request.set_layer(LayerName());
    }
    case 10: {
      v1::FetchGradientsRequest& request = *operation.mutable_fetch_gradients();
      request.set_dtype(tensors_.WideType());
      request.set_keep(choices_.OneIn(2));
      request.set_discard(!request.keep() && choices_.OneIn(4));
      if (tensors_.Stays()) tensors_.Destination(*request.mutable_grad_weight_to());
      return request.set_layer(LayerName());
    }
    default:
      return Make(*operation.mutable_forward());
  }
}

v1::RunRequest RequestMaker::Run() {
  v1::RunRequest request;
  for (int i = choices_.Below(3); i >= 0; --i) Make(*request.add_operations());
  if (choices_.OneIn(8)) Make(*request.add_operations()->mutable_report());
  if (choices_.OneIn(3)) request.add_operations()->mutable_step();
  request.set_report_timing(choices_.OneIn(8));
  tensors_.EndRun();
  return request;
}

}  // namespace fp8d::fuzz
