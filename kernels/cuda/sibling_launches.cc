// Merges the casts of siblings, and of SwiGLU's gradients, into shared launches.

#include <algorithm>

#include "kernels/cuda/planning.h"

namespace fp8d::cuda {
namespace {

bool IsSame(Rows<const void> a, Rows<const void> b) {
  return a.data == b.data && a.pitch == b.pitch;
}

bool AreSwiGluGradients(std::span<const CastJob> jobs) {
  if (jobs.size() != 2) return false;
  const Source& gate = jobs[0].source;
  const Source& up = jobs[1].source;
  return gate.producer == Producer::kActivationBackward && gate.activation == Activation::kSilu &&
         gate.third && up.producer == Producer::kSwiGlu && gate.rows == up.rows &&
         gate.cols == up.cols && IsSame(gate.input, up.input) && IsSame(gate.second, up.second);
}

// Whether `job` can be the third task of the launch that casts those.
bool IsValuesOf(const CastJob& job, const Source& gate_gradient) {
  const Source& source = job.source;
  const Target& target = job.target;
  return source.producer == Producer::kSwiGlu && source.rows == gate_gradient.rows &&
         source.cols == gate_gradient.cols && IsSame(source.input, gate_gradient.input) &&
         IsSame(source.second, gate_gradient.third) && target.rule.format == Format::kE4M3 &&
         !target.is_dynamic() && target.recast == Recast::kNever;
}

// The launches for SwiGLU's gradients, whose cast does `extra` too. `complete` gets that launch.
std::vector<Launch<SiblingTask>> PlanSwiGluGradients(std::span<const CastJob> pair, Extra extra,
                                                     auto complete) {
  std::vector<Launch<SiblingTask>> launches = PlanSiblingLaunches(pair);
  const auto cast = std::ranges::find(launches, SwiGluGradientsKernel(Pass::kCast).lone,
                                      [](const auto& launch) { return launch.functions.lone; });
  if (cast == launches.end()) return {};
  cast->functions = SwiGluGradientsKernel(extra);
  complete(*cast);
  return launches;
}

std::vector<Launch<SiblingTask>> PlanGradientsAndValues(std::span<const CastJob> jobs) {
  const std::vector<Launch<CastTask>> values = LaunchesAsSibling(jobs[2]);
  if (values.empty()) return {};
  return PlanSwiGluGradients(jobs.first(2), Extra::kValues, [&](Launch<SiblingTask>& cast) {
    cast.tasks.front().each[2] = values.front().tasks.front();
    cast.work.bytes += values.front().work.bytes - ReadBytes(jobs[2].source);
  });
}

bool HasDenseWide(const CastJob& job) {
  return job.wide && job.wide_dtype == DType::kBf16 && VariantOf(job).aligned;
}

std::vector<Launch<SiblingTask>> PlanWideGradients(std::span<const CastJob> jobs) {
  CastJob pair[] = {jobs[0], jobs[1]};
  pair[0].wide = pair[1].wide = {};
  return PlanSwiGluGradients(pair, Extra::kWide, [&](Launch<SiblingTask>& cast) {
    for (size_t i = 0; i < jobs.size(); ++i) {
      cast.tasks.front().each[i].job.wide = jobs[i].wide;
      cast.work.bytes += WideBytes(jobs[i]);
    }
  });
}

}  // namespace

std::vector<Launch<SiblingTask>> PlanSiblingLaunches(std::span<const CastJob> jobs) {
  if (jobs.size() == 3 && AreSwiGluGradients(jobs.first(2)) &&
      IsValuesOf(jobs[2], jobs[0].source)) {
    return PlanGradientsAndValues(jobs);
  }
  if (AreSwiGluGradients(jobs) && std::ranges::all_of(jobs, HasDenseWide)) {
    return PlanWideGradients(jobs);
  }
  const Target& first = jobs.front().target;
  const bool is_swiglu = AreSwiGluGradients(jobs) && first.rule.format == Format::kE5M2;
  std::vector<Launch<SiblingTask>> launches;
  for (const CastJob& job : jobs) {
    const Target& target = job.target;
    if ((!is_swiglu && job.source.producer != Producer::kNone) ||
        target.rule.format != first.rule.format || target.is_dynamic() != first.is_dynamic() ||
        (target.recast == Recast::kNever) != (first.recast == Recast::kNever)) {
      return {};
    }
    const std::vector<Launch<CastTask>> own = LaunchesAsSibling(job);
    if (own.empty()) return {};
    for (size_t i = 0; i < own.size(); ++i) {
      const CastTask& task = own[i].tasks.front();
      if (i == launches.size()) {
        const Pass later = task.audit.recast == Recast::kNever ? Pass::kCast : Pass::kRecast;
        const Pass pass = task.measure ? Pass::kMeasure : later;
        launches.push_back(
            {is_swiglu ? SwiGluGradientsKernel(pass) : SiblingTilesKernel(first.rule.format, pass),
             own[i].label, kBlockThreads, Sharing::kAlone, std::vector<SiblingTask>(1)});
      }
      SiblingTask& all = launches[i].tasks.front();
      const bool shares_read = is_swiglu && all.count > 0;
      all.each[all.count++] = task;
      all.blocks += shares_read ? 0 : task.blocks;
      const uint64_t bytes = own[i].work.bytes;
      launches[i].work.bytes += bytes - (shares_read && bytes > 0 ? ReadBytes(job.source) : 0);
    }
  }
  return launches;
}

}  // namespace fp8d::cuda
