// The operations on a layer's weights, and its forward pass.

#include <utility>
#include <vector>

#include "server/engine/cast_plan.h"
#include "server/engine/planner.h"
#include "server/errors.h"

namespace fp8d {
namespace {

absl::StatusOr<std::shared_ptr<const Layer>> FindLayer(std::string_view name, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a layer"));
  if (auto layer = session->layers.Find(name)) return layer;
  return absl::NotFoundError("it is not in this session");
}

ConvertJob Repack(const Input& from, Rows<void> to, DType dtype) {
  return {.rows = from.rows,
          .cols = from.cols,
          .input = {from.place.get(), from.dtype, from.row_stride, from.col_stride},
          .output = to,
          .output_dtype = dtype};
}

// Makes the next version of `layer` from the parameters that are given.
absl::StatusOr<PlannedOperation> Store(Layer layer, const Tensor* weight,
                                       const std::optional<Tensor>& bias, Planner& planner) {
  std::vector<std::pair<Input, Place>> copies;
  const auto keep = [&](const Input& input) -> absl::StatusOr<Parameter> {
    ABSL_ASSIGN_OR_RETURN(const Kept memory, planner.Keep(input.size() * SizeOf(input.dtype)));
    copies.emplace_back(input, memory->place());
    return Parameter{memory, input.dtype};
  };
  LayerInfo& info = layer.info;
  if (weight != nullptr) {
    ABSL_ASSIGN_OR_RETURN(const Input input, planner.ReadWide(*weight), In(_, "weight"));
    if (const Shape shape = {info.out_features, info.in_features}; weight->shape != shape) {
      return Invalid("weight: its shape is ", Describe(weight->shape), ", but must be ",
                     Describe(shape));
    }
    ABSL_ASSIGN_OR_RETURN(layer.weight, keep(input));
    layer.cast = nullptr;
  }
  if (bias) {
    if (!info.has_bias) return Invalid("it was made without a bias, and cannot be given one");
    ABSL_ASSIGN_OR_RETURN(const Input input, planner.ReadVector(*bias, info.out_features),
                          In(_, "bias"));
    ABSL_ASSIGN_OR_RETURN(layer.bias, keep(input));
  }
  ++info.weight_version;
  planner.session().layers.Set(info.name, std::make_shared<const Layer>(layer));
  const auto launch = [copies](Stream& stream) {
    std::vector<ConvertJob> jobs;
    jobs.reserve(copies.size());
    for (const auto& [from, to] : copies) {
      jobs.push_back(Repack(from, {to.get(), from.cols}, from.dtype));
    }
    stream.Convert(jobs);
  };
  return PlannedOperation{launch, [info] { return info; }};
}

absl::StatusOr<PlannedOperation> PlanCreate(const op::CreateLayer& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(SessionEdits * session, planner.RequireSession("a layer"));
  ABSL_RETURN_IF_ERROR(ValidateName(op.name, planner.limits()));
  if (session->layers.Find(op.name) != nullptr) {
    return absl::AlreadyExistsError("it exists already; set its weights, or delete it first");
  }
  ABSL_RETURN_IF_ERROR(planner.CheckRoomForObject());
  const Shape& shape = op.weight.shape;
  if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1) {
    return Invalid("weight: it must have the shape [N, K], with N and K at least 1");
  }
  return Store({.info = {op.name, op.recipe, shape[1], shape[0], op.bias.has_value()}}, &op.weight,
               op.bias, planner);
}

class ForwardPlan {
 public:
  ForwardPlan(const op::Forward& op, Planner& planner) : op_(op), planner_(planner) {}

  absl::Status Plan() {
    ABSL_ASSIGN_OR_RETURN(layer_, FindLayer(op_.layer, planner_));
    const LayerInfo& info = layer_->info;
    ABSL_ASSIGN_OR_RETURN(const Input input, planner_.ReadWide(op_.input), In(_, "input"));
    if (op_.input.shape.empty() || input.cols != info.in_features) {
      return Invalid("the input is ", Describe(op_.input), ", but its last dimension must be ",
                     info.in_features);
    }
    const DType dtype = op_.output_dtype.value_or(input.dtype);
    if (!IsWide(dtype)) return Invalid("output_dtype must be fp32, bf16 or fp16");
    Shape shape = op_.input.shape;
    shape.back() = info.out_features;
    ABSL_ASSIGN_OR_RETURN(output_, planner_.Write(dtype, shape, op_.output_to), In(_, "output"));
    m_ = input.rows;
    n_ = RoundUp(info.out_features, kMatmulAlignment);
    k_ = RoundUp(info.in_features, kMatmulAlignment);
    const bool delayed = info.recipe == Recipe::kDelayed;
    if (m_ == 0) return delayed ? planner_.session().scaling.CheckStep() : absl::OkStatus();

    Workspace& workspace = planner_.workspace();
    TargetPlan x{.data = {workspace.Scratch(m_ * k_), k_}, .scale_inv = workspace.Scratch(4)};
    if (delayed) {
      ABSL_RETURN_IF_ERROR(x.UseSlot({info.name + "/input", op_.record}, planner_));
      ABSL_RETURN_IF_ERROR(w_.UseSlot({info.name + "/weight", op_.record}, planner_));
    }
    x_cast_.emplace(SourcePlan::Of(input), x, planner_);
    ABSL_RETURN_IF_ERROR(PlanWeight());
    if (info.has_bias && dtype != DType::kFp32) bias_ = workspace.Scratch(n_ * SizeOf(dtype));
    if (n_ != info.out_features || output_.place.offset % kMatmulAlignment != 0) {
      padded_ = workspace.Scratch(m_ * n_ * SizeOf(dtype));
    }
    return absl::OkStatus();
  }

  void Launch(Stream& stream) const {
    if (m_ == 0) return;
    const int64_t n = layer_->info.out_features;
    const TargetPlan& x = x_cast_->target();
    const bool ragged = k_ != layer_->info.in_features;
    if (ragged) stream.Zero(x.data.place.get(), m_ * k_);
    if (w_cast_ && (ragged || n_ != n)) stream.Zero(weight_->data.get(), n_ * k_);
    std::vector<CastJob> casts;
    x_cast_->AddTo(casts);
    if (w_cast_) w_cast_->AddTo(casts);
    stream.Cast(casts);
    const Parameter& bias = layer_->bias;
    if (bias_) {
      stream.Zero(bias_.get(), n_ * SizeOf(output_.dtype));
      stream.Convert({{Repack({{1, n, n}, bias.dtype, bias.memory->place()}, {bias_.get(), n},
                              output_.dtype)}});
    }
    const Place product = padded_ ? padded_ : output_.place;
    stream.Matmul({.m = m_,
                   .n = n_,
                   .k = k_,
                   .a = {x.data.place.get(), DType::kE4M3, k_, 1, x.scale_inv.get<float>()},
                   .b = {weight_->data.get(), DType::kE4M3, k_, 1, weight_->scale_inv.get<float>()},
                   .bias = bias_.get(),
                   .output = {product.get(), n_},
                   .output_dtype = output_.dtype,
                   .fast_accumulation = true});
    const bool add_bias = bias.memory != nullptr && !bias_;
    if (padded_ || add_bias) {
      ConvertJob job =
          Repack({{m_, n, n_}, output_.dtype, product}, {output_.place.get(), n}, output_.dtype);
      if (add_bias) job.bias = {bias.memory->base, bias.dtype};
      stream.Convert({{job}});
    }
  }

  op::Forward::Result Collect() const {
    op::Forward::Result result{planner_.Take(output_)};
    if (m_ == 0) return result;
    const Tally x = x_cast_->Finish(planner_);
    result.counts = {x.nonfinite, x.clipped};
    if (w_cast_) {
      const Tally w = w_cast_->Finish(planner_);
      weight_->amax = w.amax;
      weight_->scale = w_.ScaleGiven(w.amax).scale;
      result.counts = {x.nonfinite + w.nonfinite, x.clipped + w.clipped};
    } else if (!w_.slot.empty()) {
      planner_.session().scaling.Record(w_.slot, *weight_->amax);
    }
    return result;
  }

 private:
  absl::Status PlanWeight() {
    weight_ = layer_->cast;
    if (weight_ != nullptr &&
        weight_->scale == (weight_->amax ? w_.ScaleGiven(*weight_->amax).scale : w_.tensor_scale)) {
      return absl::OkStatus();
    }
    const LayerInfo& info = layer_->info;
    ABSL_ASSIGN_OR_RETURN(const Kept memory, planner_.Keep(n_ * k_ + 4));
    weight_ = std::make_shared<CastWeight>(CastWeight{.memory = memory,
                                                      .data = memory->place(),
                                                      .scale_inv = memory->place() + n_ * k_,
                                                      .scale = w_.tensor_scale});
    w_.data = {weight_->data, k_};
    w_.scale_inv = weight_->scale_inv;
    w_cast_.emplace(SourcePlan::Of({{info.out_features, info.in_features, info.in_features},
                                    layer_->weight.dtype,
                                    layer_->weight.memory->place()}),
                    w_, planner_);
    Layer changed = *layer_;
    changed.cast = weight_;
    planner_.session().layers.Set(info.name, std::make_shared<const Layer>(changed));
    return absl::OkStatus();
  }

  const op::Forward& op_;
  Planner& planner_;
  std::shared_ptr<const Layer> layer_;
  std::shared_ptr<CastWeight> weight_;
  int64_t m_ = 0, n_ = 0, k_ = 0;
  TargetPlan w_;
  std::optional<CastPlan> x_cast_, w_cast_;
  Place bias_, padded_;
  Output output_;
};

absl::StatusOr<PlannedOperation> InLayer(absl::StatusOr<PlannedOperation> planned,
                                         std::string_view name) {
  if (planned.ok()) return planned;
  return In(planned.status(), "layer " + Quote(name));
}

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::CreateLayer& op, Planner& planner) {
  return InLayer(PlanCreate(op, planner), op.name);
}

absl::StatusOr<PlannedOperation> Plan(const op::SetWeights& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto layer, FindLayer(op.layer, planner),
                        In(_, "layer " + Quote(op.layer)));
  if (!op.weight && !op.bias) return InLayer(Invalid("neither weight nor bias is given"), op.layer);
  return InLayer(Store(*layer, op.weight ? &*op.weight : nullptr, op.bias, planner), op.layer);
}

absl::StatusOr<PlannedOperation> Plan(const op::DeleteLayer& op, Planner& planner) {
  if (const auto layer = FindLayer(op.layer, planner); !layer.ok()) {
    return InLayer(layer.status(), op.layer);
  }
  planner.session().layers.Set(op.layer, nullptr);
  return PlannedOperation{};
}

absl::StatusOr<PlannedOperation> Plan(const op::Forward& op, Planner& planner) {
  const auto plan = std::make_shared<ForwardPlan>(op, planner);
  if (const absl::Status status = plan->Plan(); !status.ok()) return InLayer(status, op.layer);
  return PlannedOperation{[plan](Stream& stream) { plan->Launch(stream); },
                          [plan] { return plan->Collect(); }};
}

}  // namespace fp8d
