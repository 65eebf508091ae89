#include "core/program.h"

#include <algorithm>
#include <utility>

#include "absl/functional/overload.h"
#include "core/errors.h"

namespace fp8d {

void Program::ZeroRows(PlacedRows to, int64_t rows, size_t bytes) {
  if (rows > 0 && bytes > 0) phases_.back().emplace_back(ZeroStep{to, bytes, rows});
}

void Program::Hold(Place place) { phases_.back().emplace_back(ZeroStep{{place}, 0}); }

void Program::Convert(const Input& from, PlacedRows to, DType dtype, const Input& bias,
                      Place factor) {
  if (from.size() > 0) phases_.back().emplace_back(ConvertStep{from, factor, bias, to, dtype});
}

void Program::Dequantize(const Input& from, Place scale_inv, ScaleLayout layout, const Output& to) {
  phases_.back().emplace_back(
      ConvertStep{from, scale_inv, {}, {to.place, from.cols}, to.dtype, layout});
}

void Program::MergeAmax(const Input& values, Place tally) {
  Cast(CastPlan(SourcePlan::Of(values), TargetPlan{.tally = tally}, memory_));
}

void Program::WhenSampling(absl::FunctionRef<void()> plan) {
  phases_.back().swap(sampling_.back());
  plan();
  phases_.back().swap(sampling_.back());
}

void Program::Cast(const CastPlan& cast) {
  if (!cast.empty()) phases_.back().emplace_back(cast);
}

absl::Status Program::CastSiblings(size_t count, absl::FunctionRef<absl::Status(size_t)> plan) {
  if (count == 1) return plan(0);
  SiblingCasts siblings;
  std::vector<Step>& steps = phases_.back();
  for (size_t i = 0; i < count; ++i) {
    const size_t before = steps.size();
    ABSL_RETURN_IF_ERROR(plan(i));
    if (steps.size() == before || !std::holds_alternative<CastPlan>(steps.back())) continue;
    siblings.casts.push_back(std::get<CastPlan>(std::move(steps.back())));
    steps.pop_back();
  }
  if (!siblings.casts.empty()) steps.emplace_back(std::move(siblings));
  return absl::OkStatus();
}

void Program::Evaluate(const SourcePlan& source, const Output& to) {
  CastPlan cast(source, std::nullopt, memory_);
  cast.AddWide({to.place, source.cols}, to.dtype);
  Cast(cast);
}

void Program::Repack(const Input& from, PlacedRows to, bool transpose) {
  phases_.back().emplace_back(RepackStep{from, to, transpose});
}

void Program::Matmul(MatmulStep step) {
  Operand& b = step.product.b;
  if (step.product.a.layout.group == kRowGroup && b.layout.group.is_tensor()) {
    // Tensor cores take a scale for each row on both sides or on neither.
    const Place repeated = memory_.Scratch(b.padded_rows * sizeof(float));
    Convert({{1, b.padded_rows, 0, 0}, DType::kFp32, b.scale_inv}, {repeated, b.padded_rows},
            DType::kFp32);
    b.scale_inv = repeated;
    b.layout = ProductScales(kRowGroup, b.padded_rows, b.padded_depth);
  }
  phases_.back().emplace_back(std::move(step));
}

void Program::Multiply(Product product, const Output& to, const Input& addend) {
  const int64_t rows = product.a.matrix.rows;
  const int64_t cols = product.b.matrix.rows;
  const int64_t padded_rows = product.padded_rows();
  const int64_t padded_cols = product.b.padded_rows;
  const bool via_fp32 = !IsFp8(product.a.matrix.dtype) && to.dtype == DType::kFp16;
  const DType dtype = via_fp32 ? DType::kFp32 : to.dtype;

  // Tensor cores add a bias only in 16 bits, so an fp32 result gets its bias afterwards.
  Input& bias = product.bias;
  const Input late_bias = dtype == DType::kFp32 ? std::exchange(bias, {}) : Input{};
  if (bias.place && (bias.dtype != dtype || padded_cols != cols)) {
    const Place padded = memory_.Zeroed(padded_cols * SizeOf(dtype));
    Convert(bias, {padded, cols}, dtype);
    bias = Input::Contiguous(1, padded_cols, dtype, padded);
  }
  const bool in_place = !via_fp32 && padded_rows == rows && padded_cols == cols &&
                        to.place.offset % kPlaceAlignment == 0;
  const Place place =
      in_place ? to.place : memory_.Scratch(padded_rows * padded_cols * SizeOf(dtype));
  const bool copies_addend =
      addend.place && !(in_place && addend.dtype == dtype && addend.is_contiguous() &&
                        addend.place.offset % kPlaceAlignment == 0);
  if (copies_addend) Convert(addend, {place, padded_cols}, dtype);
  Matmul({std::move(product), {place, padded_cols}, dtype, copies_addend ? place : addend.place});
  if (!in_place || late_bias.place) {
    Convert({{rows, cols, padded_cols}, dtype, place}, {to.place, cols}, to.dtype, late_bias);
  }
}

void Program::MultiplyInto(Product product, Place sums, bool accumulate) {
  const int64_t pitch = product.b.padded_rows;
  Matmul({std::move(product), {sums, pitch}, DType::kFp32, accumulate ? sums : Place{}});
}

void Program::Grouped(std::vector<Place> matrices, std::function<GroupedJob(Addresses)> job) {
  phases_.back().emplace_back(GroupedStep{std::move(job), std::move(matrices)});
}

Input Program::AsRows(const Input& input, DType dtype) {
  if (!input.is_column_major() && input.dtype == dtype) return input;
  Input copy = Input::Contiguous(input.rows, input.cols, dtype, {});
  copy.place = memory_.Scratch(copy.bytes);
  Convert(input, copy.AsOutput());
  return copy;
}

absl::StatusOr<Input> Program::NewMatrix(int64_t rows, int64_t cols, DType dtype) {
  ABSL_ASSIGN_OR_RETURN(const Kept memory, memory_.Keep(rows * cols * SizeOf(dtype)));
  return Input::Contiguous(rows, cols, dtype, {memory.get()}, memory);
}

absl::StatusOr<Input> Program::Keep(const Input& input) {
  if (input.owner != nullptr && !input.is_column_major()) return input;
  ABSL_ASSIGN_OR_RETURN(Input copy, NewMatrix(input.rows, input.cols, input.dtype));
  Convert(input, copy.AsOutput());
  return copy;
}

void Program::EndPhase() {
  memory_.EndPhase();
  phases_.emplace_back();
  sampling_.emplace_back();
}

void Program::Run(size_t phase, Stream& stream, Addresses at, bool samples) const {
  const auto launch = absl::Overload{
      [&](const ZeroJob& job) {
        if (job.rows > 1) return stream.ZeroRows(job.memory, job.rows, job.bytes);
        if (job.bytes > 0) stream.Zero(job.memory.data, job.bytes);
      },
      [&](const ConvertJob& job) { stream.Convert({&job, 1}); },
      [&](const CastJob& job) { stream.Cast({&job, 1}); },
      [&](const SiblingCasts::Jobs& jobs) { stream.CastSiblings(jobs); },
      [&](const RepackJob& job) { stream.Repack(job); },
      [&](const MatmulJob& job) { stream.Matmul(job); },
      [&](const GroupedJob& job) { stream.Grouped(job); },
  };
  const auto run = [&](const Step& step) {
    std::visit([&](const auto& plan) { launch(plan.Resolve(at)); }, step);
  };
  std::ranges::for_each(phases_[phase], run);
  if (samples) std::ranges::for_each(sampling_[phase], run);
}

void Program::ForEachUse(size_t phase,
                         absl::FunctionRef<void(const Region&, size_t alignment)> visit) const {
  const auto visit_uses = [&](const Step& step) {
    // Asking the step for its job finds exactly the regions that Run() would.
    const auto note = [&](const Region& region) {
      visit(region, std::holds_alternative<MatmulStep>(step) ? kPlaceAlignment : 1);
      return reinterpret_cast<std::byte*>(kPlaceAlignment);  // NOLINT(performance-no-int-to-ptr)
    };
    std::visit([&](const auto& plan) { plan.Resolve(Addresses(note)); }, step);
    if (const auto* grouped = std::get_if<GroupedStep>(&step)) {
      for (const Place matrix : grouped->matrices) visit(*matrix.region, kMatmulAlignment);
    }
  };
  std::ranges::for_each(phases_[phase], visit_uses);
  std::ranges::for_each(sampling_[phase], visit_uses);
}

bool Program::NeedsWorkspace(size_t phase) const {
  return std::ranges::any_of(
      phases_[phase], [](const Step& step) { return std::holds_alternative<MatmulStep>(step); });
}

void Program::ForEachCast(absl::FunctionRef<void(const CastPlan&)> visit) const {
  for (const std::vector<Step>& steps : phases_) {
    for (const Step& step : steps) {
      if (const auto* cast = std::get_if<CastPlan>(&step)) visit(*cast);
      if (const auto* all = std::get_if<SiblingCasts>(&step))
        std::ranges::for_each(all->casts, visit);
    }
  }
}

}  // namespace fp8d
