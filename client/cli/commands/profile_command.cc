#include <algorithm>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/commands/commands.h"
#include "client/cli/files/file.h"
#include "client/cli/output/profile_report.h"
#include "client/cli/output/trace.h"
#include "client/cli/profile/trainee.h"

namespace fp8d::cli {
namespace {

// Llama 3 8B's feed-forward block, and one of its proportions that a CPU runs in seconds.
constexpr ModelSizes kGpuSizes = {.tokens = 8192, .width = 4096, .hidden = 14336};
constexpr ModelSizes kCpuSizes = {.tokens = 512, .width = 256, .hidden = 896};
// They fill the amax histories, the memory pools and the cache of matmul algorithms.
constexpr int kWarmUpSteps = 3;
// Short, so that an interrupted run does not hold the device's memory for long.
constexpr absl::Duration kProfileLease = absl::Minutes(1);

absl::StatusOr<client::Session> OpenSession(const client::Client& client,
                                            client::DeviceInfo& device) {
  ABSL_ASSIGN_OR_RETURN(const client::ServerInfo server, client.GetServerInfo());
  const absl::Duration lease = std::min(kProfileLease, server.limits.max_lease);
  ABSL_ASSIGN_OR_RETURN(client::Session session,
                        client.CreateSession({}, {.label = "fp8ctl profile", .lease = lease}));
  ABSL_ASSIGN_OR_RETURN(const client::SessionDetails details, client.GetSession(session.id()));
  for (const client::DeviceInfo& candidate : server.devices) {
    if (candidate.name == details.session.device) device = candidate;
  }
  return session;
}

absl::StatusOr<Profile> Measure(const client::Client& client, const ProfileArgs& args) {
  Profile profile{.model = args.model};
  ABSL_ASSIGN_OR_RETURN(client::Session session, OpenSession(client, profile.device));
  const ModelSizes& defaults = profile.device.name == "cpu" ? kCpuSizes : kGpuSizes;
  profile.sizes = {args.tokens.value_or(defaults.tokens), args.width.value_or(defaults.width),
                   args.hidden.value_or(defaults.hidden)};
  ABSL_ASSIGN_OR_RETURN(const Workload workload,
                        Workload::Create(session, args.model, profile.sizes));

  std::vector<client::LinearOptions> recipes = {{.recipe = args.recipe, .options = args.options}};
  if (args.recipe != client::Recipe::kBf16) recipes.push_back({.recipe = client::Recipe::kBf16});
  std::vector<Trainee> trainees;
  for (const client::LinearOptions& options : recipes) {
    ABSL_ASSIGN_OR_RETURN(Trainee trainee, Trainee::Create(session, workload, options));
    if (trainees.empty()) {
      ABSL_ASSIGN_OR_RETURN(const client::SessionDetails details, client.GetSession(session.id()));
      for (const client::LayerInfo& layer : details.layers) profile.options = layer.options;
    }
    trainees.push_back(std::move(trainee));
    profile.series.push_back({.name = std::string(client::Name(options.recipe))});
  }

  // The recipes take turns, so that a change in the device's clock rate meets both alike.
  for (int step = -kWarmUpSteps; step < args.steps; ++step) {
    for (size_t i = 0; i < trainees.size(); ++i) {
      ABSL_ASSIGN_OR_RETURN(StepTimes times, trainees[i].Step());
      if (step >= 0) profile.series[i].steps.push_back(std::move(times));
    }
    ABSL_RETURN_IF_ERROR(session.Step());
  }
  return profile;
}

}  // namespace

absl::Status RunProfile(const GlobalOptions& global, const ProfileArgs& args) {
  // Opened first, so that a wrong path does not cost a whole run.
  std::unique_ptr<OutputFile> trace_file;
  if (args.trace) {
    ABSL_ASSIGN_OR_RETURN(trace_file, OutputFile::Create(*args.trace));
  }
  ABSL_ASSIGN_OR_RETURN(const Endpoint endpoint, Endpoint::Open(global));
  ABSL_ASSIGN_OR_RETURN(const Profile profile, Measure(endpoint.client, args));
  if (trace_file != nullptr) {
    const std::string trace =
        ChromeTrace(absl::StrCat(Name(args.model), " on ", profile.device.name), profile.series);
    ABSL_RETURN_IF_ERROR(trace_file->Write(0, std::as_bytes(std::span(trace))));
    ABSL_RETURN_IF_ERROR(trace_file->Commit());
  }
  PrintProfile(profile, global.json);
  return absl::OkStatus();
}

}  // namespace fp8d::cli
