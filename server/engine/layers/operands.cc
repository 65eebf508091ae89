#include "server/engine/layers/operands.h"

#include <algorithm>
#include <utility>

#include "server/errors.h"

namespace fp8d {
namespace {

Operand Transposed(Operand operand) {
  std::swap(operand.matrix.rows, operand.matrix.cols);
  std::swap(operand.matrix.row_stride, operand.matrix.col_stride);
  std::swap(operand.padded_rows, operand.padded_depth);
  return operand;
}

// One piece of memory holds the matrix and then its scales.
absl::StatusOr<Operand> Reserve(int64_t rows, int64_t depth, OperandRule rule, int64_t alignment,
                                Lifetime lifetime, Program& program) {
  Operand operand{.matrix = {{rows, depth, RoundUp(depth, alignment)}, rule.dtype},
                  .padded_rows = RoundUp(rows, alignment),
                  .padded_depth = RoundUp(depth, alignment)};
  const int64_t matrix_bytes =
      RoundUp(operand.padded_rows * operand.padded_depth * SizeOf(rule.dtype), kPlaceAlignment);
  size_t bytes = matrix_bytes;
  if (IsFp8(rule.dtype)) {
    operand.layout = ProductScales(rule.group, operand.padded_rows, operand.padded_depth);
    const int64_t last = operand.layout.Index(operand.padded_rows - 1, operand.padded_depth - 1);
    bytes += RoundUp(last + 1, 4) * sizeof(float);
  }
  if (lifetime == Lifetime::kKept) {
    ABSL_ASSIGN_OR_RETURN(operand.matrix.owner, program.planner().Keep(bytes));
    operand.matrix.place = operand.matrix.owner->place();
  } else {
    operand.matrix.place = program.planner().workspace().Scratch(bytes);
  }
  if (IsFp8(rule.dtype)) operand.scale_inv = operand.matrix.place + matrix_bytes;
  if (operand.padded_rows != rows || operand.padded_depth != depth) {
    program.Zero(operand.matrix.place, bytes);
  }
  return operand;
}

PlacedRows RowsOf(const Operand& operand) {
  return {operand.matrix.place, operand.matrix.row_stride};
}

// Whether a bf16 product can read the input where it lies.
bool IsReady(const SourcePlan& source, const Input& input, Lifetime lifetime) {
  return source.stored.producer == Producer::kNone && input.dtype == DType::kBf16 &&
         input.rows % kMatmulAlignment == 0 && input.cols % kMatmulAlignment == 0 &&
         input.is_contiguous() && input.place.offset % kPlaceAlignment == 0 &&
         (lifetime != Lifetime::kKept || input.owner != nullptr);
}

class OperandPlanner {
 public:
  OperandPlanner(const SourcePlan& source, const OperandRequest& request, Program& program)
      : source_(source), request_(request), rules_(request.rules), program_(program) {}

  absl::Status AddFp8() {
    Operands& operands = operands_;
    if (request_.direct != Lifetime::kUnused && IsFp8(rules_.direct.dtype)) {
      ABSL_ASSIGN_OR_RETURN(operands.direct, Reserve(source_.rows, source_.cols, rules_.direct,
                                                     rules_.alignment, request_.direct, program_));
      AddTarget(rules_.direct, operands.direct.layout).data = RowsOf(operands.direct);
      targets_.back().scale_inv = operands.direct.scale_inv;
    }
    if (request_.transposed == Lifetime::kUnused || !IsFp8(rules_.transposed.dtype)) {
      return absl::OkStatus();
    }
    ABSL_ASSIGN_OR_RETURN(operands.transposed,
                          Reserve(source_.cols, source_.rows, rules_.transposed, rules_.alignment,
                                  request_.transposed, program_));
    if (!targets_.empty() && rules_.direct == rules_.transposed &&
        rules_.direct.group.is_tensor()) {
      operands.direct.scale_inv = operands.transposed.scale_inv;  // It lives at least as long.
    } else {
      AddTarget(rules_.transposed, operands.transposed.layout.Transposed());
    }
    targets_.back().transposed = RowsOf(operands.transposed);
    targets_.back().scale_inv = operands.transposed.scale_inv;
    return absl::OkStatus();
  }

  // One bf16 matrix serves both ways, since tensor cores read bf16 in either order.
  absl::Status AddBf16(const Input& input) {
    const auto wanted = [](OperandRule rule, Lifetime lifetime) {
      return IsFp8(rule.dtype) ? Lifetime::kUnused : lifetime;
    };
    const Lifetime direct = wanted(rules_.direct, request_.direct);
    const Lifetime transposed = wanted(rules_.transposed, request_.transposed);
    const Lifetime lifetime = std::max(direct, transposed);
    if (lifetime == Lifetime::kUnused) return absl::OkStatus();
    Operand operand{input, input.rows, input.cols};
    if (!IsReady(source_, input, lifetime)) {
      ABSL_ASSIGN_OR_RETURN(operand, Reserve(source_.rows, source_.cols, rules_.transposed,
                                             rules_.alignment, lifetime, program_));
      bf16_ = RowsOf(operand);
    }
    if (direct != Lifetime::kUnused) operands_.direct = operand;
    if (transposed != Lifetime::kUnused) operands_.transposed = Transposed(operand);
    return absl::OkStatus();
  }

  PlannedOperands Cast(const Input& input) {
    Planner& planner = program_.planner();
    const std::optional<Output>& values = request_.values;
    const bool by_rows = values || bf16_.place || request_.sums;
    if (by_rows && source_.column_major)
      source_ = SourcePlan::Of(program_.AsRows(input, input.dtype));
    CastPlan cast(source_, targets_.empty() ? std::nullopt : std::optional(targets_[0]), planner);
    if (targets_.size() == 2) cast.AddTwin(targets_[1], planner);
    if (request_.sums) cast.AddSums(request_.sums, planner);
    if (values) {
      cast.AddWide({values->place, source_.cols}, values->dtype);
    } else if (bf16_.place) {
      cast.AddWide(bf16_, DType::kBf16);
    }
    const bool has_gradients = source_.weight_gradient.total || source_.bias_gradient.total;
    if (by_rows || has_gradients || !targets_.empty()) program_.Cast(cast);
    if (values && bf16_.place) {
      program_.Convert(Input::Contiguous(source_.rows, source_.cols, values->dtype, values->place),
                       bf16_, DType::kBf16);
    }
    return {operands_, cast.target().tally};
  }

 private:
  TargetPlan& AddTarget(OperandRule rule, ScaleLayout layout) {
    TargetPlan& target = targets_.emplace_back(request_.scaling);
    target.rule.format = FormatOf(rule.dtype);
    target.rule.pow2 = rule.pow2;
    target.layout = layout;
    return target;
  }

  SourcePlan source_;
  const OperandRequest& request_;
  const TensorRules& rules_;
  Program& program_;
  Operands operands_;
  std::vector<TargetPlan> targets_;
  PlacedRows bf16_;
};

}  // namespace

absl::StatusOr<TargetPlan> Scaling(const LayerInfo& layer, std::string_view operand, bool delayed,
                                   const TensorRules& rules, bool record, Planner& planner) {
  TargetPlan scaling{.rule = {FormatOf(rules.direct.dtype)}};
  if (delayed) {
    ABSL_RETURN_IF_ERROR(
        scaling.UseSlot({absl::StrCat(layer.name, "/", operand), record}, planner));
  }
  return scaling;
}

absl::StatusOr<PlannedOperands> PlanOperands(const SourcePlan& source, const Input& input,
                                             const OperandRequest& request, Program& program) {
  OperandPlanner planner(source, request, program);
  ABSL_RETURN_IF_ERROR(planner.AddFp8());
  ABSL_RETURN_IF_ERROR(planner.AddBf16(input));
  return planner.Cast(input);
}

}  // namespace fp8d
