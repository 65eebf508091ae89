#include "client/cli/output/trace.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "client/cli/output/report.h"

namespace fp8d::cli {
namespace {

// One thread of the trace. The format wants its slices to nest exactly, so they are laid out in
// whole nanoseconds, and none starts before the one before it has ended.
class Track {
 public:
  Track(Report& events, int id, std::string_view name) : events_(events), id_(id) {
    events_.push_back({{"ph", "M"},
                       {"name", "thread_name"},
                       {"pid", 1},
                       {"tid", id_},
                       {"args", {{"name", name}}}});
  }

  void AddPass(std::string_view name, const PassTimes& pass, absl::Time origin) {
    const int64_t start = end_ = std::max(end_, absl::ToInt64Nanoseconds(pass.start - origin));
    // The pass goes before its kernels, which settles the nesting when they start together.
    const size_t index = events_.size();
    events_.push_back(nullptr);
    for (const client::KernelTiming& kernel : pass.server.kernels) {
      const int64_t begin = std::max(end_, start + absl::ToInt64Nanoseconds(kernel.start));
      end_ = begin + absl::ToInt64Nanoseconds(kernel.duration);
      events_.push_back(Slice(kernel.name, Name(ClassOf(kernel.name)), begin));
    }
    end_ = std::max(end_, start + absl::ToInt64Nanoseconds(pass.server.compute));
    events_[index] = Slice(name, "pass", start);
  }

 private:
  // A complete event from `begin` to `end_`. The format's unit is the microsecond.
  Report Slice(std::string_view name, std::string_view category, int64_t begin) const {
    return {{"ph", "X"},
            {"name", name},
            {"cat", category},
            {"pid", 1},
            {"tid", id_},
            {"ts", static_cast<double>(begin) / 1e3},
            {"dur", static_cast<double>(end_ - begin) / 1e3}};
  }

  Report& events_;
  const int id_;
  int64_t end_ = 0;
};

}  // namespace

std::string ChromeTrace(std::string_view title, absl::Span<const Series> all) {
  Report events = Report::array();
  events.push_back(
      {{"ph", "M"}, {"name", "process_name"}, {"pid", 1}, {"args", {{"name", title}}}});
  const absl::Time origin = all.front().steps.front().forward.start;
  int id = 0;
  for (const Series& series : all) {
    Track track(events, ++id, series.name);
    for (const StepTimes& step : series.steps) {
      track.AddPass("forward", step.forward, origin);
      track.AddPass("backward", step.backward, origin);
    }
  }
  const Report trace = {{"traceEvents", std::move(events)}};
  return trace.dump(-1, ' ', /*ensure_ascii=*/true, Report::error_handler_t::replace) + '\n';
}

}  // namespace fp8d::cli
