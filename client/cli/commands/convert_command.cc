#include <re2/re2.h>

#include <algorithm>
#include <iostream>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/time/clock.h"
#include "client/cli/checkpoint/hub_cache.h"
#include "client/cli/checkpoint/workers.h"
#include "client/cli/commands/commands.h"
#include "client/cli/convert/converter.h"
#include "client/cli/output/losses.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

constexpr char kHowToResume[] = "the same command resumes the conversion";

struct Conversion {
  // Of the casts, worst first.
  std::vector<TensorLoss> losses;
  uint64_t resumed_bytes = 0;
  double seconds = 0;
};

absl::StatusOr<Conversion> Convert(const GlobalOptions& global, const ConvertArgs& args,
                                   const Checkpoint& source, const Plan& plan) {
  const absl::Time start = absl::Now();
  ABSL_ASSIGN_OR_RETURN(const std::string heading, JournalHeading(source, plan, args));
  std::optional<Endpoint> endpoint;
  if (plan.scheme != Scheme::kBf16) {
    ABSL_ASSIGN_OR_RETURN(endpoint, Endpoint::Open(global));
  }
  ABSL_ASSIGN_OR_RETURN(const auto staging, Staging::Open(args, plan, heading));

  Conversion conversion;
  const std::vector<Piece> pieces = plan.Pieces();
  std::vector<Loss> losses(pieces.size());
  std::vector<size_t> left;
  std::vector<uint64_t> bytes;
  for (size_t i = 0; i < pieces.size(); ++i) {
    if (const auto resumed = staging->resumed().find(i); resumed != staging->resumed().end()) {
      losses[i] = resumed->second;
      conversion.resumed_bytes += pieces[i].bytes;
    } else {
      left.push_back(i);
      bytes.push_back(pieces[i].bytes);
    }
  }
  if (conversion.resumed_bytes > 0) {
    PrintNote("resuming after " + FormatBytes(conversion.resumed_bytes));
  }

  Converter converter(plan, endpoint ? &endpoint->client : nullptr, *staging);
  const auto work = [&](size_t turn) -> absl::Status {
    const size_t i = left[turn];
    ABSL_ASSIGN_OR_RETURN(losses[i], converter.Run(pieces[i]));
    staging->Finish(i, losses[i]);
    return absl::OkStatus();
  };
  const auto save = [&] { return staging->Save(); };
  absl::Status status = RunWorkers(bytes, conversion.resumed_bytes, work, save);
  status.Update(save());
  ABSL_RETURN_IF_ERROR(status) << kHowToResume;
  if (JournalHeading(source, plan, args).value_or("") != heading) {
    return absl::AbortedError(args.input + ": changed while it was read; convert it again");
  }
  ABSL_RETURN_IF_ERROR(staging->Publish()) << kHowToResume;

  for (size_t i = 0; i < pieces.size(); ++i) {
    const Job& job = plan.jobs[pieces[i].job];
    if (job.action != Job::Action::kCast) continue;
    if (pieces[i].range.begin == 0) conversion.losses.push_back({&job.source});
    conversion.losses.back().loss += losses[i];
  }
  SortWorstFirst(conversion.losses);
  conversion.seconds = absl::ToDoubleSeconds(absl::Now() - start);
  return conversion;
}

bool Converts(const Job& job, const Plan& plan) {
  return job.action == (plan.scheme == Scheme::kBf16 ? Job::Action::kRewrite : Job::Action::kCast);
}

Report ConvertReport(const ConvertArgs& args, const Plan& plan, const Conversion& conversion) {
  Report tensors = LossesReport(conversion.losses);
  Report copied = Report::array();
  for (const Job& job : plan.jobs) {
    if (job.action == Job::Action::kCopyFile) continue;
    if (!Converts(job, plan)) {
      copied.emplace_back(EntryReport(job.source))["reason"] = job.reason;
    } else if (conversion.losses.empty()) {
      tensors.push_back(EntryReport(job.source));
    }
  }
  Report files = Report::array();
  for (const PlannedFile& file : plan.files) {
    files.push_back({{"name", file.name}, {"bytes", file.size}});
  }
  return {{"input", args.input},
          {"output", args.output},
          {"scheme", Name(args.scheme)},
          {"dry_run", args.dry_run},
          {"input_bytes", plan.input_bytes()},
          {"output_bytes", plan.output_bytes()},
          {"resumed_bytes", conversion.resumed_bytes},
          {"seconds", conversion.seconds},
          {"tensors", tensors},
          {"copied", copied},
          {"files", files},
          {"left_out", plan.left_out},
          {"warnings", plan.warnings}};
}

void PrintWarnings(const Plan& plan) {
  for (const std::string& warning : plan.warnings) PrintNote(warning);
  if (!plan.left_out.empty()) PrintNote("not copied: " + absl::StrJoin(plan.left_out, ", "));
}

void PrintPlan(const Plan& plan) {
  Table tensors("lllrl");
  tensors.Add({"TENSOR", "DTYPE", "SHAPE", "SIZE", "BECOMES"});
  for (const Job& job : plan.jobs) {
    if (job.action == Job::Action::kCopyFile) continue;
    std::string result = job.action == Job::Action::kCast ? "e4m3" : "bf16";
    if (!Converts(job, plan)) {
      result = absl::StrFormat("%s (%s)", job.copies() ? "a copy" : "rewritten wide", job.reason);
    }
    tensors.Add(EntryCells(job.source, {FormatBytes(job.source.size()), result}));
  }
  tensors.Print();
  std::cout << '\n';
  Table files("lr");
  files.Add({"FILE", "SIZE"});
  for (const PlannedFile& file : plan.files) files.Add({file.name, FormatBytes(file.size)});
  files.Print();
  std::cout << '\n';
}

void PrintTotals(const ConvertArgs& args, const Plan& plan, const Conversion& conversion) {
  const size_t converted =
      std::ranges::count_if(plan.jobs, [&](const Job& job) { return Converts(job, plan); });
  const size_t files = plan.other_files.size();
  std::cout << absl::StrFormat(
      "%s to %s, %s and %s copied\n%s: %s, from %s, %s\n", Count(converted, "weight"),
      args.scheme == Scheme::kBf16 ? "bf16"
                                   : absl::StrFormat("e4m3 (%s scales)", Name(args.scheme)),
      Count(plan.jobs.size() - converted - files, "tensor"), Count(files, "file"),
      Escape(args.output), FormatBytes(plan.output_bytes()), FormatBytes(plan.input_bytes()),
      args.dry_run ? "not written (--dry-run)" : absl::StrFormat("in %.1f s", conversion.seconds));
}

std::string ShellWord(const std::string& text) {
  static const LazyRE2 plain = {R"([\w./@%+=:,-]+)"};
  return RE2::FullMatch(text, *plain)
             ? text
             : absl::StrCat("'", absl::StrReplaceAll(text, {{"'", R"('\'')"}}), "'");
}

}  // namespace

absl::Status RunConvert(const GlobalOptions& global, const ConvertArgs& given) {
  ConvertArgs args = given;
  ABSL_ASSIGN_OR_RETURN(args.input, FindModel(given.input));
  ABSL_ASSIGN_OR_RETURN(const Checkpoint source, Checkpoint::Open(args.input));
  ABSL_ASSIGN_OR_RETURN(const ModelType type, ModelType::Of(source.config, args.model_table));
  if (!args.scheme_is_given) args.scheme = type.default_scheme;
  ABSL_ASSIGN_OR_RETURN(const Plan plan, Plan::Of(source, type, args));
  ABSL_RETURN_IF_ERROR(Staging::CheckOutput(args));
  // Before the work, so that there is time to stop it.
  PrintWarnings(plan);

  Conversion conversion;
  if (!args.dry_run) {
    ABSL_ASSIGN_OR_RETURN(conversion, Convert(global, args, source, plan));
  }
  if (global.json) {
    PrintReport(ConvertReport(args, plan, conversion));
  } else {
    if (args.dry_run) PrintPlan(plan);
    PrintLosses(conversion.losses);
    PrintTotals(args, plan, conversion);
    // They have scrolled away by now.
    PrintWarnings(plan);
  }
  uint64_t nonfinite = 0;
  for (const TensorLoss& tensor : conversion.losses) nonfinite += tensor.loss.nonfinite;
  if (nonfinite > 0) PrintNote("the FP8 weights hold " + Count(nonfinite, "nonfinite value"));
  if (!args.dry_run && !global.json && !args.engines_only) {
    std::cout << Escape(absl::StrCat("to check that it loads: python -m fp8d.check ",
                                     ShellWord(given.input), " ", ShellWord(args.output)))
              << '\n';
  }
  return absl::OkStatus();
}

}  // namespace fp8d::cli
