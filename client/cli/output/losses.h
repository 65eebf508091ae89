// The list of losses with which `convert` and `verify` end.

#ifndef FP8D_CLIENT_CLI_OUTPUT_LOSSES_H_
#define FP8D_CLIENT_CLI_OUTPUT_LOSSES_H_

#include <vector>

#include "client/cli/checkpoint/values.h"
#include "client/cli/files/contents.h"
#include "client/cli/output/report.h"

namespace fp8d::cli {

struct TensorLoss {
  // As in the source.
  const Entry* tensor;
  Loss loss;
};

// Those with nonfinite values, and then by SQNR.
void SortWorstFirst(std::vector<TensorLoss>& losses);

Report LossesReport(const std::vector<TensorLoss>& losses);
// A table of the first few, which must be the worst.
void PrintLosses(const std::vector<TensorLoss>& losses);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_OUTPUT_LOSSES_H_
