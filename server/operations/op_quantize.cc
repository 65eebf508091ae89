// Quantize, ComputeScales and Dequantize.

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>
#include <utility>
#include <vector>

#include "core/cast_plan.h"
#include "server/base/errors.h"
#include "server/operations/planner.h"
#include "server/operations/read_source.h"

namespace fp8d {
namespace {

// A table may come in any shape that has the right size and, if it has two dimensions, the right
// two: a transposed table is the likely mistake.
absl::Status CheckScaleTable(const Tensor& table, const Folded& folded, DType dtype,
                             const Shape& shape) {
  if (table.dtype != dtype || folded.size() != shape[0] * shape[1] ||
      (table.shape.size() == 2 && table.shape != shape)) {
    return Invalid("it is ", Describe(table), ", but this granularity needs ", Name(dtype), " ",
                   Describe(shape));
  }
  return folded.is_contiguous() ? absl::OkStatus() : Invalid("it must be contiguous");
}

absl::Status UseGivenScales(const Tensor& given, const Shape& shape, Planner& planner,
                            TargetPlan& target) {
  if (target.rule.e8m0) return Invalid("mx scales cannot be given; they come from the amax");
  const auto* bytes = std::get_if<absl::Cord>(&given.storage);
  if (bytes == nullptr) return Invalid("it must be inline, not in a buffer");
  ABSL_ASSIGN_OR_RETURN(const Folded folded, Fold(given, planner.limits()));
  ABSL_RETURN_IF_ERROR(CheckScaleTable(given, folded, DType::kFp32, shape));
  if (bytes->size() != folded.bytes) {
    return Invalid(bytes->size(), " bytes given, but ", Describe(given), " needs ", folded.bytes);
  }
  std::string table(*bytes);
  float scale = 0;
  for (size_t at = 0; at < table.size(); at += sizeof scale) {
    std::memcpy(&scale, &table[at], sizeof scale);
    if (!IsValidScale(scale)) {
      return Invalid("entry ", at / sizeof scale, " is ", scale,
                     ", but a scale must be between 2^-126 and 2^126");
    }
    if (target.rule.pow2) scale = FloorToPow2(scale);
    std::memcpy(&table[at], &scale, sizeof scale);
  }
  if (target.layout.group.is_tensor()) {
    target.scaling.given.scale = scale;
  } else {
    target.group_scales = planner.workspace().Input(absl::Cord(std::move(table)));
  }
  return absl::OkStatus();
}

TensorScale TensorScaleOf(const TargetPlan& target, const Tally& found) {
  const float scale = target.ScaleUsed(found);
  return {scale, InverseScale(scale), found.amax};
}

std::optional<Statistics> ReadStatistics(const CastPlan& cast, const Tally& tally,
                                         const Workspace& workspace) {
  if (!cast.error()) return std::nullopt;
  const auto& error = workspace.Read<ErrorSums>(cast.error());
  const auto size = static_cast<double>(std::max<int64_t>(cast.elements(), 1));
  return Statistics{static_cast<double>(error.flushed) / size,
                    static_cast<double>(tally.clipped) / size,
                    error.noise == 0 ? std::numeric_limits<double>::infinity()
                                     : 10 * std::log10(error.signal / error.noise)};
}

struct PlannedItem {
  // With `= default`, a vector would first zero each item's kilobytes of empty optionals.
  PlannedItem() {}  // NOLINT(modernize-use-equals-default)

  std::optional<CastPlan> cast;
  bool over_bus = false;
  std::optional<OutputTensor> data, transposed, scale, scale_inv, amax, e8m0, residual_sum;

  void Collect(Planner& planner, QuantizedTensor& result) const {
    const auto& tally = planner.workspace().Read<Tally>(cast->target().tally);
    if (data) result.data = planner.Take(*data);
    if (transposed) result.transposed = planner.Take(*transposed);
    if (residual_sum) result.residual_sum = planner.Take(*residual_sum);
    result.counts = planner.Finish(*cast);
    result.statistics = ReadStatistics(*cast, tally, planner.workspace());
    if (amax) {
      result.scales = GroupScales{planner.Take(scale), planner.Take(scale_inv), planner.Take(amax),
                                  planner.Take(e8m0)};
    } else {
      result.scales = TensorScaleOf(cast->target(), tally);
    }
  }
};

absl::Status PlanTables(const Shape& shape, Destination next, Planner& planner,
                        PlannedItem& planned, TargetPlan& target) {
  const auto add = [&](DType dtype, std::optional<OutputTensor>& output,
                       Place& place) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(output, planner.Write(dtype, shape, next), In(_, "scales_to"));
    if (next) next->offset += output->bytes;
    place = output->place;
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(add(DType::kFp32, planned.amax, target.amax));
  if (target.rule.e8m0) return add(DType::kE8M0, planned.e8m0, target.e8m0);
  ABSL_RETURN_IF_ERROR(add(DType::kFp32, planned.scale, target.scale));
  return add(DType::kFp32, planned.scale_inv, target.scale_inv);
}

Traffic TrafficOf(const QuantizeItem& item, const TargetPlan& target) {
  const bool along_rows = item.input.strides.empty() && !item.transposed && !item.statistics &&
                          std::holds_alternative<std::monostate>(item.producer) &&
                          target.scaling.recast == Recast::kNever;
  const bool scale_at_hand =
      item.group.is_tensor()
          ? target.scaling.given.scale != 0 || std::holds_alternative<Tensor>(item.scaling)
          : item.group != kColumnGroup;
  return along_rows && scale_at_hand ? Traffic::kOnePass : Traffic::kAny;
}

absl::Status PlanItem(const QuantizeItem& item, Planner& planner, PlannedItem& planned) {
  ABSL_RETURN_IF_ERROR(CheckLimit("bytes in the name", item.name.size(),
                                  planner.limits().max_name_bytes, "max_name_bytes"));
  if ((item.data_to && !item.row_major) || (item.transposed_to && !item.transposed)) {
    return Invalid("a buffer is given for a payload that the layout does not have");
  }
  if (item.scales_to && (item.group.is_tensor() || !item.scales_to->temporary.empty())) {
    return Invalid("scales_to needs a buffer, and a granularity other than tensor");
  }
  TargetPlan target{.rule = {item.format, item.pow2, item.group == kMxGroup}};
  if (const auto* delayed = std::get_if<Delayed>(&item.scaling)) {
    if (!item.group.is_tensor()) {
      return Invalid("delayed scaling needs the granularity tensor, not ", Name(item.group));
    }
    ABSL_ASSIGN_OR_RETURN(target.scaling, planner.UseSlot(*delayed, target.rule));
  }
  const Traffic traffic = TrafficOf(item, target);
  ABSL_ASSIGN_OR_RETURN(ProducedSource input,
                        ReadSource(item.input, item.producer, planner, traffic));
  planned.over_bus = traffic == Traffic::kOnePass && planner.IsInSharedHostBuffer(item.input);
  if (const auto* norm = std::get_if<Norm>(&item.producer); norm != nullptr && norm->residual) {
    ABSL_ASSIGN_OR_RETURN(planned.residual_sum,
                          planner.Write(item.input.dtype, item.input.shape, norm->residual_sum_to),
                          In(_, "residual_sum_to"));
    input.source.sum = {planned.residual_sum->place, input.source.cols};
  }
  const int64_t rows = input.source.rows;
  const int64_t cols = input.source.cols;
  const Shape table_shape = {item.group.CountDown(rows), item.group.CountAcross(cols)};

  target.layout = ScaleLayout::RowMajor(item.group, cols);
  if (const auto* given = std::get_if<Tensor>(&item.scaling)) {
    ABSL_RETURN_IF_ERROR(In(UseGivenScales(*given, table_shape, planner, target), "scale"));
  }

  const DType fp8 = DTypeOf(item.format);
  if (item.row_major) {
    ABSL_ASSIGN_OR_RETURN(planned.data, planner.Write(fp8, input.shape, item.data_to, traffic),
                          In(_, "data_to"));
    target.data = {planned.data->place, cols};
  }
  if (item.transposed) {
    ABSL_ASSIGN_OR_RETURN(planned.transposed, planner.Write(fp8, {cols, rows}, item.transposed_to),
                          In(_, "transposed_to"));
    target.transposed = {planned.transposed->place, rows};
  }
  if (!item.group.is_tensor()) {
    ABSL_RETURN_IF_ERROR(PlanTables(table_shape, item.scales_to, planner, planned, target));
  }
  planned.cast.emplace(input.source, std::move(target), planner);
  if (item.statistics) planned.cast->MeasureError(planner);
  return absl::OkStatus();
}

struct PlannedWidening {
  Input data;
  Input scales;
  Group group;
  OutputTensor output;

  ConvertJob Resolve() const {
    const Addresses at = PoolAddresses();
    const bool mx = group == kMxGroup;
    return {.rows = data.rows,
            .cols = data.cols,
            .input = {.data = at.Of(data.place),
                      .dtype = data.dtype,
                      .row_stride = data.row_stride,
                      .col_stride = data.col_stride,
                      .scale_inv = mx ? nullptr : at.Of<float>(scales.place),
                      .e8m0 = mx ? at.Of<uint8_t>(scales.place) : nullptr,
                      .layout = ScaleLayout::RowMajor(group, data.cols)},
            .output = {at.Of(output.place), data.cols},
            .output_dtype = output.dtype};
  }
};

absl::Status PlanItem(const DequantizeItem& item, Planner& planner, PlannedWidening& planned) {
  if (!IsFp8(item.data.dtype)) {
    return Invalid("its type is ", Name(item.data.dtype), ", but must be e4m3 or e5m2");
  }
  if (!IsWide(item.dtype)) {
    return Invalid("cannot dequantize to ", Name(item.dtype), "; ask for fp32, bf16 or fp16");
  }
  const Group group = planned.group = item.group;
  ABSL_ASSIGN_OR_RETURN(planned.data, planner.Read(item.data));
  ABSL_ASSIGN_OR_RETURN(planned.scales, planner.Read(item.scale_inv), In(_, "scale_inv"));
  ABSL_RETURN_IF_ERROR(In(
      CheckScaleTable(item.scale_inv, planned.scales,
                      group == kMxGroup ? DType::kE8M0 : DType::kFp32,
                      {group.CountDown(planned.data.rows), group.CountAcross(planned.data.cols)}),
      "scale_inv"));
  ABSL_ASSIGN_OR_RETURN(planned.output, planner.Write(item.dtype, item.data.shape, item.output_to),
                        In(_, "output_to"));
  return absl::OkStatus();
}

template <typename Planned, typename Item>
absl::StatusOr<std::shared_ptr<std::vector<Planned>>> PlanItems(const std::vector<Item>& items,
                                                                Planner& planner) {
  auto planned = std::make_shared<std::vector<Planned>>(items.size());
  for (size_t i = 0; i < items.size(); ++i) {
    if (absl::Status status = PlanItem(items[i], planner, (*planned)[i]); !status.ok()) {
      return In(status, TensorLabel(items[i].name, i));
    }
  }
  return planned;
}

}  // namespace

absl::StatusOr<PlannedOperation> Plan(const op::Quantize& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto items, PlanItems<PlannedItem>(op.items, planner));
  const auto casts = [items](std::vector<CastJob>& jobs) {
    if (jobs.empty()) jobs.reserve(items->size());
    for (const PlannedItem& item : *items) {
      if (item.cast->empty()) continue;
      jobs.emplace_back(item.cast->Resolve(PoolAddresses())).over_bus = item.over_bus;
    }
  };
  const auto collect = [items, &op, &planner] {
    op::Quantize::Result tensors;
    tensors.reserve(items->size());
    for (size_t i = 0; i < items->size(); ++i) {
      (*items)[i].Collect(planner, tensors.emplace_back(op.items[i].name));
    }
    return tensors;
  };
  const auto has_norm = [](const QuantizeItem& item) {
    return std::holds_alternative<Norm>(item.producer);
  };
  if (std::ranges::none_of(op.items, has_norm))
    return PlannedOperation{.collect = collect, .casts = casts};
  // A norm's order of summation depends on its launch, which must not depend on other clients.
  const auto launch = [casts](Stream& stream) {
    std::vector<CastJob> jobs;
    casts(jobs);
    stream.Cast(jobs);
  };
  return PlannedOperation{launch, collect};
}

absl::StatusOr<PlannedOperation> Plan(const op::ComputeScales& op, Planner& planner) {
  // A model has hundreds of weights, so these stay far smaller than a CastPlan.
  struct Measured {
    Input input;
    Place tally;
    Place scratch;
  };
  Workspace& workspace = planner.workspace();
  const auto tensors = std::make_shared<std::vector<Measured>>();
  tensors->reserve(op.tensors.size());
  for (const Tensor& tensor : op.tensors) {
    ABSL_ASSIGN_OR_RETURN(Input input, planner.ReadWide(tensor, Traffic::kOnePass),
                          In(_, TensorLabel("", tensors->size())));
    const size_t scratch = planner.backend().ScratchBytes(input.rows, input.cols, kTensorGroup);
    tensors->emplace_back(std::move(input), workspace.Accumulator(sizeof(Tally)),
                          workspace.Zeroed(scratch, /*alignment=*/16));
  }
  const auto casts = [tensors](std::vector<CastJob>& jobs) {
    if (jobs.empty()) jobs.reserve(tensors->size());
    const Addresses at = PoolAddresses();
    for (const auto& [input, tally, scratch] : *tensors) {
      if (input.size() == 0) continue;
      CastJob& job = jobs.emplace_back();
      job.source = SourcePlan::Of(input).Resolve(at);
      job.target.tally = at.Of<Tally>(tally);
      job.target.scratch = at.Of(scratch);
    }
  };
  const auto collect = [tensors, &op, &planner] {
    const TargetPlan scaling{.rule = {op.format, op.pow2}};
    op::ComputeScales::Result result;
    for (const Measured& tensor : *tensors) {
      const auto& tally = planner.workspace().Read<Tally>(tensor.tally);
      planner.Count(
          {.nonfinite = tally.nonfinite, .elements = static_cast<uint64_t>(tensor.input.size())});
      result.scales.push_back(TensorScaleOf(scaling, tally));
      result.nonfinite.push_back(tally.nonfinite);
    }
    return result;
  };
  return PlannedOperation{.collect = collect, .casts = casts};
}

absl::StatusOr<PlannedOperation> Plan(const op::Dequantize& op, Planner& planner) {
  ABSL_ASSIGN_OR_RETURN(const auto items, PlanItems<PlannedWidening>(op.items, planner));
  const auto launch = [items](Stream& stream) {
    std::vector<ConvertJob> jobs;
    for (const PlannedWidening& item : *items) {
      if (item.data.size() > 0) jobs.push_back(item.Resolve());
    }
    stream.Convert(jobs);
  };
  const auto collect = [items, &planner] {
    op::Dequantize::Result tensors;
    for (const PlannedWidening& item : *items) tensors.push_back(planner.Take(item.output));
    return tensors;
  };
  return PlannedOperation{launch, collect};
}

}  // namespace fp8d
