#include "server/operations/layer_planner.h"

#include "server/base/errors.h"

namespace fp8d {

absl::StatusOr<ParameterOutputs> ParameterOutputs::Of(const LayerInfo& layer, DType weight_dtype,
                                                      DType bias_dtype,
                                                      const Destination& weight_to,
                                                      Planner& planner) {
  ParameterOutputs outputs;
  ABSL_ASSIGN_OR_RETURN(outputs.weight,
                        planner.Write(weight_dtype, layer.weight_shape(), weight_to));
  if (layer.has_bias) {
    ABSL_ASSIGN_OR_RETURN(outputs.bias, planner.Write(bias_dtype, {layer.out_features}));
  }
  return outputs;
}

absl::StatusOr<Scaling> LayerPlanner::ScalingOf(const LayerInfo& layer, std::string_view operand,
                                                bool delayed, const TensorRules& rules,
                                                bool record) {
  std::string slot = absl::StrCat(layer.name, "/", operand);
  Scaling scaling;
  if (delayed) {
    ABSL_ASSIGN_OR_RETURN(scaling, planner_.UseSlot({slot, record, *layer.options.guard},
                                                    {FormatOf(rules.direct.dtype)}));
  }
  scaling.operand = std::move(slot);
  if (sample_health_) scaling.samples = planner_.Accumulator(sizeof(SampleSums));
  return scaling;
}

absl::StatusOr<ExpertScaling> LayerPlanner::StackScaling(const LayerInfo& layer,
                                                         std::string_view operand, bool delayed,
                                                         const TensorRules& rules, int64_t elements,
                                                         bool record) {
  SessionEdits& session = planner_.session();
  ABSL_RETURN_IF_ERROR(CheckLimit("operands of experts in the call",
                                  session.expert_operands += layer.experts,
                                  planner_.limits().max_slots, "max_slots"));
  ExpertScaling scaling{.tallies = planner_.Accumulator(layer.experts * sizeof(Tally))};
  const bool records = delayed && record && elements > 0;
  if (delayed) {
    std::vector<DelayedScale> scales(layer.experts);
    for (int64_t expert = 0; expert < layer.experts; ++expert) {
      ABSL_ASSIGN_OR_RETURN(scales[expert],
                            session.scaling.Use(ExpertSlot(layer.name, expert, operand),
                                                FormatOf(rules.direct.dtype), records));
    }
    scaling.stored = planner_.workspace().Input(absl::Cord(std::string_view(
        reinterpret_cast<const char*>(scales.data()), scales.size() * sizeof(DelayedScale))));
    scaling.recast = *layer.options.guard ? Recast::kIfMisfit : Recast::kIfNoScale;
    scaling.margin = static_cast<uint8_t>(session.scaling.options().margin);
  }
  stack_casts_.emplace_back([&planner = planner_, layer, operand = std::string(operand),
                             tallies = scaling.tallies, elements, records] {
    Counts counts{.elements = static_cast<uint64_t>(elements)};
    for (int64_t expert = 0; expert < layer.experts; ++expert) {
      const auto& tally = planner.workspace().Read<Tally>(tallies + expert * sizeof(Tally));
      counts += {.nonfinite = tally.nonfinite, .clipped = tally.clipped, .recasts = tally.recasts};
      if (records && tally.amax > 0) {
        planner.Record(ExpertSlot(layer.name, expert, operand), tally.amax);
      }
    }
    planner.Count(counts);
    // One entry for the whole stack, since no limit counts a session's health.
    if (counts.recasts > 0 || counts.nonfinite > 0) {
      planner.session().health.push_back(
          {absl::StrCat(layer.name, "/", operand), {counts.recasts, counts.nonfinite}});
    }
    return counts;
  });
  return scaling;
}

absl::StatusOr<Linear> LayerPlanner::ForForward(const Layer& layer, int64_t rows, bool record,
                                                bool keep) {
  const LayerInfo& info = layer.info;
  if (info.experts > 0) return Invalid("it is a stack, which runs only as one of experts' layers");
  const RecipeRules rules = RulesOf(info.recipe);
  const bool records = record && rows > 0;
  // Without the weight's memory, which a handle must not hold.
  Linear linear{
      info.recipe, info.options, {.matrix = {{info.out_features, info.in_features}}}, layer.bias};
  ABSL_ASSIGN_OR_RETURN(linear.input_scaling, ScalingOf(info, "input", *info.options.delayed_input,
                                                        rules.input, records));
  OperandRequest weight{rules.weight, Lifetime::kKept, keep ? Lifetime::kKept : Lifetime::kUnused};
  ABSL_ASSIGN_OR_RETURN(
      weight.scaling, ScalingOf(info, "weight", layer.has_delayed_weight(), rules.weight, records));
  if (layer.given_scale != 0) weight.scaling.given.scale = layer.given_scale;
  if (rows == 0) return linear;
  ABSL_ASSIGN_OR_RETURN(linear.weight.casts, CastsOf(layer, weight, record));
  return linear;
}

// Copies last until the weight or its slot's scale changes. So they depend on nothing that a
// restored or imported session lacks. Those of an evaluation serve only evaluations, so that
// training still reports their counts.
absl::StatusOr<Operands> LayerPlanner::CastsOf(const Layer& layer, const OperandRequest& request,
                                               bool record) {
  const Scaling& scaling = request.scaling;
  const bool usable = layer.cast != nullptr && (layer.cast->recorded || !record) &&
                      layer.cast->Matches(scaling.given);
  if (usable && layer.cast->operands.direct &&
      (request.transposed == Lifetime::kUnused || layer.cast->operands.transposed)) {
    if (!scaling.slot.empty()) {
      afterwards_.emplace_back([&planner = planner_, slot = scaling.slot, cast = layer.cast] {
        planner.Record(slot, cast->amax);
      });
    }
    return layer.cast->operands;
  }
  ABSL_ASSIGN_OR_RETURN(const PlannedOperands planned,
                        PlanOperands(SourcePlan::Of(layer.weight), request, program_));
  Layer changed = layer;
  changed.cast = std::make_shared<CastWeight>(
      planned.operands, record || (usable && layer.cast->recorded), scaling.given);
  if (layer.has_delayed_weight()) {
    afterwards_.emplace_back([&planner = planner_, target = planned.target, cast = changed.cast] {
      cast->amax = planner.workspace().Read<Tally>(target.tally).amax;
    });
  }
  ReplaceLayer(std::move(changed), planner_);
  return planned.operands;
}

absl::StatusOr<std::shared_ptr<const Layer>> LayerPlanner::ForBackward(const UsedLayer& used) {
  const auto& [name, weight] = used;
  auto layer = planner_.session().layers.Find(name);
  if (layer != nullptr && layer->weight.owner == weight.lock()) return layer;
  return WithReason("STALE_HANDLE", absl::FailedPreconditionError(absl::StrCat(
                                        "it is stale: layer ", Quote(name),
                                        layer == nullptr ? " was deleted" : " got a new weight",
                                        " after its Forward; run Forward again")));
}

absl::StatusOr<Scaling> LayerPlanner::GradOutputScaling(const LayerInfo& layer, int64_t rows) {
  return ScalingOf(layer, "grad_output", *layer.options.delayed_grad_output,
                   RulesOf(layer.recipe).grad_output, rows > 0);
}

absl::StatusOr<ParameterGradients> LayerPlanner::PlaceGradients(const Layer& layer,
                                                                const op::Backward& op,
                                                                size_t index,
                                                                ParameterOutputs& outputs) {
  if (op.weight_gradient == WeightGradient::kSkip) return ParameterGradients{};
  if (op.weight_gradient == WeightGradient::kAccumulate) return AddToSums(layer);
  const bool listed = !op.grad_weights.empty();
  const auto [wanted, to] =
      listed ? op.grad_weights[index] : WeightGradientOutput{.to = op.grad_weight_to};
  const DType dtype = wanted.value_or(op.grad_weight_dtype.value_or(layer.info.weight_dtype));
  if (!IsWide(dtype)) return Invalid("its dtype in grad_weights must be fp32, bf16 or fp16");
  ABSL_ASSIGN_OR_RETURN(outputs, ParameterOutputs::Of(layer.info, dtype, dtype, to, planner_),
                        In(_, listed ? "grad_weights" : "grad_weight_to"));
  if (!outputs.bias) return ParameterGradients{*outputs.weight};
  return ParameterGradients{*outputs.weight, *outputs.bias};
}

absl::StatusOr<ParameterGradients> LayerPlanner::PlaceGradients(const SavedProducer& producer,
                                                                ParameterOutputs& outputs) {
  ParameterGradients gradients;
  if (producer.weight.place) {
    ABSL_ASSIGN_OR_RETURN(outputs.weight, planner_.Write(DType::kFp32, {producer.input.cols}));
    gradients.weight = *outputs.weight;
  }
  if (producer.has_bias) {
    ABSL_ASSIGN_OR_RETURN(outputs.bias, planner_.Write(DType::kFp32, {producer.input.cols}));
    gradients.bias = *outputs.bias;
  }
  return gradients;
}

absl::StatusOr<ParameterGradients> LayerPlanner::AddToSums(Layer layer) {
  if (planner_.session().scaling.is_retry()) return ParameterGradients{};
  GradientSums& sums = layer.sums;
  if (sums.loss == SumsLoss::kUntilAdded) sums.loss = SumsLoss::kNone;
  ABSL_RETURN_IF_ERROR(In(sums.Check(), "layer " + Quote(layer.info.name)));
  planner_.session().summed.push_back(layer.info.name);
  const SumsLayout layout = layer.sums_layout();
  if (sums.memory == nullptr) {
    ABSL_ASSIGN_OR_RETURN(sums.memory, planner_.Keep(layout.bytes()));
  }
  using enum ParameterGradients::Mode;
  const Place place{sums.memory.get()};
  const ParameterGradients gradients{layout.Weight(place).AsOutput(),
                                     layer.info.has_bias ? layout.Bias(place).AsOutput() : Output{},
                                     sums.count++ == 0 ? kStartSums : kAddToSums};
  ReplaceLayer(std::move(layer), planner_);
  return gradients;
}

PlannedOperation LayerPlanner::Finish(std::function<Result(Counts)> collect) && {
  const auto program = std::make_shared<const Program>(std::move(program_));
  return {[program](Stream& stream) {
            for (size_t phase = 0; phase < program->phase_count(); ++phase) {
              program->Run(phase, stream, PoolAddresses(), /*samples=*/true);
            }
          },
          [program, &planner = planner_, afterwards = std::move(afterwards_),
           stack_casts = std::move(stack_casts_), collect = std::move(collect)] {
            for (const auto& step : afterwards) step();
            Counts counts;
            program->ForEachCast([&](const CastPlan& cast) { counts += planner.Finish(cast); });
            for (const auto& finish : stack_casts) counts += finish();
            return collect(counts);
          }};
}

absl::StatusOr<std::shared_ptr<const Layer>> FindLayer(std::string_view name, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a layer"));
  if (auto layer = session->layers.Find(name)) return layer;
  if (session->records.Find(name) == nullptr)
    return absl::NotFoundError("it is not in this session");
  return WithReason(
      "LAYER_LOST",
      absl::NotFoundError(
          "it is not in this session: its weights were lost in a restart, a move or the end of the "
          "lease; make it again"));
}

void ReplaceLayer(Layer layer, Planner& planner) {
  const auto shared = std::make_shared<const Layer>(std::move(layer));
  planner.session().layers.Set(shared->info.name, shared);
}

absl::Status CheckGradWeights(const op::Backward& op, size_t layers) {
  if (op.grad_weight_to) {
    return Invalid("it holds a block, which takes grad_weights in place of grad_weight_to");
  }
  if (op.grad_weights.empty()) return absl::OkStatus();
  if (op.weight_gradient != WeightGradient::kReturn) {
    return Invalid("grad_weights is set, but no dW is returned");
  }
  if (op.grad_weights.size() != layers) {
    return Invalid("grad_weights has ", op.grad_weights.size(), " entries, but the block has ",
                   layers, " layers");
  }
  return absl::OkStatus();
}

std::string ExpertSlot(std::string_view layer, int64_t expert, std::string_view operand) {
  return absl::StrCat(layer, ".", expert, "/", operand);
}

absl::StatusOr<PlannedOperation> About(std::string_view kind, std::string_view name,
                                       absl::StatusOr<PlannedOperation> planned) {
  if (planned.ok() || name.empty()) return planned;
  return In(planned.status(), absl::StrCat(kind, " ", Quote(name)));
}

}  // namespace fp8d
