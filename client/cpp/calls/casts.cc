#include "client/cpp/calls/casts.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <memory>
#include <optional>
#include <string_view>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/wire.h"
#include "client/cpp/transport/batch.h"
#include "client/cpp/transport/tensor_codec.h"

namespace fp8d::client::internal {
namespace {

std::string ItemLabel(std::string_view name, size_t index) {
  if (name.empty()) return absl::StrCat("tensor ", index);
  return absl::StrCat("tensor \"", absl::Utf8SafeCEscape(name), "\"");
}

// An fp32 amax, beside either one E8M0 byte or an fp32 scale and its inverse.
size_t BytesPerGroup(Granularity granularity) { return granularity == Granularity::kMx ? 5 : 12; }

// The shape of the values that are cast. `halved` holds it if it is not the input's.
const Shape& CastShape(const QuantizeItem& item, Shape& halved) {
  const auto* swiglu = std::get_if<SwiGlu>(&item.options.producer);
  if (swiglu == nullptr || swiglu->up || item.input.shape.empty()) return item.input.shape;
  halved = item.input.shape;
  halved.back() /= 2;
  return halved;
}

absl::StatusOr<Cost> CostOf(const QuantizeItem& item) {
  const QuantizeOptions& options = item.options;
  Cost cost{.request = {.fixed = item.name.size()}, .response = {.fixed = item.name.size()}};
  ABSL_RETURN_IF_ERROR(cost.AddInput("input", item.input));
  if (const auto* delayed = std::get_if<Delayed>(&options.scaling)) {
    cost.request.fixed += delayed->slot.size();
  } else if (const auto* given = std::get_if<GivenScale>(&options.scaling)) {
    ABSL_RETURN_IF_ERROR(given->scale.Validate()).SetPrepend() << "scale: ";
    ABSL_RETURN_IF_ERROR(
        cost.request.AddInline(given->scale.shape, ElementSize(given->scale.dtype)));
  }
  if (const auto* norm = std::get_if<Norm>(&options.producer)) {
    ABSL_RETURN_IF_ERROR(cost.AddInput("norm weight", norm->weight));
    ABSL_RETURN_IF_ERROR(cost.AddInput("norm bias", norm->bias));
    if (norm->residual) {
      ABSL_RETURN_IF_ERROR(cost.AddInput("residual", *norm->residual));
      ABSL_RETURN_IF_ERROR(
          cost.response.AddPayload(item.input.shape, ElementSize(item.input.dtype)));
    }
  } else if (const auto* swiglu = std::get_if<SwiGlu>(&options.producer); swiglu && swiglu->up) {
    ABSL_RETURN_IF_ERROR(cost.AddInput("up", *swiglu->up));
  }

  Shape halved;
  const Shape& shape = CastShape(item, halved);
  ABSL_RETURN_IF_ERROR(cost.response.AddPayload(shape, 1));
  if (options.layout == Layout::kBoth) {
    ABSL_RETURN_IF_ERROR(cost.response.AddPayload(shape, 1));
  }
  const Shape table = ScaleShape(shape, options.granularity);
  const size_t group_bytes = BytesPerGroup(options.granularity);
  if (options.granularity == Granularity::kTensor) {
    ABSL_RETURN_IF_ERROR(cost.response.AddInline(table, group_bytes));
    return cost;
  }
  // Up to three tables share these bytes, and each has a description of its own.
  for (const size_t element_size : {group_bytes, size_t{0}, size_t{0}}) {
    ABSL_RETURN_IF_ERROR(cost.response.AddPayload(table, element_size));
  }
  return cost;
}

absl::StatusOr<Cost> CostOf(const DequantizeItem& item) {
  Cost cost{.request = {.fixed = item.name.size()}};
  ABSL_RETURN_IF_ERROR(cost.AddInput("data", item.data));
  ABSL_RETURN_IF_ERROR(cost.AddInput("scale_inv", item.scale_inv));
  ABSL_RETURN_IF_ERROR(cost.response.AddPayload(item.data.shape, ElementSize(item.dtype)));
  return cost;
}

template <typename Item>
absl::StatusOr<std::vector<Cost>> CostsOf(absl::Span<const Item> items) {
  std::vector<Cost> costs(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    ABSL_ASSIGN_OR_RETURN(costs[i], CostOf(items[i]),
                          _.SetPrepend() << ItemLabel(items[i].name, i) << ": ");
  }
  return costs;
}

absl::Status EncodeNorm(const Norm& norm, const TensorView& input, TensorCodec& codec,
                        v1::Norm& to) {
  to.set_kind(ToProto(norm.kind));
  to.set_eps(norm.eps);
  if (norm.weight) {
    ABSL_RETURN_IF_ERROR(codec.Send(*norm.weight, Strides::kContiguous, *to.mutable_weight()));
  }
  if (norm.bias) {
    ABSL_RETURN_IF_ERROR(codec.Send(*norm.bias, Strides::kContiguous, *to.mutable_bias()));
  }
  if (!norm.residual) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(codec.Send(*norm.residual, Strides::kContiguous, *to.mutable_residual()));
  return codec.Expect(input.shape, ElementSize(input.dtype), input.gpu,
                      [&] { return to.mutable_residual_sum_to(); });
}

absl::Status Encode(const QuantizeItem& item, TensorCodec& codec, v1::QuantizeItem& to) {
  const QuantizeOptions& options = item.options;
  if (!item.name.empty()) to.set_name(item.name);
  to.set_format(ToProto(options.format));
  to.set_granularity(ToProto(options.granularity));
  to.set_pow2(options.pow2);
  to.set_layout(ToProto(options.layout));
  to.set_statistics(options.statistics);
  if (const auto* delayed = std::get_if<Delayed>(&options.scaling)) {
    to.mutable_delayed()->set_slot(delayed->slot);
    to.mutable_delayed()->set_read_only(!delayed->record);
    to.mutable_delayed()->set_guard(delayed->guard);
  } else if (const auto* given = std::get_if<GivenScale>(&options.scaling)) {
    ABSL_RETURN_IF_ERROR(codec.SendInline(given->scale, *to.mutable_scale()));
  }

  Strides strides = Strides::kContiguous;
  if (const auto* norm = std::get_if<Norm>(&options.producer)) {
    ABSL_RETURN_IF_ERROR(EncodeNorm(*norm, item.input, codec, *to.mutable_norm()));
  } else if (const auto* swiglu = std::get_if<SwiGlu>(&options.producer)) {
    v1::SwiGlu& gated = *to.mutable_swiglu();
    if (swiglu->up) {
      ABSL_RETURN_IF_ERROR(codec.Send(*swiglu->up, strides, *gated.mutable_up()));
    }
  } else {
    strides = Strides::kRowsOrColumns;
  }
  ABSL_RETURN_IF_ERROR(codec.Send(item.input, strides, *to.mutable_input()));

  Shape halved;
  const Shape& shape = CastShape(item, halved);
  const std::optional<Gpu>& gpu = item.input.gpu;
  if (options.granularity != Granularity::kTensor) {
    ABSL_RETURN_IF_ERROR(codec.Expect(ScaleShape(shape, options.granularity),
                                      BytesPerGroup(options.granularity), gpu,
                                      [&] { return to.mutable_scales_to(); }));
  }
  if (options.layout != Layout::kTransposed) {
    ABSL_RETURN_IF_ERROR(codec.Expect(shape, 1, gpu, [&] { return to.mutable_data_to(); }));
  }
  if (options.layout != Layout::kRowMajor) {
    ABSL_RETURN_IF_ERROR(codec.Expect(shape, 1, gpu, [&] { return to.mutable_transposed_to(); }));
  }
  return absl::OkStatus();
}

absl::Status Encode(const DequantizeItem& item, TensorCodec& codec, v1::DequantizeItem& to) {
  to.set_name(item.name);
  to.set_granularity(ToProto(item.granularity));
  to.set_dtype(ToProto(item.dtype));
  ABSL_RETURN_IF_ERROR(codec.Send(item.scale_inv, Strides::kContiguous, *to.mutable_scale_inv()));
  ABSL_RETURN_IF_ERROR(codec.Send(item.data, Strides::kRowsOrColumns, *to.mutable_data()));
  return codec.Expect(item.data.shape, ElementSize(item.dtype), item.data.gpu,
                      [&] { return to.mutable_output_to(); });
}

absl::Status DecodeScales(const v1::QuantizedTensor& from, const std::optional<Gpu>& gpu,
                          TensorCodec& codec, QuantizedTensor& to) {
  if (from.has_tensor_scale()) {
    // One allocation for the three, since a batch of small casts is bound by such work.
    const v1::TensorScale& found = from.tensor_scale();
    const auto values = std::make_shared<std::array<float, 3>>(
        std::array{found.scale(), found.scale_inv(), found.amax()});
    float* value = values->data();
    for (Tensor* scalar : {&to.scale, &to.scale_inv, &to.amax}) {
      ABSL_ASSIGN_OR_RETURN(
          *scalar,
          Tensor::Adopt(DType::kFp32, {}, {values, reinterpret_cast<std::byte*>(value++)}));
    }
    return absl::OkStatus();
  }
  const v1::GroupScales& tables = from.group_scales();
  if (tables.has_e8m0()) {
    ABSL_ASSIGN_OR_RETURN(to.scale_inv, codec.Receive(tables.e8m0(), gpu));
  } else {
    ABSL_ASSIGN_OR_RETURN(to.scale, codec.Receive(tables.scale(), gpu));
    ABSL_ASSIGN_OR_RETURN(to.scale_inv, codec.Receive(tables.scale_inv(), gpu));
  }
  ABSL_ASSIGN_OR_RETURN(to.amax, codec.Receive(tables.amax(), gpu));
  return absl::OkStatus();
}

absl::Status Decode(const v1::QuantizedTensor& from, const QuantizeItem& item, TensorCodec& codec,
                    QuantizedTensor& to) {
  to.name = item.name;
  to.granularity = item.options.granularity;
  to.layout = item.options.layout;
  to.nonfinite = from.nonfinite();
  to.clipped = from.clipped();
  to.recast = from.recast();
  const std::optional<Gpu>& gpu = item.input.gpu;
  ABSL_RETURN_IF_ERROR(DecodeScales(from, gpu, codec, to));
  if (from.has_data()) {
    ABSL_ASSIGN_OR_RETURN(to.data, codec.Receive(from.data(), gpu));
  }
  if (from.has_transposed()) {
    ABSL_ASSIGN_OR_RETURN(to.transposed, codec.Receive(from.transposed(), gpu));
  }
  if (from.has_residual_sum()) {
    ABSL_ASSIGN_OR_RETURN(to.residual_sum, codec.Receive(from.residual_sum(), gpu));
  }
  if (from.has_statistics()) {
    to.statistics = {.flushed_share = from.statistics().flushed_share(),
                     .clipped_share = from.statistics().clipped_share(),
                     .sqnr_db = from.statistics().sqnr_db()};
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::vector<QuantizedTensor>> Quantize(ServerBinding& binding, uint64_t step,
                                                      absl::Span<const QuantizeItem> items) {
  // The server cannot be left to refuse this: a large tensor would record into the hidden session.
  for (size_t i = 0; i < items.size(); ++i) {
    if (binding.session_id().empty() && std::holds_alternative<Delayed>(items[i].options.scaling)) {
      return absl::InvalidArgumentError(absl::StrCat(
          ItemLabel(items[i].name, i), ": delayed scaling needs a session; use Session::Quantize"));
    }
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<Cost> costs, CostsOf(items));
  std::vector<QuantizedTensor> results(items.size());
  const auto call = [&](TensorCodec& codec, size_t begin, size_t end) -> absl::Status {
    const absl::Span<const QuantizeItem> run = items.subspan(begin, end - begin);
    auto& request = codec.NewMessage<v1::QuantizeRequest>();
    for (const QuantizeItem& item : run) {
      ABSL_RETURN_IF_ERROR(Encode(item, codec, *request.add_items()));
    }
    request.set_step(step);
    ABSL_ASSIGN_OR_RETURN(const auto* response, codec.Call(&Stub::Quantize, request));
    ABSL_RETURN_IF_ERROR(CheckResultCount(response->tensors_size(), run.size()));
    for (int i = 0; i < response->tensors_size(); ++i) {
      ABSL_RETURN_IF_ERROR(Decode(response->tensors(i), run[i], codec, results[begin + i]));
    }
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(ForEachCall(binding, costs, call));
  return results;
}

absl::StatusOr<std::vector<Tensor>> Dequantize(ServerBinding& binding,
                                               absl::Span<const DequantizeItem> items) {
  ABSL_ASSIGN_OR_RETURN(const std::vector<Cost> costs, CostsOf(items));
  std::vector<Tensor> results(items.size());
  ABSL_RETURN_IF_ERROR(ForEachCall(
      binding, costs, [&](TensorCodec& codec, size_t begin, size_t end) -> absl::Status {
        auto& request = codec.NewMessage<v1::DequantizeRequest>();
        for (size_t i = begin; i < end; ++i) {
          ABSL_RETURN_IF_ERROR(Encode(items[i], codec, *request.add_items()));
        }
        ABSL_ASSIGN_OR_RETURN(const auto* response, codec.Call(&Stub::Dequantize, request));
        ABSL_RETURN_IF_ERROR(CheckResultCount(response->tensors_size(), end - begin));
        for (int i = 0; i < response->tensors_size(); ++i) {
          ABSL_ASSIGN_OR_RETURN(results[begin + i],
                                codec.Receive(response->tensors(i), items[begin + i].data.gpu));
        }
        return absl::OkStatus();
      }));
  return results;
}

absl::StatusOr<std::vector<TensorScale>> ComputeScales(ServerBinding& binding,
                                                       absl::Span<const TensorView> tensors,
                                                       const ScaleOptions& options) {
  // A tensor's four results are smaller than its description in the request.
  std::vector<Cost> costs(tensors.size());
  for (size_t i = 0; i < tensors.size(); ++i) {
    ABSL_RETURN_IF_ERROR(costs[i].AddInput(ItemLabel("", i), tensors[i]));
  }
  std::vector<TensorScale> results(tensors.size());
  ABSL_RETURN_IF_ERROR(ForEachCall(
      binding, costs, [&](TensorCodec& codec, size_t begin, size_t end) -> absl::Status {
        auto& request = codec.NewMessage<v1::ComputeScalesRequest>();
        for (size_t i = begin; i < end; ++i) {
          ABSL_RETURN_IF_ERROR(
              codec.Send(tensors[i], Strides::kRowsOrColumns, *request.add_tensors()));
        }
        request.set_format(ToProto(options.format));
        request.set_pow2(options.pow2);
        ABSL_ASSIGN_OR_RETURN(const auto* response, codec.Call(&Stub::ComputeScales, request));
        const int count = std::min({response->amax_size(), response->scale_size(),
                                    response->scale_inv_size(), response->nonfinite_size()});
        ABSL_RETURN_IF_ERROR(CheckResultCount(count, end - begin));
        for (int i = 0; i < count; ++i) {
          results[begin + i] = {.amax = response->amax(i),
                                .scale = response->scale(i),
                                .scale_inv = response->scale_inv(i),
                                .nonfinite = response->nonfinite(i)};
        }
        return absl::OkStatus();
      }));
  return results;
}

}  // namespace fp8d::client::internal
