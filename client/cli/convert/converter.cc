#include "client/cli/convert/converter.h"

#include <algorithm>
#include <cmath>

#include "absl/status/status_macros.h"
#include "client/cli/text/text.h"
#include "kernels/numerics.h"

namespace fp8d::cli {
namespace {

// compressed-tensors holds scales in the model's own type. So the stored scale is rounded up to a
// number that bf16 has, and that fp16 has too if the weight is fp16.
float NarrowScale(float amax, client::DType dtype) {
  const float exact = std::max(amax, 1e-12F) / MaxValue(Format::kE4M3);
  const float scale = FloatOf((BitsOf(exact) + 0xFFFF) & 0xFFFF0000);
  return dtype == client::DType::kFp16 ? std::ceil(scale * 0x1p24F) * 0x1p-24F : scale;
}

// `stored` holds each of the scales exactly.
absl::Status WriteScales(const Job& job, int64_t first, const std::vector<float>& scales,
                         const ElementType& stored, Staging& staging) {
  const uint64_t offset = job.scale_offset + first * stored.size;
  if (stored.size == 1) {
    std::vector<uint8_t> exponents(scales.size());
    std::ranges::transform(scales, exponents.begin(),
                           [](float scale) { return BitsOf(scale) >> 23; });
    return staging.Write(job.file, offset, std::as_bytes(std::span(exponents)));
  }
  const auto* floats = reinterpret_cast<const std::byte*>(scales.data());
  std::vector<std::byte> bytes(scales.size() * stored.size);
  Widen(Unscaled({client::DType::kFp32, floats, std::ssize(scales)}), *stored.dtype, bytes.data());
  return staging.Write(job.file, offset, bytes);
}

}  // namespace

void SharedAmax::Add(const Weight& tensor) {
  for (const Range rows : Cut(tensor.rows(), tensor.row_bytes()))
    parts_.emplace_back(&tensor, rows);
}

absl::StatusOr<float> SharedAmax::Get() {
  const absl::MutexLock lock(mutex_);
  while (amax_.ok() && begun_ < parts_.size()) {
    const auto [tensor, rows] = parts_[begun_++];
    ++reading_;
    mutex_.unlock();
    const absl::StatusOr<client::Tensor> values = tensor->ReadRows(rows);
    const float amax = values.ok() ? Amax(ValuesOf(*values)) : 0;
    mutex_.lock();
    --reading_;
    if (!values.ok()) amax_ = values.status();
    if (amax_.ok()) amax_ = std::max(*amax_, amax);
  }
  mutex_.Await(absl::Condition(+[](size_t* reading) { return *reading == 0; }, &reading_));
  return amax_;
}

Converter::Converter(const Plan& plan, const client::Client* client, Staging& staging)
    : plan_(plan), client_(client), staging_(staging) {
  if (plan.scheme != Scheme::kTensor) return;
  for (const Job& job : plan.jobs) {
    if (job.action == Job::Action::kCast) groups_[job.group].Add(job.source);
  }
}

absl::StatusOr<Loss> Converter::Run(const Piece& piece) {
  const Job& job = plan_.jobs[piece.job];
  if (job.action == Job::Action::kCast) return Cast(job, piece.range);
  ABSL_ASSIGN_OR_RETURN(
      const client::Tensor values,
      job.copies() ? job.source.plain()->ReadBytes(piece.range) : job.source.ReadRows(piece.range));
  const uint64_t unit = job.copies() ? 1 : job.source.row_bytes();
  ABSL_RETURN_IF_ERROR(
      staging_.Write(job.file, job.offset + piece.range.begin * unit, values.bytes()));
  return Loss{};
}

absl::StatusOr<Loss> Converter::Cast(const Job& job, Range rows) {
  const Weight& weight = job.source;
  client::QuantizeItem item{.name = weight.name};
  // What the server multiplies by, unless it finds the scales itself, and what the file gets.
  std::vector<float> given;
  std::vector<float> stored;
  if (plan_.scheme == Scheme::kTensor) {
    ABSL_ASSIGN_OR_RETURN(const float amax, groups_.at(job.group).Get());
    stored = {NarrowScale(amax, *weight.type->dtype)};
    given = {InverseScale(stored[0])};
  }
  // The server reads it in place, if the two share memory.
  ABSL_ASSIGN_OR_RETURN(client::Tensor input,
                        client_->Empty(*weight.type->dtype, {rows.size(), weight.cols()}));
  ABSL_RETURN_IF_ERROR(weight.Read(rows, input.mutable_bytes()));
  item.input = input.view();
  switch (plan_.scheme) {
    case Scheme::kChannel:
      item.options.granularity = client::Granularity::kRow;
      for (int64_t row = 0; row < rows.size(); ++row) {
        stored.push_back(NarrowScale(Amax(RowOf(input, row)), input.dtype()));
        given.push_back(InverseScale(stored.back()));
      }
      [[fallthrough]];
    case Scheme::kTensor:
      item.options.scaling =
          client::GivenScale{client::TensorView::Of(given, {std::ssize(given), 1})};
      break;
    case Scheme::kBlock:
      item.options.granularity = client::Granularity::k128x128;
      // vLLM with DeepGEMM would round the weights a second time, to such scales.
      item.options.pow2 = true;
      break;
    case Scheme::kMxfp8:
      item.options.granularity = client::Granularity::kMx;
      break;
    case Scheme::kBf16:
      return absl::InternalError("the scheme bf16 has no casts");
  }

  ABSL_ASSIGN_OR_RETURN(const auto results, client_->QuantizeBatch({&item, 1}));
  const client::QuantizedTensor& result = results[0];
  if (given.empty()) {
    stored.resize(ValuesOf(result.scale_inv).count);
    ToFloats(ValuesOf(result.scale_inv), stored.data());
  }
  const ScaleGrid grid(weight.shape, GroupingOf(plan_.scheme));
  const int64_t first_scale = grid.IndexOf(rows.begin);
  if (result.data.shape() != input.shape() || result.data.dtype() != client::DType::kE4M3 ||
      std::ssize(stored) != grid.IndexOf(rows.end - 1) + grid.across() - first_scale) {
    return absl::DataLossError("the server's result has the wrong shape for " + Quote(weight.name));
  }

  Loss loss;
  for (int64_t row = 0; row < rows.size(); ++row) {
    loss += Compare(RowOf(input, row),
                    grid.Apply(RowOf(result.data, row), rows.begin + row, stored, rows.begin));
  }
  ABSL_RETURN_IF_ERROR(
      staging_.Write(job.file, job.offset + rows.begin * weight.cols(), result.data.bytes()));
  ABSL_RETURN_IF_ERROR(
      WriteScales(job, first_scale, stored, *ScaleType(plan_.scheme, input.dtype()), staging_));
  return loss;
}

}  // namespace fp8d::cli
