// The operations on a layer's parameters and on its sums of gradients.

#include <algorithm>
#include <utility>

#include "server/base/errors.h"
#include "server/base/random_id.h"
#include "server/messages/validate.h"
#include "server/operations/layer_planner.h"

namespace fp8d {
namespace {

// The values of a payload. Their rounding is far too fine to change what they are cast back to.
absl::StatusOr<Input> KeepWidened(const Layer& layer, const Input& payload, float scale,
                                  Program& program, Workspace& workspace) {
  if (payload.dtype != DType::kE4M3) {
    return Invalid("weight_scale is given, so the weight must be e4m3, not ", Name(payload.dtype));
  }
  if (layer.info.experts > 0) return Invalid("weight_scale is not for a stack");
  if (layer.info.recipe != Recipe::kDelayed && layer.info.recipe != Recipe::kTensorwise) {
    return Invalid("weight_scale needs the recipe delayed or tensorwise");
  }
  // Outside these bounds, some payloads would widen to subnormals or to infinity.
  if (!(scale >= 0x1p-118f && scale <= 0x1p116f)) {
    return Invalid("weight_scale is ", scale, ", but must be between 2^-118 and 2^116");
  }
  const DType dtype = layer.weight.dtype == DType::kFp32 ? DType::kFp32 : DType::kBf16;
  ABSL_ASSIGN_OR_RETURN(Input values, program.NewMatrix(payload.rows, payload.cols, dtype));
  const float factor = InverseScale(scale);
  const absl::Cord bytes(std::string_view(reinterpret_cast<const char*>(&factor), sizeof factor));
  program.Convert(payload, PlacedRows::Of(values), dtype, {}, workspace.Input(bytes));
  return values;
}

// Gives `layer` the parameters that are given, as its next version.
absl::Status KeepParameters(Layer& layer, const Tensor* weight, const std::optional<Tensor>& bias,
                            std::optional<float> scale, Program& program, Planner& planner) {
  LayerInfo& info = layer.info;
  // Always a copy of its own: handles tell the versions of a weight apart by their memory.
  const auto copy = [&](Input input) {
    input.owner = nullptr;
    return program.Keep(input);
  };
  if (weight != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const Input input,
                          scale ? planner.Read(*weight) : planner.ReadWide(*weight),
                          In(_, "weight"));
    if (const Shape shape = info.weight_shape(); weight->shape != shape) {
      return Invalid("weight: its shape is ", Describe(weight->shape), ", but must be ",
                     Describe(shape));
    }
    ABSL_ASSIGN_OR_RETURN(
        layer.weight,
        scale ? KeepWidened(layer, input, *scale, program, planner.workspace()) : copy(input));
    info.weight_dtype = layer.weight.dtype;
    layer.given_scale = scale.value_or(0);
    layer.cast = nullptr;
  }
  if (bias) {
    if (!info.has_bias) return Invalid("it was made without a bias, and cannot be given one");
    ABSL_ASSIGN_OR_RETURN(const Input input, planner.ReadVector(*bias, info.out_features),
                          In(_, "bias"));
    ABSL_ASSIGN_OR_RETURN(layer.bias, copy(input));
  }
  // A retry makes again the version that its original made.
  if (!planner.session().scaling.is_retry()) {
    ++info.weight_version;
    info.weight_id =
        info.weight_id == 0 ? RandomNumber() : std::max<uint64_t>(info.weight_id + 1, 1);
  }
  return absl::OkStatus();
}

PlannedOperation Publish(const Layer& layer, LayerPlanner layers, Planner& planner) {
  ReplaceLayer(layer, planner);
  return std::move(layers).Finish([info = layer.info](Counts) { return info; });
}

absl::Status StaleWeights(std::string_view cause) {
  return WithReason("STALE_WEIGHTS", absl::FailedPreconditionError(absl::StrCat(
                                         "it cannot be restored from these weights: ", cause)));
}

absl::Status CheckWeightId(uint64_t weight_id, const LayerRecord* lost) {
  if (lost == nullptr) return StaleWeights("the session has no such layer, so it has been deleted");
  if (lost->weight_id == weight_id) return absl::OkStatus();
  return StaleWeights(absl::StrCat("they are not those of version ", lost->weight_version,
                                   ", its last; restore that version, or set new weights"));
}

// For a weight of [experts, N, K].
absl::Status CheckStack(const op::CreateLayer& op, const Planner& planner) {
  const Shape& shape = op.weight.shape;
  if (op.bias) return Invalid("a stack of experts has no bias");
  if (shape[1] % kMatmulAlignment != 0 || shape[2] % kMatmulAlignment != 0) {
    return Invalid("weight: its shape is ", Describe(shape),
                   ", but a stack's N and K must be multiples of ", kMatmulAlignment);
  }
  // The largest sizes depend on which of the two layers it is, so Forward checks those.
  ABSL_RETURN_IF_ERROR(CheckExperts(op.recipe, shape[0], planner.backend()));
  return In(ValidateName(ExpertSlot(op.name, shape[0] - 1, "grad_output"), planner.limits()),
            "its longest slot");
}

absl::StatusOr<PlannedOperation> Create(const op::CreateLayer& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a layer"));
  ABSL_RETURN_IF_ERROR(In(ValidateName(op.name, planner.limits()), "name"));
  ABSL_RETURN_IF_ERROR(
      In(ValidateName(op.name + "/grad_output", planner.limits()), "its longest slot"));
  if (session->layers.Find(op.name) != nullptr) {
    return absl::AlreadyExistsError("it exists already; set its weights, or delete it first");
  }
  ABSL_RETURN_IF_ERROR(planner.CheckRoomForObject());
  const Shape& shape = op.weight.shape;
  const bool is_stack = shape.size() == 3;
  if ((shape.size() != 2 && !is_stack) || std::ranges::min(shape) < 1) {
    return Invalid("weight: it must have the shape [N, K] or [experts, N, K], each at least 1");
  }
  ABSL_RETURN_IF_ERROR(is_stack ? CheckStack(op, planner)
                                : CheckRuns(op.recipe, planner.backend()));
  ABSL_ASSIGN_OR_RETURN(const LayerOptions options, Complete(op.options, op.recipe));
  Layer layer{.info = {op.name, op.recipe, options, shape.back(), shape[shape.size() - 2],
                       op.bias.has_value()}};
  if (is_stack) layer.info.experts = shape[0];
  const op::CreateLayer::Restore restore = op.restore.value_or(op::CreateLayer::Restore{});
  const LayerRecord* const lost = session->records.Find(op.name).get();
  const bool same_weights = restore.weight_id != 0;
  ABSL_RETURN_IF_ERROR(same_weights ? CheckWeightId(restore.weight_id, lost) : absl::OkStatus());
  if (lost == nullptr) {
    ABSL_RETURN_IF_ERROR(CheckLimit("layers in the session, with the lost ones",
                                    session->records.size() + 1,
                                    planner.limits().max_session_objects, "max_session_objects"));
    session->new_record_bytes += RecordBytes(op.name);
  } else {
    if (op.restore) layer.info.weight_version = lost->weight_version;
    if (lost->has_sums)
      layer.sums.loss = op.restore ? SumsLoss::kUntilDiscarded : SumsLoss::kUntilAdded;
  }
  layer.weight.dtype = restore.weight_dtype;
  LayerPlanner layers(planner);
  ABSL_RETURN_IF_ERROR(
      KeepParameters(layer, &op.weight, op.bias, restore.weight_scale, layers.program(), planner));
  if (same_weights && lost != nullptr) {
    layer.info.weight_version = lost->weight_version;
    layer.info.weight_id = lost->weight_id;
  }
  return Publish(layer, std::move(layers), planner);
}

absl::StatusOr<PlannedOperation> Set(const op::SetWeights& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto layer, FindLayer(op.layer, planner));
  if (!op.weight && !op.bias) return Invalid("neither weight nor bias is given");
  if (!op.weight && op.weight_scale) return Invalid("weight_scale is given without a weight");
  Layer changed = *layer;
  LayerPlanner layers(planner);
  ABSL_RETURN_IF_ERROR(KeepParameters(changed, op.weight ? &*op.weight : nullptr, op.bias,
                                      op.weight_scale, layers.program(), planner));
  return Publish(changed, std::move(layers), planner);
}

absl::StatusOr<PlannedOperation> Get(const op::GetWeights& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto layer, FindLayer(op.layer, planner));
  ABSL_ASSIGN_OR_RETURN(const auto outputs,
                        ParameterOutputs::Of(layer->info, layer->weight.dtype, layer->bias.dtype,
                                             op.weight_to, planner));
  LayerPlanner layers(planner);
  Program& program = layers.program();
  program.Convert(layer->weight, *outputs.weight);
  if (outputs.bias) program.Convert(layer->bias, *outputs.bias);
  return std::move(layers).Finish([layer, outputs, &planner](Counts) {
    return op::GetWeights::Result{layer->info, outputs.Take(planner)};
  });
}

// Of a layer that may be lost.
absl::StatusOr<LayerRecord> FindRecord(std::string_view name, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a layer"));
  if (const auto record = session->records.Find(name)) return *record;
  return WithReason("NO_LAYER", absl::NotFoundError("it is not in this session"));
}

absl::StatusOr<PlannedOperation> Discard(const op::FetchGradients& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(LayerRecord record, FindRecord(op.layer, planner));
  if (op.keep || op.grad_weight_to) return Invalid("discard excludes keep and grad_weight_to");
  if (const auto found = planner.session().layers.Find(op.layer)) {
    Layer layer = *found;
    if (op.discard || !layer.sums.Check().ok()) layer.sums = {.memory = found->sums.memory};
    ReplaceLayer(std::move(layer), planner);
  } else {
    record.has_sums = false;
    planner.session().records.Set(op.layer, std::make_shared<const LayerRecord>(std::move(record)));
  }
  return PlannedOperation{.collect = [] { return op::FetchGradients::Result{}; }};
}

absl::StatusOr<PlannedOperation> Fetch(const op::FetchGradients& op, Planner& planner) {
  if (op.discard || op.discard_if_lost) return Discard(op, planner);
  ABSL_ASSIGN_OR_RETURN(const auto found, FindLayer(op.layer, planner));
  if (found->info.experts > 0) return Invalid("it is a stack, which accumulates no gradients");
  ABSL_RETURN_IF_ERROR(found->sums.Check());
  Layer layer = *found;
  if (!IsWide(op.dtype)) return Invalid("dtype must be fp32, bf16 or fp16");
  ABSL_ASSIGN_OR_RETURN(const auto outputs, ParameterOutputs::Of(layer.info, op.dtype, op.dtype,
                                                                 op.grad_weight_to, planner));
  GradientSums& sums = layer.sums;
  const bool again = planner.session().scaling.is_retry() && sums.count == 0 && !op.keep;
  const uint64_t count = again ? sums.fetched_count : sums.count;
  LayerPlanner layers(planner);
  Program& program = layers.program();
  if (count == 0) {
    program.Zero(outputs.weight->place, outputs.weight->bytes);
    if (outputs.bias) program.Zero(outputs.bias->place, outputs.bias->bytes);
  } else {
    const SumsLayout layout = layer.sums_layout();
    program.Convert(layout.Weight({sums.memory.get()}), *outputs.weight);
    if (outputs.bias) program.Convert(layout.Bias({sums.memory.get()}), *outputs.bias);
  }
  if (!op.keep) {
    sums.fetched_count = count;
    sums.count = 0;
    ReplaceLayer(layer, planner);
  }
  return std::move(layers).Finish([outputs, count, &planner](Counts) {
    return op::FetchGradients::Result{outputs.Take(planner), count};
  });
}

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::CreateLayer& op, Planner& planner) {
  return About("layer", op.name, Create(op, planner));
}

absl::StatusOr<PlannedOperation> Plan(const op::SetWeights& op, Planner& planner) {
  return About("layer", op.layer, Set(op, planner));
}

absl::StatusOr<PlannedOperation> Plan(const op::GetWeights& op, Planner& planner) {
  return About("layer", op.layer, Get(op, planner));
}

absl::StatusOr<PlannedOperation> Plan(const op::FetchGradients& op, Planner& planner) {
  return About("layer", op.layer, Fetch(op, planner));
}

absl::StatusOr<PlannedOperation> Plan(const op::DeleteLayer& op, Planner& planner) {
  if (const auto record = FindRecord(op.layer, planner); !record.ok()) {
    return About("layer", op.layer, record.status());
  }
  planner.session().records.Set(op.layer, nullptr);
  planner.session().layers.Set(op.layer, nullptr);
  return PlannedOperation{};
}

}  // namespace fp8d
