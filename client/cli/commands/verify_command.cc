#include <cstring>
#include <iostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/audit.h"
#include "client/cli/checkpoint/hub_cache.h"
#include "client/cli/checkpoint/workers.h"
#include "client/cli/commands/commands.h"
#include "client/cli/output/losses.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

bool ByBytes(const Pair& pair) { return pair.same_type() && pair.source.plain() != nullptr; }

// `range` is of rows, unless ByBytes(). Tensors of the same type are astray unless they are equal.
absl::StatusOr<Loss> ComparePiece(const Pair& pair, Range range) {
  Loss loss;
  const bool bytes = ByBytes(pair);
  ABSL_ASSIGN_OR_RETURN(const client::Tensor source, bytes ? pair.source.plain()->ReadBytes(range)
                                                           : pair.source.ReadRows(range));
  ABSL_ASSIGN_OR_RETURN(const client::Tensor copy,
                        bytes ? pair.copy->ReadBytes(range) : pair.copy->ReadRows(range));
  if (pair.same_type()) {
    loss.astray = std::memcmp(source.bytes().data(), copy.bytes().data(), copy.bytes().size()) != 0;
    return loss;
  }
  if (!pair.scales) return Compare(ValuesOf(source), Unscaled(ValuesOf(copy)));
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> table, pair.scales->Read(range));
  for (int64_t row = 0; row < range.size(); ++row) {
    loss += Compare(RowOf(source, row), pair.scales->grid.Apply(RowOf(copy, row), range.begin + row,
                                                                table, range.begin));
  }
  return loss;
}

// One loss for each pair.
absl::StatusOr<std::vector<Loss>> ComparePairs(const std::vector<Pair>& pairs) {
  std::vector<std::pair<size_t, Range>> pieces;
  std::vector<uint64_t> bytes;
  for (size_t i = 0; i < pairs.size(); ++i) {
    const Weight& source = pairs[i].source;
    if (source.size() == 0) continue;
    if (!ByBytes(pairs[i])) {
      ABSL_RETURN_IF_ERROR(source.CheckRowsFit(1));
    }
    const uint64_t unit = ByBytes(pairs[i]) ? 1 : source.row_bytes();
    for (const Range range : Cut(static_cast<int64_t>(source.size() / unit), unit)) {
      pieces.emplace_back(i, range);
      bytes.push_back(range.size() * unit);
    }
  }
  std::vector<Loss> found(pieces.size());
  const auto work = [&](size_t i) -> absl::Status {
    ABSL_ASSIGN_OR_RETURN(found[i], ComparePiece(pairs[pieces[i].first], pieces[i].second));
    return absl::OkStatus();
  };
  ABSL_RETURN_IF_ERROR(RunWorkers(bytes, 0, work, [] { return absl::OkStatus(); }));
  std::vector<Loss> losses(pairs.size());
  for (size_t i = 0; i < pieces.size(); ++i) losses[pieces[i].first] += found[i];
  return losses;
}

// Empty if the values are right.
std::string FaultOf(const Pair& pair, const Loss& loss, const VerifyArgs& args) {
  if (pair.same_type()) return loss.astray > 0 ? "is not FP8, but differs from the source" : "";
  if (loss.spoiled > 0) {
    return absl::StrCat("has ", Count(loss.spoiled, "nonfinite value"), " that the source has not");
  }
  if (!(loss.sqnr_db() >= args.min_sqnr_db)) {
    return absl::StrCat("has an SQNR of ", FormatSqnr(loss.sqnr_db()), ", under --min-sqnr ",
                        args.min_sqnr_db, "; its scales may be inverted, or its source another");
  }
  if (loss.astray == 0 || args.calibrated) return "";
  return absl::StrCat(
      "has ", Count(loss.astray, "value"), " more than one ", pair.copy->type->name,
      " step from the source; if its tool clips or adjusts weights, use --calibrated");
}

}  // namespace

absl::Status RunVerify(const GlobalOptions& global, const VerifyArgs& args) {
  ABSL_ASSIGN_OR_RETURN(const std::string source_path, FindModel(args.source));
  ABSL_ASSIGN_OR_RETURN(const std::string converted_path, FindModel(args.converted));
  ABSL_ASSIGN_OR_RETURN(const Checkpoint source, Checkpoint::Open(source_path));
  ABSL_ASSIGN_OR_RETURN(const Checkpoint converted, Checkpoint::Open(converted_path));
  if (!converted.HasFp8()) {
    return Invalid(args.converted, ": has no FP8 tensor to verify",
                   source.HasFp8() ? "; the FP8 checkpoint comes second" : "");
  }
  ABSL_ASSIGN_OR_RETURN(Audit audit, Audit::Of(source, converted));
  ABSL_ASSIGN_OR_RETURN(const std::vector<Loss> found, ComparePairs(audit.pairs));
  std::vector<TensorLoss> losses;
  uint64_t equal = 0;
  for (size_t i = 0; i < found.size(); ++i) {
    const Pair& pair = audit.pairs[i];
    const std::string fault = FaultOf(pair, found[i], args);
    if (!fault.empty()) {
      audit.problems.push_back(absl::StrCat("tensor ", Quote(pair.copy->name), " ", fault));
    }
    if (!pair.same_type()) losses.push_back({&pair.source, found[i]});
    if (pair.same_type() && fault.empty()) ++equal;
  }
  SortWorstFirst(losses);

  if (global.json) {
    PrintReport({{"input", args.source},
                 {"output", args.converted},
                 {"ok", audit.problems.empty()},
                 {"problems", audit.problems},
                 {"equal_tensors", equal},
                 {"tensors", LossesReport(losses)}});
  } else {
    PrintLosses(losses);
    for (const auto& problem : audit.problems) std::cout << "problem: " << Escape(problem) << '\n';
    std::cout << Count(losses.size(), "tensor") << " measured, " << equal << " equal, "
              << Count(audit.problems.size(), "problem") << '\n';
  }
  if (audit.problems.empty()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat(args.converted, ": ",
                                          Count(audit.problems.size(), "problem"),
                                          "; the first: ", audit.problems[0]));
}

}  // namespace fp8d::cli
