// What `profile` measures, and how it sorts the kernels' time.

#ifndef FP8D_CLIENT_CLI_PROFILE_STEP_TIMES_H_
#define FP8D_CLIENT_CLI_PROFILE_STEP_TIMES_H_

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "fp8d/pass.h"

namespace fp8d::cli {

struct PassTimes {
  // By this process's clock.
  absl::Time start;
  absl::Duration round_trip;
  client::Timing server;
  // The operands that the guard cast again.
  uint64_t recasts = 0;
};

struct StepTimes {
  PassTimes forward;
  PassTimes backward;
};

// One recipe's steps; at least one.
struct Series {
  std::string name;
  std::vector<StepTimes> steps;
};

// kFused is a norm or SwiGLU, either way: with its cast under FP8, and alone under bf16.
enum class KernelClass { kProduct, kFp8, kFused, kOther };

KernelClass ClassOf(std::string_view kernel);
// As in "product".
std::string_view Name(KernelClass kernel_class);

// Here and below, a time is the median over the steps of its sum within a step.
struct KernelSummary {
  std::string name;
  int64_t launches = 0;
  absl::Duration time;
};

struct Breakdown {
  absl::Duration products;
  // The FP8 kernels, and what the fused ones take beyond their time in the baseline.
  absl::Duration fp8_overhead;
  absl::Duration other;
  // From the first kernel to the last of each pass, so with the gaps between them.
  absl::Duration total;
  absl::Duration round_trips;
  // Longest first.
  std::vector<KernelSummary> kernels;
};

Breakdown BreakDown(const Series& series, const Series& baseline);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_PROFILE_STEP_TIMES_H_
