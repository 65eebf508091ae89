// An input is a model's directory. If fp8ctl would convert it, the result must open and pass the
// audit. The result's config is then replaced or damaged, as another tool's might be.

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/audit.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/convert/journal.h"
#include "client/cli/convert/plan.h"
#include "client/cli/files/safetensors.h"
#include "tests/fuzz/file_maker.h"
#include "tests/fuzz/refusal.h"
#include "tests/fuzz/targets.h"
#include "tests/fuzz/vandal.h"

namespace fp8d::fuzz {
namespace {

// In memory where that is possible, since every input writes several files.
class Folder {
 public:
  Folder() {
    if (mkdtemp(path_.data()) != nullptr) return;
    path_ = std::filesystem::temp_directory_path() / "fp8d-fuzz-XXXXXX";
    PCHECK(mkdtemp(path_.data()) != nullptr);
  }
  ~Folder() {
    std::error_code ignored;
    std::filesystem::remove_all(path_, ignored);
  }

  // Zeros follow `start`, up to `size`.
  void Write(const std::string& name, const std::string& start, uint64_t size = 0) const {
    const std::filesystem::path path = std::filesystem::path(path_) / name;
    CHECK(std::ofstream(path) << start);
    if (size > start.size()) std::filesystem::resize_file(path, size);
  }

  absl::StatusOr<cli::Checkpoint> Open() const { return cli::Checkpoint::Open(path_); }

 private:
  std::string path_ = "/dev/shm/fp8d-fuzz-XXXXXX";
};

std::string SometimesDamaged(Choices& choices, std::string text) {
  if (choices.OneIn(4)) DamageHeader(choices, text);
  return text;
}

void WriteModel(Choices& choices, const Folder& folder) {
  cli::Contents contents;
  cli::Json index;
  for (const char* name :
       {"layers.0.self_attn.q_proj.weight", "layers.0.self_attn.k_proj.weight", "wte.weight",
        "layers.0.mlp.experts.1.up_proj.weight", "layers.0.mlp.experts.gate_up_proj",
        "layers.0.mlp.experts.down_proj", "score.weight", "layers.0.mlp.gate.weight",
        "layers.0.mlp.gate_proj.weight", "a.visual.0.q_proj.weight"}) {
    if (!contents.entries.empty() && !choices.OneIn(3)) continue;
    cli::Entry& entry = contents.entries.emplace_back(
        name, cli::ElementType::FromName(choices.Among({"bf16", "fp16", "fp32", "fp64", "int8"})));
    for (int rank = choices.Among({2, 2, 2, 2, 3, 1}); rank > 0; --rank) {
      entry.shape.push_back(choices.Among({2, 1, 4, 5, 32, 128, 129, 0}));
    }
    index["weight_map"][name] = cli::kSingleShardName;
  }
  std::string header = cli::LayOutSafetensors(contents).value();
  uint64_t size = header.size();
  for (const cli::Entry& entry : contents.entries) size += entry.size();
  folder.Write(cli::kSingleShardName, SometimesDamaged(choices, header), size);
  if (choices.OneIn(2)) folder.Write(cli::kIndexName, SometimesDamaged(choices, index.dump()));
  folder.Write(cli::kConfigName, SometimesDamaged(choices, R"({"model_type": "qwen3_moe", "a": NaN,
      "vocab_size": 5, "tie_word_embeddings": true, "text_config": {"num_key_value_heads": 2}})"));
}

std::string ForeignConfig(Choices& choices) {
  const char* settings = choices.Among(
      {R"({"quant_method": "fp8", "activation_scheme": "static", "ignored_layers": ["*_proj"]})",
       R"({"quant_method": "fp8", "weight_block_size": [128, 128], "ignore": ["re:.*w1"]})",
       R"({"quant_method": "compressed-tensors", "config_groups": {"a": {"targets": ["Linear"],
           "weights": {"strategy": "group", "group_size": 256}, "input_activations": {}}}})",
       R"({"quant_method": "other"})"});
  std::string config = absl::StrCat("{\"", cli::kQuantizationKey, "\": ", settings, "}");
  DamageHeader(choices, config);
  return config;
}

absl::StatusOr<cli::Plan> PlanOf(const cli::Checkpoint& source, const cli::ConvertArgs& args) {
  return cli::Plan::Of(source, cli::ModelType::Of(source.config).value(), args);
}

// What `verify` and `--scheme bf16` read of it. Returns the audit's problems.
std::vector<std::string> ReadConverted(const cli::Checkpoint& source,
                                       const cli::Checkpoint& converted) {
  const cli::Audit audit = cli::Audit::Of(source, converted).value();
  for (const auto& [original, copy, scales] : audit.pairs) {
    if (!scales) continue;
    const cli::Range last = {copy->rows() - 1, copy->rows()};
    const std::vector<float> table = scales->Read(last).value();
    const client::Tensor wide = original.ReadRows(last).value();
    const client::Tensor narrow = copy->ReadRows(last).value();
    cli::Compare(cli::RowOf(wide, 0),
                 scales->grid.Apply(cli::RowOf(narrow, 0), last.begin, table, last.begin));
  }
  Passes(PlanOf(converted, {.scheme = cli::Scheme::kBf16}).status());
  return audit.problems;
}

// A damaged journal may lose entries, but invents none.
void ReadJournal(Choices& choices) {
  const cli::FinishedPieces written = {{0, {.flushed = 1}}, {7, {.flushed = 8}}};
  std::string journal = "pieces\n" + cli::JournalEntries(written);
  DamageBytes(choices, journal);
  for (const auto& [piece, loss] :
       cli::ParseJournal(journal, "pieces\n").value_or(cli::FinishedPieces())) {
    CHECK(written.contains(piece) && loss.flushed == piece + 1);
  }
}

}  // namespace

bool FuzzCheckpoints(Choices choices) {
  const cli::ConvertArgs args = {
      .scheme = choices.Among(
          {cli::Scheme::kBlock, cli::Scheme::kChannel, cli::Scheme::kTensor, cli::Scheme::kMxfp8}),
      .tensor_parallel = choices.Among({1, 2})};
  const bool foreign = choices.OneIn(2);
  const Folder input;
  WriteModel(choices, input);
  ReadJournal(choices);
  const absl::StatusOr<cli::Checkpoint> source = input.Open();
  if (!Passes(source.status())) return false;
  const absl::StatusOr<cli::Plan> plan = PlanOf(*source, args);
  if (!Passes(plan.status())) return false;
  uint64_t covered = 0;
  for (const cli::Piece& piece : plan->Pieces()) covered += piece.bytes;
  CHECK_EQ(covered, plan->input_bytes());

  const Folder output;
  for (const cli::PlannedFile& file : plan->files) output.Write(file.name, file.start, file.size);
  if (foreign) output.Write(cli::kConfigName, ForeignConfig(choices));
  const absl::StatusOr<cli::Checkpoint> converted = output.Open();
  if (foreign && !Passes(converted.status())) return true;
  CHECK_OK(converted);
  const std::vector<std::string> problems = ReadConverted(*source, *converted);
  CHECK(foreign || problems.empty()) << problems.front();
  return true;
}

}  // namespace fp8d::fuzz
