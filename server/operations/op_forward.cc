#include <utility>

#include "server/base/errors.h"
#include "server/messages/validate.h"
#include "server/operations/layer_planner.h"
#include "server/operations/read_source.h"

namespace fp8d {
namespace {

// The checks that a layer, a block and experts share.
absl::Status CheckSharedOptions(const op::Forward& op, const Planner& planner) {
  if (op.output_dtype && !IsWide(*op.output_dtype)) {
    return Invalid("output_dtype must be fp32, bf16 or fp16");
  }
  if (op.keep_as.empty()) return absl::OkStatus();
  if (!op.record) return Invalid("read_only keeps nothing, so it cannot have keep_as");
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("keep_as"));
  ABSL_RETURN_IF_ERROR(In(ValidateName(op.keep_as, planner.limits()), "keep_as"));
  return session->handles.Find(op.keep_as) ? absl::OkStatus() : planner.CheckRoomForObject();
}

absl::Status CheckWeightId(std::string_view name, uint64_t expected, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto layer, FindLayer(name, planner));
  if (layer->info.weight_id == expected) return absl::OkStatus();
  return WithReason("STALE_WEIGHTS", absl::FailedPreconditionError(
                                         "another call has set its weights since this caller did"));
}

absl::Status CheckWeightIds(const op::Forward& op, Planner& planner) {
  if (op.weight_ids.empty()) return absl::OkStatus();
  const std::vector<std::string_view> layers = op.layers();
  if (layers.size() != op.weight_ids.size()) {
    return Invalid("weight_ids has ", op.weight_ids.size(), " ids for ", layers.size(), " layers");
  }
  for (size_t i = 0; i < layers.size(); ++i) {
    ABSL_RETURN_IF_ERROR(
        In(CheckWeightId(layers[i], op.weight_ids[i], planner), "layer " + Quote(layers[i])));
  }
  return absl::OkStatus();
}

class ForwardPlanner {
 public:
  ForwardPlanner(const op::Forward& op, Planner& planner)
      : op_(op),
        planner_(planner),
        layers_(planner, op.sample_health),
        keep_(!op.keep_as.empty()) {}

  absl::StatusOr<PlannedOperation> Plan() && {
    ABSL_RETURN_IF_ERROR(CheckOptions());
    ABSL_ASSIGN_OR_RETURN(x_, ReadSource(op_.input, op_.producer, planner_), In(_, "input"));
    handle_ = {x_.shape, op_.input.dtype};
    ABSL_RETURN_IF_ERROR(PlanProducer());
    ABSL_RETURN_IF_ERROR(op_.layer.empty() ? PlanProducerAlone() : PlanLayer());
    if (keep_ && residual_sum_) program_.Convert(handle_.producer->saved.input, *residual_sum_);
    if (keep_) planner_.session().handles.Set(op_.keep_as, std::make_shared<Handle>(handle_));
    return std::move(layers_).Finish(
        [&planner = planner_, output = output_, sum = residual_sum_](Counts counts) {
          return op::Forward::Result{planner.Take(output), planner.Take(sum), counts,
                                     planner.TakeRecorded()};
        });
  }

 private:
  DType output_dtype() const { return op_.output_dtype.value_or(op_.input.dtype); }

  absl::Status CheckOptions() const {
    if (op_.layer.empty() && std::holds_alternative<std::monostate>(op_.producer)) {
      return Invalid("Forward needs a layer, a producer or both, or else a block");
    }
    const auto* swiglu = std::get_if<SwiGlu>(&op_.producer);
    if (keep_ && swiglu != nullptr && swiglu->up) {
      return Invalid("with keep_as, SwiGLU needs the gate and `up` side by side in the input");
    }
    return CheckSharedOptions(op_, planner_);
  }

  // Places the residual sum, and keeps what the producer's backward pass reads.
  absl::Status PlanProducer() {
    SourcePlan& source = x_.source;
    const auto* norm = std::get_if<Norm>(&op_.producer);
    const bool has_residual = norm != nullptr && norm->residual;
    if (op_.return_residual_sum && !has_residual) {
      return Invalid("return_residual_sum is set, but there is no norm with a residual");
    }
    if (has_residual && (op_.return_residual_sum || norm->residual_sum_to)) {
      ABSL_ASSIGN_OR_RETURN(residual_sum_,
                            planner_.Write(op_.input.dtype, op_.input.shape, norm->residual_sum_to),
                            In(_, "residual_sum_to"));
      source.sum = {residual_sum_->place, source.cols};
    }
    if (!keep_ || source.producer == Producer::kNone) return absl::OkStatus();
    ABSL_ASSIGN_OR_RETURN(SavedProducer saved, SaveProducer(source, program_));
    handle_.producer = {std::move(saved), op_.input.shape};
    return absl::OkStatus();
  }

  absl::Status PlanProducerAlone() {
    if (x_.source.cols == 0) return Invalid("the input has no columns");
    ABSL_ASSIGN_OR_RETURN(output_, planner_.Write(output_dtype(), x_.shape, op_.output_to),
                          In(_, "output"));
    program_.Evaluate(x_.source, output_);
    return absl::OkStatus();
  }

  absl::Status PlanLayer() {
    ABSL_ASSIGN_OR_RETURN(const auto layer, FindLayer(op_.layer, planner_));
    const LayerInfo& info = layer->info;
    if (x_.shape.empty() || x_.source.cols != info.in_features) {
      return Invalid("the input is ", Name(op_.input.dtype), " ", Describe(x_.shape),
                     x_.shape != op_.input.shape ? " after SwiGLU" : "",
                     ", but its last dimension must be ", info.in_features);
    }
    Shape shape = x_.shape;
    shape.back() = info.out_features;
    ABSL_ASSIGN_OR_RETURN(output_, planner_.Write(output_dtype(), shape, op_.output_to),
                          In(_, "output"));
    ABSL_ASSIGN_OR_RETURN(const Linear linear,
                          layers_.ForForward(*layer, x_.source.rows, op_.record, keep_));
    const LinearForward pass{&linear, output_, {keep_, keep_}};
    ABSL_ASSIGN_OR_RETURN(auto saved, PlanForward({&pass, 1}, x_.source, program_));
    handle_.layer = {{info.name, layer->weight.owner}, std::move(saved.front())};
    return absl::OkStatus();
  }

  const op::Forward& op_;
  Planner& planner_;
  LayerPlanner layers_;
  Program& program_ = layers_.program();
  const bool keep_;
  ProducedSource x_;
  Handle handle_;
  OutputTensor output_;
  std::optional<OutputTensor> residual_sum_;
};

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::Forward& op, Planner& planner) {
  ABSL_RETURN_IF_ERROR(CheckWeightIds(op, planner));
  if (op.experts || !op.block.empty()) {
    ABSL_RETURN_IF_ERROR(CheckSharedOptions(op, planner));
    return op.experts ? PlanExperts(op, planner) : PlanBlock(op, planner);
  }
  return About("layer", op.layer, ForwardPlanner(op, planner).Plan());
}

}  // namespace fp8d
