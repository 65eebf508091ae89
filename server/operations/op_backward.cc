// The operations that use handles up.

#include <utility>

#include "server/base/errors.h"
#include "server/operations/layer_planner.h"

namespace fp8d {
namespace {

absl::StatusOr<std::shared_ptr<const Handle>> UseUp(const std::string& name, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("Backward"));
  if (name.empty()) return Invalid("the handle is missing");
  auto handle = session->handles.Find(name);
  if (handle == nullptr) {
    return absl::NotFoundError(
        "it is not in this session: no Forward kept it, or it was used up or dropped");
  }
  session->handles.Set(name, nullptr);
  return handle;
}

// For the handle of a layer, a producer or both.
class BackwardPlanner {
 public:
  BackwardPlanner(const op::Backward& op, std::shared_ptr<const Handle> handle, Planner& planner)
      : op_(op),
        planner_(planner),
        layers_(planner, op.sample_health),
        handle_(std::move(handle)) {}

  absl::StatusOr<PlannedOperation> Plan() && {
    ABSL_RETURN_IF_ERROR(CheckOptions());
    if (handle_->layer) {
      ABSL_RETURN_IF_ERROR(PlanLayer());
    } else {
      ABSL_ASSIGN_OR_RETURN(const Input gradient,
                            Read(op_.grad_output, handle_->shape, "grad_output"));
      ABSL_RETURN_IF_ERROR(PlanOwnProducer(gradient));
    }
    return std::move(layers_).Finish([&planner = planner_, input = grad_input_, layer = layer_,
                                      norm = norm_, through = through_norm_](Counts counts) {
      return op::Backward::Result{planner.Take(input),
                                  layer.Take(planner),
                                  norm.Take(planner),
                                  through.Take(planner),
                                  counts,
                                  planner.TakeRecorded()};
    });
  }

 private:
  absl::Status CheckOptions() const {
    if (!handle_->layer && (op_.through || op_.defer_producer || op_.skip_grad_input)) {
      return Invalid("it has no layer, which through, defer_producer and skip_grad_input need");
    }
    if (op_.defer_producer && !handle_->producer) return Invalid("it has no producer to defer");
    if (op_.grad_residual && (!handle_->producer || op_.defer_producer)) {
      return Invalid("grad_residual needs a norm whose backward pass this call runs");
    }
    if (op_.grad_weight_to && (!handle_->layer || op_.weight_gradient != WeightGradient::kReturn)) {
      return Invalid("grad_weight_to is set, but no dW is returned");
    }
    if (!op_.grad_weights.empty()) {
      return Invalid("grad_weights is only for a block; a layer takes grad_weight_to");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<Input> Read(const Tensor& tensor, const Shape& shape,
                             std::string_view field) const {
    ABSL_ASSIGN_OR_RETURN(Input input, planner_.ReadWide(tensor, shape), In(_, field));
    return input;
  }

  // The gradient of a producer's input, given that of its output.
  absl::StatusOr<SourcePlan> GradientOf(const Handle::ProducerPart& producer, const Input& gradient,
                                        const std::optional<Tensor>& grad_residual,
                                        ParameterOutputs& outputs) {
    const SavedProducer& saved = producer.saved;
    NormBackward norm;
    if (grad_residual) {
      if (!saved.is_norm())
        return Invalid("grad_residual needs a norm, but the producer is SwiGLU");
      ABSL_ASSIGN_OR_RETURN(norm.addend,
                            Read(*grad_residual, producer.input_shape, "grad_residual"));
    }
    ABSL_ASSIGN_OR_RETURN(const ParameterGradients parameters,
                          layers_.PlaceGradients(saved, outputs));
    norm.weight_gradient = parameters.weight.place;
    norm.bias_gradient = parameters.bias.place;
    return Differentiate(saved, gradient, norm, program_);
  }

  absl::Status PlanOwnProducer(const Input& gradient) {
    const Handle::ProducerPart& producer = *handle_->producer;
    ABSL_ASSIGN_OR_RETURN(const SourcePlan source,
                          GradientOf(producer, gradient, op_.grad_residual, norm_));
    ABSL_RETURN_IF_ERROR(PlaceGradInput(producer.input_shape));
    program_.Evaluate(source, *grad_input_);
    return absl::OkStatus();
  }

  absl::Status PlaceGradInput(const Shape& shape) {
    ABSL_ASSIGN_OR_RETURN(grad_input_,
                          planner_.Write(handle_->input_dtype, shape, op_.grad_input_to),
                          In(_, "grad_input_to"));
    return absl::OkStatus();
  }

  // G of shape `shape`: as given, or behind the producer in `through`.
  absl::StatusOr<SourcePlan> PlanGradOutput(const Shape& shape, LinearBackward& wanted) {
    if (!op_.through) {
      ABSL_ASSIGN_OR_RETURN(const Input input, Read(op_.grad_output, shape, "grad_output"));
      return SourcePlan::Of(input);
    }
    const FusedProducer& through = *op_.through;
    const std::string label = "through: handle " + Quote(through.handle);
    if (through.handle == op_.handle) return Invalid("through names this call's own handle");
    ABSL_ASSIGN_OR_RETURN(const auto next, UseUp(through.handle, planner_), In(_, label));
    if (next->block || next->experts)
      return Invalid(label, " holds a block, and not a producer alone");
    if (next->layer) {
      return Invalid(label, " still has its layer; run its Backward with defer_producer first");
    }
    const Handle::ProducerPart& producer = *next->producer;
    if (producer.input_shape != shape) {
      return Invalid(label, " had an input of ", Describe(producer.input_shape),
                     ", but this layer's output was ", Describe(shape));
    }
    ABSL_ASSIGN_OR_RETURN(const Input gradient, Read(op_.grad_output, next->shape, "grad_output"));
    ABSL_ASSIGN_OR_RETURN(SourcePlan source,
                          GradientOf(producer, gradient, through.grad_residual, through_norm_),
                          In(_, label));
    if (through.grad_to) {
      ABSL_ASSIGN_OR_RETURN(wanted.grad_output,
                            planner_.Write(source.input.dtype, shape, through.grad_to),
                            In(_, "through.grad_to"));
    }
    return source;
  }

  absl::Status PlanLayer() {
    const Handle::LayerPart& kept = *handle_->layer;
    ABSL_ASSIGN_OR_RETURN(const auto layer, layers_.ForBackward(kept.used));
    Shape shape = handle_->shape;
    shape.back() = layer->info.out_features;
    LinearBackward wanted{&kept.saved};
    ABSL_ASSIGN_OR_RETURN(wanted.g, PlanGradOutput(shape, wanted));
    const SourcePlan& g = wanted.g;
    ABSL_ASSIGN_OR_RETURN(wanted.grad_output_scaling,
                          layers_.GradOutputScaling(layer->info, g.rows));
    ABSL_ASSIGN_OR_RETURN(wanted.parameters, layers_.PlaceGradients(*layer, op_, 0, layer_));

    const bool runs_producer = handle_->producer && !op_.defer_producer && !op_.skip_grad_input;
    Input dx = Input::Contiguous(g.rows, layer->info.in_features, handle_->input_dtype, {});
    if (runs_producer) {
      dx.place = planner_.Scratch(dx.bytes);
    } else if (!op_.skip_grad_input) {
      ABSL_RETURN_IF_ERROR(PlaceGradInput(handle_->shape));
      dx.place = grad_input_->place;
    }
    ABSL_RETURN_IF_ERROR(
        PlanBackward({&wanted, 1}, dx.AsOutput(), /*splits_phase=*/false, program_).status());
    if (op_.defer_producer) {
      planner_.session().handles.Set(
          op_.handle,
          std::make_shared<Handle>(handle_->shape, handle_->input_dtype, handle_->producer));
    }
    return runs_producer ? PlanOwnProducer(dx) : absl::OkStatus();
  }

  const op::Backward& op_;
  Planner& planner_;
  LayerPlanner layers_;
  Program& program_ = layers_.program();
  const std::shared_ptr<const Handle> handle_;
  std::optional<OutputTensor> grad_input_;
  ParameterOutputs layer_;
  ParameterOutputs norm_;
  ParameterOutputs through_norm_;
};

absl::StatusOr<PlannedOperation> PlanHandle(const op::Backward& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto handle, UseUp(op.handle, planner));
  if (op.skip_grad_input && (op.defer_producer || op.grad_residual || op.grad_input_to)) {
    return Invalid("skip_grad_input excludes defer_producer, grad_residual and grad_input_to");
  }
  if (op.grad_weight_dtype && !IsWide(*op.grad_weight_dtype)) {
    return Invalid("grad_weight_dtype must be fp32, bf16 or fp16");
  }
  if (handle->experts) return PlanExperts(op, *handle, planner);
  if (op.grad_router_weights_to) return Invalid("grad_router_weights_to is only for experts");
  if (handle->block) return PlanBlock(op, *handle, planner);
  return BackwardPlanner(op, handle, planner).Plan();
}

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::Backward& op, Planner& planner) {
  return About("handle", op.handle, PlanHandle(op, planner));
}

absl::StatusOr<PlannedOperation> Plan(const op::DropHandles& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("DropHandles"));
  Edits<const Handle>& handles = session->handles;
  const size_t before = handles.size();
  for (const std::string& name : op.all ? handles.Names() : op.handles) handles.Set(name, nullptr);
  return PlannedOperation{
      .collect = [dropped = before - handles.size()] { return op::DropHandles::Result{dropped}; }};
}

}  // namespace fp8d
