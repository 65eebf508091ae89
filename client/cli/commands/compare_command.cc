#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "client/cli/commands/commands.h"
#include "client/cli/commands/source.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// One recipe, and what it did to each tensor.
struct Trial {
  client::QuantizeOptions options;
  // In the order of Source::to_cast.
  std::vector<client::Statistics> tensors;
  uint64_t elements = 0;
  uint64_t scale_bytes = 0;

  double bits_per_value() const {
    return 8 + 8 * static_cast<double>(scale_bytes) / static_cast<double>(elements);
  }
  size_t worst() const {
    return std::ranges::min_element(tensors, {}, &client::Statistics::sqnr_db) - tensors.begin();
  }
};

std::vector<Trial> PlanTrials(const QuantizeArgs& args) {
  std::vector<Trial> trials;
  for (const client::Format format : {client::Format::kE4M3, client::Format::kE5M2}) {
    for (const client::Granularity granularity : client::kGranularities) {
      if (args.format.value_or(format) != format) continue;
      if (args.granularity.value_or(granularity) != granularity) continue;
      trials.push_back({.options = {.format = format,
                                    .granularity = granularity,
                                    .pow2 = args.pow2,
                                    .statistics = true}});
    }
  }
  return trials;
}

absl::Status TryBatch(const client::Client& client, const Source& source,
                      std::span<const Entry> batch, std::vector<Trial>& trials) {
  std::vector<Bytes> storage;
  ABSL_ASSIGN_OR_RETURN(auto items, source.Load(batch, {}, storage));
  for (Trial& trial : trials) {
    for (client::QuantizeItem& item : items) item.options = trial.options;
    ABSL_ASSIGN_OR_RETURN(const auto results, client.QuantizeBatch(items));
    for (const client::QuantizedTensor& result : results) {
      trial.tensors.push_back(result.statistics.value());
      trial.elements += result.data.bytes().size();
      trial.scale_bytes += result.scale_inv.bytes().size();
    }
  }
  return absl::OkStatus();
}

Report RecipeReport(const Trial& trial, const Report& figures) {
  Report report = {{"format", client::Name(trial.options.format)},
                   {"granularity", client::Name(trial.options.granularity)}};
  report.update(figures);
  return report;
}

Report CompareReport(const QuantizeArgs& args, const std::vector<Entry>& entries,
                     const std::vector<Trial>& trials) {
  Report tensors = EntriesReport(entries);
  Report summary = Report::array();
  for (const Trial& trial : trials) {
    for (size_t i = 0; i < entries.size(); ++i) {
      tensors[i]["recipes"].push_back(
          RecipeReport(trial, {{"flushed_share", trial.tensors[i].flushed_share},
                               {"clipped_share", trial.tensors[i].clipped_share},
                               {"sqnr_db", trial.tensors[i].sqnr_db}}));
    }
    summary.push_back(RecipeReport(trial, {{"bits_per_value", trial.bits_per_value()},
                                           {"worst_sqnr_db", trial.tensors[trial.worst()].sqnr_db},
                                           {"worst_tensor", entries[trial.worst()].name}}));
  }
  return {{"input", args.input}, {"pow2", args.pow2}, {"tensors", tensors}, {"summary", summary}};
}

void PrintComparison(const std::vector<Entry>& entries, const std::vector<Trial>& trials) {
  const auto format = [](const Trial& t) { return std::string(client::Name(t.options.format)); };
  const auto groups = [](const Trial& t) {
    return std::string(client::Name(t.options.granularity));
  };
  Table table("lllrrr");
  table.Add({"TENSOR", "FORMAT", "GRANULARITY", "FLUSHED", "CLIPPED", "SQNR"});
  for (size_t i = 0; i < entries.size(); ++i) {
    for (const Trial& trial : trials) {
      const client::Statistics& loss = trial.tensors[i];
      table.Add({entries[i].name, format(trial), groups(trial), FormatShare(loss.flushed_share),
                 FormatShare(loss.clipped_share), FormatSqnr(loss.sqnr_db)});
    }
  }
  table.Print();

  Table summary("llrrl");
  summary.Add({"FORMAT", "GRANULARITY", "BITS/VALUE", "WORST SQNR", "WORST TENSOR"});
  for (const Trial& trial : trials) {
    summary.Add({format(trial), groups(trial), absl::StrFormat("%.3f", trial.bits_per_value()),
                 FormatSqnr(trial.tensors[trial.worst()].sqnr_db), entries[trial.worst()].name});
  }
  std::cout << '\n';
  summary.Print();
}

}  // namespace

absl::Status RunCompare(const GlobalOptions& global, const QuantizeArgs& args) {
  ABSL_ASSIGN_OR_RETURN(const Source source, Source::Open(args.input));
  if (source.to_cast.empty()) return Invalid("there is nothing to compare");
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Open(global));
  std::vector<Trial> trials = PlanTrials(args);
  for (const std::span<const Entry> batch : Batches(source.to_cast)) {
    ABSL_RETURN_IF_ERROR(TryBatch(endpoint.client, source, batch, trials));
  }
  if (global.json) {
    PrintReport(CompareReport(args, source.to_cast, trials));
  } else {
    PrintComparison(source.to_cast, trials);
  }
  return absl::OkStatus();
}

}  // namespace fp8d::cli
