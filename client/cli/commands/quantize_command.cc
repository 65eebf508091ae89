#include <algorithm>
#include <cmath>
#include <iostream>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/source.h"
#include "client/cli/files/fp8_file.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// What is kept of a tensor once it has been written.
struct CastSummary {
  const Entry* entry;
  float amax;
  std::ranges::min_max_result<float> scales;
  uint64_t nonfinite;
  uint64_t clipped;
  client::Statistics statistics;
};

struct QuantizeOutcome {
  client::QuantizeOptions options;
  std::vector<CastSummary> casts;
  std::span<const Entry> copied;
  uint64_t input_bytes;
  uint64_t output_bytes = 0;

  double compression() const {
    return static_cast<double>(input_bytes) / static_cast<double>(output_bytes);
  }
};

std::ranges::min_max_result<float> ScaleRange(const client::QuantizedTensor& tensor) {
  if (tensor.granularity != client::Granularity::kMx) {
    return std::ranges::minmax(tensor.scale.floats());
  }
  const auto scale = [](std::byte e8m0) { return std::ldexp(1.0F, 127 - static_cast<int>(e8m0)); };
  const auto [smallest, largest] = std::ranges::minmax(tensor.scale_inv.bytes());
  return {scale(largest), scale(smallest)};
}

absl::Status CastBatch(const client::Client& client, const Source& source,
                       std::span<const Entry> batch, TensorWriter& writer,
                       QuantizeOutcome& outcome) {
  std::vector<Bytes> storage;
  ABSL_ASSIGN_OR_RETURN(const auto items, source.Load(batch, outcome.options, storage));
  ABSL_ASSIGN_OR_RETURN(const auto results, client.QuantizeBatch(items));
  for (size_t i = 0; i < batch.size(); ++i) {
    const client::QuantizedTensor& result = results[i];
    ABSL_RETURN_IF_ERROR(writer.Write(result.name, result.data.bytes()));
    ABSL_RETURN_IF_ERROR(writer.Write(ScaleName(result.name), result.scale_inv.bytes()));
    outcome.casts.push_back({.entry = &batch[i],
                             .amax = std::ranges::max(result.amax.floats()),
                             .scales = ScaleRange(result),
                             .nonfinite = result.nonfinite,
                             .clipped = result.clipped,
                             .statistics = result.statistics.value()});
  }
  return absl::OkStatus();
}

Report QuantizeReport(const QuantizeArgs& args, const QuantizeOutcome& outcome) {
  Report tensors = Report::array();
  for (const CastSummary& cast : outcome.casts) {
    tensors.push_back(EntryReport(*cast.entry));
    tensors.back().update({{"amax", cast.amax},
                           {"scale_min", cast.scales.min},
                           {"scale_max", cast.scales.max},
                           {"sqnr_db", cast.statistics.sqnr_db},
                           {"flushed_share", cast.statistics.flushed_share},
                           {"clipped", cast.clipped},
                           {"nonfinite", cast.nonfinite}});
  }
  return {{"input", args.input},
          {"output", args.output},
          {"format", client::Name(outcome.options.format)},
          {"granularity", client::Name(outcome.options.granularity)},
          {"pow2", outcome.options.pow2},
          {"input_bytes", outcome.input_bytes},
          {"output_bytes", outcome.output_bytes},
          {"compression", outcome.compression()},
          {"tensors", tensors},
          {"copied", EntriesReport(outcome.copied)}};
}

void PrintQuantized(const QuantizeArgs& args, const QuantizeOutcome& outcome) {
  Table table("lllrrrrr");
  table.Add({"TENSOR", "DTYPE", "SHAPE", "AMAX", "SCALE", "SQNR", "FLUSHED", "NONFINITE"});
  uint64_t nonfinite = 0;
  for (const CastSummary& cast : outcome.casts) {
    const auto [low, high] = cast.scales;
    table.Add(EntryCells(
        *cast.entry,
        {absl::StrFormat("%.4g", cast.amax),
         low == high ? absl::StrFormat("%.4g", low) : absl::StrFormat("%.4g..%.4g", low, high),
         FormatSqnr(cast.statistics.sqnr_db), FormatShare(cast.statistics.flushed_share),
         absl::StrCat(cast.nonfinite)}));
    nonfinite += cast.nonfinite;
  }
  for (const Entry& entry : outcome.copied) table.Add(EntryCells(entry, {"copied"}));
  table.Print();
  std::cout << absl::StrFormat(
      "\n%s to %s (%s%s scales), %d copied\n%s: %s, from %s (compression %.2fx)\n",
      Count(outcome.casts.size(), "tensor"), client::Name(outcome.options.format),
      outcome.options.pow2 ? "power-of-two " : "", client::Name(outcome.options.granularity),
      outcome.copied.size(), Escape(args.output), FormatBytes(outcome.output_bytes),
      FormatBytes(outcome.input_bytes), outcome.compression());
  if (nonfinite > 0) PrintNote(Count(nonfinite, "nonfinite value") + " became NaN");
}

}  // namespace

absl::Status RunQuantize(const GlobalOptions& global, const QuantizeArgs& args) {
  ABSL_ASSIGN_OR_RETURN(const Source source, Source::Open(args.input));
  if (IsNpyPath(args.output)) {
    return Invalid(args.output +
                   ": .npy has no FP8 type and no room for scales; name a .safetensors file");
  }
  QuantizeOutcome outcome{
      .options = {.format = args.format.value_or(client::Format::kE4M3),
                  .granularity = args.granularity.value_or(client::Granularity::kTensor),
                  .pow2 = args.pow2,
                  .statistics = true},
      .copied = source.to_copy,
      .input_bytes = source.reader.file().size()};
  ABSL_ASSIGN_OR_RETURN(Contents plan, PlanFp8File(source.reader.contents(), outcome.options),
                        _.SetPrepend() << args.input << ": ");
  ABSL_ASSIGN_OR_RETURN(TensorWriter writer,
                        TensorWriter::Create(args.output, std::move(plan), source.reader));
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Open(global));
  for (const std::span<const Entry> batch : Batches(source.to_cast)) {
    ABSL_RETURN_IF_ERROR(CastBatch(endpoint.client, source, batch, writer, outcome));
  }
  ABSL_RETURN_IF_ERROR(writer.Copy(source.reader, source.to_copy));
  ABSL_RETURN_IF_ERROR(writer.Commit());
  outcome.output_bytes = writer.size();

  if (global.json) {
    PrintReport(QuantizeReport(args, outcome));
  } else {
    PrintQuantized(args, outcome);
  }
  return absl::OkStatus();
}

}  // namespace fp8d::cli
