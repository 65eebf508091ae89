#include "client/cli/output/losses.h"

#include <algorithm>
#include <iostream>
#include <span>
#include <tuple>

#include "absl/strings/str_cat.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {

void SortWorstFirst(std::vector<TensorLoss>& losses) {
  std::ranges::sort(losses, {}, [](const TensorLoss& entry) {
    return std::tuple(entry.loss.nonfinite == 0, entry.loss.sqnr_db(),
                      std::string_view(entry.tensor->name));
  });
}

Report LossesReport(const std::vector<TensorLoss>& losses) {
  Report list = Report::array();
  for (const auto& [tensor, loss] : losses) {
    Report& row = list.emplace_back(EntryReport(*tensor));
    row["sqnr_db"] = loss.sqnr_db();
    row["flushed"] = loss.flushed;
    row["nonfinite"] = loss.nonfinite;
  }
  return list;
}

void PrintLosses(const std::vector<TensorLoss>& losses) {
  if (losses.empty()) return;
  constexpr size_t kMostRows = 20;
  const size_t shown = std::min(losses.size(), kMostRows);
  Table table("lllrrr");
  table.Add({"TENSOR", "DTYPE", "SHAPE", "SQNR", "FLUSHED", "NONFINITE"});
  for (const auto& [tensor, loss] : std::span(losses).first(shown)) {
    table.Add(EntryCells(*tensor, {FormatSqnr(loss.sqnr_db()), absl::StrCat(loss.flushed),
                                   absl::StrCat(loss.nonfinite)}));
  }
  table.Print();
  if (shown < losses.size()) {
    std::cout << "and " << losses.size() - shown << " more, which --json lists\n";
  }
  const auto& [tensor, loss] = losses.front();
  std::cout << "\nworst: " << Escape(tensor->name) << ", " << FormatSqnr(loss.sqnr_db())
            << (loss.nonfinite > 0 ? ", " + Count(loss.nonfinite, "nonfinite value") : "") << '\n';
}

}  // namespace fp8d::cli
