#include <utility>

#include "server/engine/layers/operands.h"
#include "server/errors.h"

namespace fp8d {
namespace {

class ForwardPlanner {
 public:
  ForwardPlanner(const op::Forward& op, Planner& planner)
      : op_(op), planner_(planner), program_(planner), keep_(!op.keep_as.empty()) {}

  absl::StatusOr<PlannedOperation> Plan() && {
    ABSL_RETURN_IF_ERROR(CheckOptions());
    ABSL_ASSIGN_OR_RETURN(x_, PlanSource(op_.input, op_.producer, planner_), In(_, "input"));
    handle_ = {x_.shape, op_.input.dtype};
    ABSL_RETURN_IF_ERROR(PlanProducer());
    ABSL_RETURN_IF_ERROR(op_.layer.empty() ? PlanProducerAlone() : PlanLayer());
    if (keep_ && residual_sum_) program_.Convert(handle_.producer->input, *residual_sum_);
    if (keep_) planner_.session().handles.Set(op_.keep_as, std::make_shared<Handle>(handle_));
    return std::move(program_).Finish(
        [&planner = planner_, output = output_, sum = residual_sum_](Counts counts) {
          return op::Forward::Result{planner.Take(output), planner.Take(sum), counts,
                                     planner.TakeRecorded()};
        });
  }

 private:
  DType output_dtype() const { return op_.output_dtype.value_or(op_.input.dtype); }

  absl::Status CheckOptions() const {
    if (op_.output_dtype && !IsWide(*op_.output_dtype)) {
      return Invalid("output_dtype must be fp32, bf16 or fp16");
    }
    if (op_.layer.empty() && std::holds_alternative<std::monostate>(op_.producer)) {
      return Invalid("Forward needs a layer, a producer or both");
    }
    if (!keep_) return absl::OkStatus();
    if (!op_.record) return Invalid("read_only keeps nothing, so it cannot have keep_as");
    if (const auto* swiglu = std::get_if<SwiGlu>(&op_.producer); swiglu != nullptr && swiglu->up) {
      return Invalid("with keep_as, SwiGLU needs the gate and `up` side by side in the input");
    }
    ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner_.RequireSession("keep_as"));
    ABSL_RETURN_IF_ERROR(In(ValidateName(op_.keep_as, planner_.limits()), "keep_as"));
    return session->handles.Find(op_.keep_as) ? absl::OkStatus() : planner_.CheckRoomForObject();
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
    if (!keep_ || source.stored.producer == Producer::kNone) return absl::OkStatus();

    Handle::ProducerPart& kept = handle_.producer.emplace(
        Handle::ProducerPart{.kind = source.stored.producer,
                             .eps = source.stored.eps,
                             .input_shape = op_.input.shape,
                             .has_bias = static_cast<bool>(source.bias.place)});
    if (source.weight.place) {
      ABSL_ASSIGN_OR_RETURN(kept.weight, program_.Keep(source.weight));
    }
    if (!has_residual) {
      ABSL_ASSIGN_OR_RETURN(kept.input, program_.Keep(x_.input));
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(const Kept sum, planner_.Keep(x_.input.size() * SizeOf(x_.input.dtype)));
    kept.input = Input::Contiguous(source.rows, source.cols, x_.input.dtype, sum->place(), sum);
    source.sum = {sum->place(), source.cols};
    return absl::OkStatus();
  }

  absl::Status PlanProducerAlone() {
    if (x_.source.cols == 0) return Invalid("the input has no columns");
    ABSL_ASSIGN_OR_RETURN(output_, planner_.Write(output_dtype(), x_.shape, op_.output_to),
                          In(_, "output"));
    CastPlan cast(x_.source, std::nullopt, planner_);
    cast.AddWide({output_.place, x_.source.cols}, output_.dtype);
    program_.Cast(cast);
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
    handle_.layer = {info.name, layer->weight.owner};

    // With no rows nothing is cast, so nothing is recorded; the step must be right all the same.
    const bool record = op_.record && !x_.source.empty();
    const RecipeRules rules = RulesOf(info.recipe);
    OperandRequest input{rules.input, Lifetime::kOperation,
                         keep_ ? Lifetime::kKept : Lifetime::kUnused};
    OperandRequest weight{rules.weight, Lifetime::kKept, input.transposed};
    ABSL_ASSIGN_OR_RETURN(input.scaling, Scaling(info, "input", *info.options.delayed_input,
                                                 rules.input, record, planner_));
    const bool delayed = *info.options.delayed_weight && layer->given_scale == 0;
    ABSL_ASSIGN_OR_RETURN(weight.scaling,
                          Scaling(info, "weight", delayed, rules.weight, record, planner_));
    if (layer->given_scale != 0) weight.scaling.tensor_scale = layer->given_scale;
    if (x_.source.empty()) return absl::OkStatus();

    ABSL_ASSIGN_OR_RETURN(const Operands w, PlanWeight(*layer, std::move(weight)));
    ABSL_ASSIGN_OR_RETURN(const PlannedOperands x,
                          PlanOperands(x_.source, x_.input, input, program_));
    program_.Multiply({x.operands.direct, w.direct, layer->bias, *info.options.fast_output},
                      output_);
    handle_.layer->input_transposed = x.operands.transposed;
    handle_.layer->weight_transposed = w.transposed;
    return absl::OkStatus();
  }

  // Copies are made once a version and keep their scale, with two exceptions. Those of an
  // evaluation serve only evaluations, so that it leaves no trace in training. Those that clipped
  // are made again once the history has caught up, or a frozen weight would stay wrong for good.
  absl::StatusOr<Operands> PlanWeight(const Layer& layer, OperandRequest request) {
    TargetPlan& scaling = request.scaling;
    const bool usable = layer.cast != nullptr && (layer.cast->recorded || !op_.record) &&
                        (!layer.cast->clipped || scaling.tensor_scale >= layer.cast->scale);
    if (usable && (!keep_ || layer.cast->operands.transposed.matrix.place)) {
      if (!scaling.slot.empty()) {
        program_.Afterwards([&planner = planner_, slot = scaling.slot, cast = layer.cast] {
          planner.Record(slot, cast->amax);
        });
      }
      return layer.cast->operands;
    }
    if (usable) scaling.tensor_scale = layer.cast->scale;  // Only the transposed copy is new.
    ABSL_ASSIGN_OR_RETURN(
        const PlannedOperands planned,
        PlanOperands(SourcePlan::Of(layer.weight), layer.weight, request, program_));
    Layer changed = layer;
    changed.cast = std::make_shared<CastWeight>(planned.operands, op_.record, scaling.tensor_scale);
    if (*layer.info.options.delayed_weight && layer.given_scale == 0) {
      program_.Afterwards(
          [&planner = planner_, scaling, tally = planned.tally, cast = changed.cast] {
            const auto& found = planner.workspace().Read<Tally>(tally);
            cast->amax = found.amax;
            cast->clipped = found.clipped > 0;
            cast->scale = scaling.ScaleGiven(cast->amax).scale;
          });
    }
    ReplaceLayer(std::move(changed), planner_);
    return planned.operands;
  }

  const op::Forward& op_;
  Planner& planner_;
  Program program_;
  const bool keep_;
  ProducedSource x_;
  Handle handle_;
  Output output_;
  std::optional<Output> residual_sum_;
};

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::Forward& op, Planner& planner) {
  return About("layer", op.layer, ForwardPlanner(op, planner).Plan());
}

}  // namespace fp8d
