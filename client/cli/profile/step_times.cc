#include "client/cli/profile/step_times.h"

#include <algorithm>
#include <functional>
#include <map>
#include <utility>

namespace fp8d::cli {
namespace {

// `measure` gives a time for one pass.
template <typename Measure>
absl::Duration MedianStep(const Series& series, Measure measure) {
  std::vector<absl::Duration> times;
  times.reserve(series.steps.size());
  for (const StepTimes& step : series.steps) {
    times.push_back(measure(step.forward) + measure(step.backward));
  }
  std::ranges::sort(times);
  return (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
}

template <typename Predicate>
absl::Duration KernelTime(const Series& series, Predicate counts) {
  return MedianStep(series, [&](const PassTimes& pass) {
    absl::Duration sum;
    for (const client::KernelTiming& kernel : pass.server.kernels) {
      if (counts(kernel.name)) sum += kernel.duration;
    }
    return sum;
  });
}

absl::Duration ClassTime(const Series& series, KernelClass wanted) {
  return KernelTime(series, [&](std::string_view name) { return ClassOf(name) == wanted; });
}

std::vector<KernelSummary> SummarizeKernels(const Series& series) {
  std::map<std::string, int64_t> launches;
  for (const PassTimes* pass : {&series.steps.back().forward, &series.steps.back().backward}) {
    for (const client::KernelTiming& kernel : pass->server.kernels) ++launches[kernel.name];
  }
  std::vector<KernelSummary> kernels;
  kernels.reserve(launches.size());
  for (const auto& [name, count] : launches) {
    kernels.push_back({name, count, KernelTime(series, std::bind_front(std::equal_to(), name))});
  }
  std::ranges::stable_sort(kernels, std::greater(), &KernelSummary::time);
  return kernels;
}

}  // namespace

KernelClass ClassOf(std::string_view kernel) {
  using enum KernelClass;
  static constexpr std::pair<std::string_view, KernelClass> kClasses[] = {
      {"matmul", kProduct},
      {"amax", kFp8},
      {"cast", kFp8},
      {"cast_groups", kFp8},
      {"cast_transpose", kFp8},
      {"recast", kFp8},
      {"repack", kFp8},
      {"norm_moments", kFused},
      {"norm_cast", kFused},
      {"swiglu_cast", kFused},
      {"norm_backward_cast", kFused},
      {"swiglu_backward_cast", kFused}};
  for (const auto& [name, kernel_class] : kClasses) {
    if (name == kernel) return kernel_class;
  }
  return kOther;
}

std::string_view Name(KernelClass kernel_class) {
  constexpr std::string_view kNames[] = {"product", "fp8", "fused", "other"};
  return kNames[static_cast<int>(kernel_class)];
}

Breakdown BreakDown(const Series& series, const Series& baseline) {
  const absl::Duration fused = ClassTime(series, KernelClass::kFused);
  const absl::Duration producers = std::min(fused, ClassTime(baseline, KernelClass::kFused));
  return {.products = ClassTime(series, KernelClass::kProduct),
          .fp8_overhead = ClassTime(series, KernelClass::kFp8) + fused - producers,
          .other = ClassTime(series, KernelClass::kOther) + producers,
          .total = MedianStep(series, [](const PassTimes& pass) { return pass.server.compute; }),
          .round_trips = MedianStep(series, [](const PassTimes& pass) { return pass.round_trip; }),
          .kernels = SummarizeKernels(series)};
}

}  // namespace fp8d::cli
