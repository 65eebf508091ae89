#include "client/cli/convert/plan.h"

#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/convert/selection.h"
#include "client/cli/files/safetensors.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

int64_t RowAlignment(const Job& job, Scheme scheme) {
  return job.action == Job::Action::kCast && scheme == Scheme::kBlock ? kBlockSide : 1;
}

absl::StatusOr<Job> PlanJob(Choice choice, const ModelType& type, const ConvertArgs& args) {
  Job job{
      .action = Job::Action::kCast, .source = std::move(choice.weight), .reason = choice.reason};
  if (choice.is_cast()) {
    if (!args.separate_scales) job.group = type.Joined(ModuleOf(job.source.name));
    if (job.group.empty()) job.group = job.source.name;
  } else {
    job.action = job.source.plain() != nullptr ? Job::Action::kCopy : Job::Action::kRewrite;
  }
  if (!job.copies()) {
    ABSL_RETURN_IF_ERROR(job.source.CheckRowsFit(RowAlignment(job, args.scheme)));
  }
  return job;
}

Entry ScaleEntry(const Entry& weight, Scheme scheme) {
  const ScaleGrid grid(weight.shape, GroupingOf(scheme));
  // SGLang can join tensor scales only if they have no dimensions.
  return {.name = absl::StrCat(weight.name, ScaleSuffix(scheme)),
          .type = ScaleType(scheme, *weight.type->dtype),
          .shape = scheme == Scheme::kTensor ? client::Shape{}
                                             : client::Shape{grid.down(), grid.across()}};
}

// Each scale goes into its weight's shard. Returns the shard's tensors.
absl::StatusOr<std::vector<Entry>> AddShardFile(const Shard& shard, std::vector<Job> jobs,
                                                Plan& plan) {
  Contents contents{.metadata = shard.metadata};
  // Older releases of transformers refuse a shard without it.
  contents.metadata.emplace("format", "pt");
  contents.metadata.erase("_quantization_metadata");
  for (const Job& job : jobs) {
    Entry& entry =
        contents.entries.emplace_back(job.source.name, job.source.type, job.source.shape);
    if (job.action != Job::Action::kCast) continue;
    entry.type = ElementType::Of(client::DType::kE4M3);
    contents.entries.push_back(ScaleEntry(job.source, plan.scheme));
  }
  if (contents.entries.empty()) return contents.entries;
  ABSL_ASSIGN_OR_RETURN(const std::string header, LayOutSafetensors(contents),
                        _.SetPrepend() << shard.name << ": ");
  auto entry = contents.entries.begin();
  for (Job& job : jobs) {
    job.file = plan.files.size();
    job.offset = entry++->offset;
    if (job.action == Job::Action::kCast) job.scale_offset = entry++->offset;
    plan.jobs.push_back(std::move(job));
  }
  PlannedFile& file = plan.files.emplace_back(shard.name, header, header.size());
  for (const Entry& written : contents.entries) file.size += written.size();
  return contents.entries;
}

void AddJsonFile(const char* name, const Json& json, Plan& plan) {
  const std::string text = DumpConfig(json);
  plan.files.push_back({name, text, text.size()});
}

}  // namespace

absl::StatusOr<Plan> Plan::Of(const Checkpoint& source, const ModelType& type,
                              const ConvertArgs& args) {
  if (!source.misplaced.empty()) {
    return Invalid(source.directory, ": ", source.misplaced[0], "; download the model again");
  }
  ABSL_ASSIGN_OR_RETURN(Selection selection, Selection::Of(source, type, args));
  std::vector<std::vector<Job>> jobs(source.shards.size());
  std::set<std::string> names;
  for (Choice& choice : selection.tensors) {
    const std::string& name = choice.weight.name;
    if (!names.insert(name).second) {
      return absl::AlreadyExistsError(
          absl::StrCat(source.directory, ": holds tensor ", Quote(name),
                       " both alone and in a stack; remove the stale one"));
    }
    std::vector<Job>& shard = jobs[choice.weight.shard];
    ABSL_ASSIGN_OR_RETURN(shard.emplace_back(), PlanJob(std::move(choice), type, args));
  }
  Plan plan;
  plan.scheme = args.scheme;
  plan.warnings = std::move(selection.warnings);
  ABSL_ASSIGN_OR_RETURN(OtherFiles others, source.ListOtherFiles());
  plan.left_out = std::move(others.left_out);
  plan.other_files = std::move(others.to_copy);
  for (const Stored& file : plan.other_files) {
    plan.jobs.push_back({Job::Action::kCopyFile, Weight::Of(file), plan.files.size()});
    plan.files.push_back({file.name, "", file.size()});
  }

  Json index = source.index;
  Json& weight_map = index["weight_map"] = Json::object();
  uint64_t total_size = 0;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Shard& shard = source.shards[i];
    ABSL_ASSIGN_OR_RETURN(const std::vector<Entry> entries,
                          AddShardFile(shard, std::move(jobs[i]), plan));
    for (const Entry& entry : entries) {
      weight_map[entry.name] = shard.name;
      total_size += entry.size();
    }
  }
  if (!source.index.is_null() || source.shards[0].name != kSingleShardName) {
    if (!index["metadata"].is_object()) index["metadata"] = Json::object();
    index["metadata"]["total_size"] = total_size;
    AddJsonFile(kIndexName, index, plan);
  }
  Json config = source.config;
  EraseQuantization(config);
  if (args.scheme == Scheme::kMxfp8) DeclareBf16(config);
  if (!selection.settings.is_null()) config[kQuantizationKey] = std::move(selection.settings);
  AddJsonFile(kConfigName, config, plan);
  return plan;
}

std::vector<Piece> Plan::Pieces() const {
  std::vector<Piece> pieces;
  for (size_t i = 0; i < jobs.size(); ++i) {
    const Weight& source = jobs[i].source;
    const uint64_t unit = jobs[i].copies() ? 1 : source.row_bytes();
    for (const Range range :
         Cut(static_cast<int64_t>(source.size() / unit), unit, RowAlignment(jobs[i], scheme))) {
      pieces.push_back({i, range, range.size() * unit});
    }
  }
  return pieces;
}

uint64_t Plan::input_bytes() const {
  uint64_t bytes = 0;
  for (const Job& job : jobs) bytes += job.source.size();
  return bytes;
}

uint64_t Plan::output_bytes() const {
  uint64_t bytes = 0;
  for (const PlannedFile& file : files) bytes += file.size;
  return bytes;
}

}  // namespace fp8d::cli
