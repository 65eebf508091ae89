#include "client/cli/output/profile_report.h"

#include <algorithm>
#include <iostream>
#include <optional>
#include <string>
#include <string_view>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cli/output/report.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

struct ProfileRow {
  const char* key;
  const char* label;
  absl::Duration Breakdown::* time;
  // False for what bf16 does not have.
  bool comparable = true;
};

constexpr ProfileRow kProfileRows[] = {
    {"products", "products", &Breakdown::products},
    {"fp8_overhead", "FP8 overhead", &Breakdown::fp8_overhead, false},
    {"other", "other", &Breakdown::other},
    {"total", "total", &Breakdown::total},
    {"round_trips", "seen by the client", &Breakdown::round_trips}};

std::optional<double> Speedup(const ProfileRow& row, const Breakdown& recipe,
                              const Breakdown& bf16) {
  if (!row.comparable || std::min(recipe.*row.time, bf16.*row.time) <= absl::ZeroDuration())
    return std::nullopt;
  return absl::FDivDuration(bf16.*row.time, recipe.*row.time);
}

std::string FormatMilliseconds(absl::Duration time) {
  return absl::StrFormat("%.3f ms", absl::ToDoubleMilliseconds(time));
}

std::string_view ScalingName(std::optional<client::Scaling> scaling) {
  return client::Name(scaling.value_or(client::Scaling::kDynamic));
}

uint64_t Recasts(const Series& series) {
  uint64_t recasts = 0;
  for (const StepTimes& step : series.steps)
    recasts += step.forward.recasts + step.backward.recasts;
  return recasts;
}

Report BreakdownReport(const Breakdown& breakdown) {
  Report report;
  for (const ProfileRow& row : kProfileRows) {
    report[absl::StrCat(row.key, "_seconds")] = absl::ToDoubleSeconds(breakdown.*row.time);
  }
  Report& kernels = report["kernels"] = Report::array();
  for (const KernelSummary& kernel : breakdown.kernels) {
    kernels.push_back({{"name", kernel.name},
                       {"class", Name(ClassOf(kernel.name))},
                       {"launches", kernel.launches},
                       {"seconds", absl::ToDoubleSeconds(kernel.time)}});
  }
  return report;
}

Report ProfileReport(const Profile& profile, const Breakdown& recipe, const Breakdown& bf16) {
  Report speedups;
  for (const ProfileRow& row : kProfileRows) speedups[row.key] = OrNull(Speedup(row, recipe, bf16));
  Report scaling;
  if (profile.series.size() > 1) {
    scaling = {{"input", ScalingName(profile.options.input_scaling)},
               {"weight", ScalingName(profile.options.weight_scaling)},
               {"grad_output", ScalingName(profile.options.grad_output_scaling)}};
  }
  return {{"model", Name(profile.model)},
          {"recipe", profile.series.front().name},
          {"scaling", scaling},
          {"guard", OrNull(GuardOf(profile.options))},
          {"recasts", Recasts(profile.series.front())},
          {"device", profile.device.name},
          {"device_description", profile.device.description},
          {"tokens", profile.sizes.tokens},
          {"width", profile.sizes.width},
          {"hidden", profile.sizes.hidden},
          {"steps", profile.series.front().steps.size()},
          {"times", BreakdownReport(recipe)},
          {"bf16_times", BreakdownReport(bf16)},
          {"speedup", speedups}};
}

void PrintSetting(const Profile& profile) {
  std::string recipe = profile.series.front().name;
  if (profile.series.size() > 1) {
    absl::StrAppend(&recipe, " (input ", ScalingName(profile.options.input_scaling), ", weight ",
                    ScalingName(profile.options.weight_scaling), ", gradient ",
                    ScalingName(profile.options.grad_output_scaling), ")");
  }
  std::string guard(GuardName(profile.options));
  if (GuardOf(profile.options).value_or(false)) {
    absl::StrAppend(&guard, ", ", Count(Recasts(profile.series.front()), "recast"));
  }
  Table("ll")
      .Add({"model",
            absl::StrCat(Name(profile.model), ": ", Count(profile.sizes.tokens, "token"),
                         ", width ", profile.sizes.width, ", hidden ", profile.sizes.hidden)})
      .Add({"recipe", recipe})
      .Add({"guard", guard})
      .Add({"device", absl::StrCat(profile.device.name, " (", profile.device.description, ")")})
      .Add({"times", absl::StrCat("forward plus backward, the median of ",
                                  Count(profile.series.front().steps.size(), "step"))})
      .Print();
}

void PrintBreakdowns(const Breakdown& recipe, const Breakdown& bf16) {
  Table times("lrrrr");
  times.Add({"", "RECIPE", "SHARE", "BF16", "SPEED-UP"});
  for (const ProfileRow& row : kProfileRows) {
    const std::optional<double> speedup = Speedup(row, recipe, bf16);
    const double share = absl::FDivDuration(recipe.*row.time, recipe.total);
    times.Add({row.label, FormatMilliseconds(recipe.*row.time),
               row.time == &Breakdown::round_trips ? "" : absl::StrFormat("%.0f%%", 100 * share),
               FormatMilliseconds(bf16.*row.time),
               speedup ? absl::StrFormat("%.2fx", *speedup) : ""});
  }
  std::cout << '\n';
  times.Print();

  Table kernels("llrr");
  kernels.Add({"KERNEL", "CLASS", "LAUNCHES", "TIME"});
  for (const KernelSummary& kernel : recipe.kernels) {
    kernels.Add({kernel.name, std::string(Name(ClassOf(kernel.name))),
                 absl::StrCat(kernel.launches), FormatMilliseconds(kernel.time)});
  }
  std::cout << '\n';
  kernels.Print();
}

}  // namespace

void PrintProfile(const Profile& profile, bool json) {
  const Breakdown recipe = BreakDown(profile.series.front(), profile.series.back());
  const Breakdown bf16 = BreakDown(profile.series.back(), profile.series.back());
  if (json) {
    PrintReport(ProfileReport(profile, recipe, bf16));
  } else {
    PrintSetting(profile);
    PrintBreakdowns(recipe, bf16);
  }
}

}  // namespace fp8d::cli
