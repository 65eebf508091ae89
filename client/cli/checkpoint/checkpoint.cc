#include "client/cli/checkpoint/checkpoint.h"

#include <re2/re2.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <set>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/files/tensor_file.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

namespace fs = std::filesystem;

constexpr uint64_t kLargestJsonFile = uint64_t{100} << 20;
constexpr char kDiffusers[] = "a diffusers model, and diffusers reads none of these FP8 layouts";

bool Exists(const std::string& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

absl::Status At(std::string_view path, std::string_view cause) {
  return Invalid(path, ": ", cause);
}

absl::StatusOr<std::unique_ptr<InputFile>> OpenMember(const std::string& path) {
  std::error_code error;
  if (fs::is_symlink(path, error) && !fs::exists(path, error)) {
    return At(path, "a link to a file that is gone; download the model again");
  }
  if (fs::is_directory(path, error)) return At(path, "a directory, where a file should be");
  ABSL_ASSIGN_OR_RETURN(auto file, InputFile::Open(path), _.SetPrepend() << path << ": ");
  if (file->ReadString(0, kLfsSignature.size()).value_or("") == kLfsSignature) {
    return At(path, kLfsPointer);
  }
  return file;
}

absl::StatusOr<std::set<std::string>> ListNames(const std::string& directory) {
  std::set<std::string> names;
  std::error_code error;
  for (fs::directory_iterator it(directory, error), end; it != end; it.increment(error)) {
    names.insert(it->path().filename());
  }
  if (error) return At(directory, "cannot list: " + error.message());
  return names;
}

bool IsPickleName(std::string_view name) {
  return std::ranges::any_of(std::array{".bin", ".pt", ".pth", ".ckpt"},
                             [&](const char* suffix) { return name.ends_with(suffix); });
}

absl::StatusOr<std::set<std::string>> IndexedShards(const Checkpoint& checkpoint) {
  const std::string path = checkpoint.PathOf(kIndexName);
  const Json& map = Field(checkpoint.index, "weight_map");
  if (!map.is_object() || map.empty()) return At(path, "\"weight_map\" is missing or empty");
  std::set<std::string> names;
  for (auto entry = map.begin(); entry != map.end(); ++entry) {
    if (!entry->is_string()) return At(path, "the file of " + Quote(entry.key()) + " is no string");
    const auto& written = entry->get_ref<const std::string&>();
    const std::string name = fs::path(written).lexically_normal();
    if (name.starts_with('/') || name.starts_with("../")) {
      return At(path, Quote(written) + " is outside the directory; put the shard beside the index");
    }
    if (!name.ends_with(".safetensors") || name.find('\0') != std::string::npos ||
        name.starts_with(kUnfinishedName)) {
      return At(path, Quote(written) + " is not the name of a .safetensors file");
    }
    names.insert(name);
  }
  if (!names.contains(kSingleShardName) && Exists(checkpoint.PathOf(kSingleShardName))) {
    return At(path,
              "does not name the model.safetensors beside it, and loaders differ in which "
              "they take; remove the stale one");
  }
  return names;
}

absl::StatusOr<std::set<std::string>> UnindexedShards(const std::string& directory) {
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> files, ListNames(directory));
  if (files.contains(kSingleShardName)) return std::set<std::string>{kSingleShardName};
  std::set<std::string> names;
  for (const std::string& name : files) {
    // macOS leaves a "._" file beside each file that it copies.
    if (name.ends_with(".safetensors") && !name.starts_with('.')) names.insert(name);
  }
  if (names.empty()) {
    const auto pickle = std::ranges::find_if(files, IsPickleName);
    if (pickle == files.end()) return At(directory, "holds no .safetensors file");
    return At(directory, "has its weights in a pickle, " + Quote(*pickle) +
                             ", which is never loaded; save the model as safetensors");
  }
  for (const std::string& name : names) {
    if (!IsUtf8(name)) return At(directory, Quote(name) + " is not UTF-8; rename it");
    const std::string_view stem = absl::StripSuffix(name, ".safetensors");
    const size_t of = stem.rfind("-of-");
    if (size_t count = 0; of != std::string_view::npos &&
                          absl::SimpleAtoi(stem.substr(of + 4), &count) && count != names.size()) {
      return At(directory,
                absl::StrCat("has no index and ", Count(names.size(), "shard"), ", but ",
                             Quote(name), " is one of ", count, "; finish the download"));
    }
  }
  return names;
}

absl::Status AddShard(const std::string& name, Checkpoint& checkpoint) {
  const std::string path = checkpoint.PathOf(name);
  if (!Exists(path)) return At(path, "in the index, but missing; finish the download");
  ABSL_ASSIGN_OR_RETURN(const auto file, OpenMember(path));
  ABSL_ASSIGN_OR_RETURN(Contents contents, ReadSafetensors(*file), _.SetPrepend() << path << ": ");
  Shard& shard = checkpoint.shards.emplace_back(name, std::move(contents.metadata));
  for (const Entry& entry : contents.entries) {
    const auto [place, added] = checkpoint.tensors.emplace(entry.name, Stored{{entry}, path});
    if (!added) {
      return At(path, absl::StrCat("tensor ", Quote(entry.name), " is also in ", place->second.path,
                                   "; remove the stale shard"));
    }
    shard.tensors.push_back(&place->second);
  }
  return absl::OkStatus();
}

void CompareWithIndex(Checkpoint& checkpoint) {
  const Json& map = Field(checkpoint.index, "weight_map");
  for (auto entry = map.begin(); entry != map.end(); ++entry) {
    const std::string shard = fs::path(entry->get<std::string>()).lexically_normal();
    const Stored* tensor = checkpoint.Find(entry.key());
    if (tensor != nullptr && tensor->path == checkpoint.PathOf(shard)) continue;
    checkpoint.misplaced.push_back(absl::StrCat("the index puts tensor ", Quote(entry.key()),
                                                " in ", Quote(shard), ", which lacks it"));
  }
  for (const auto& [name, tensor] : checkpoint.tensors) {
    if (!map.contains(name))
      checkpoint.unindexed.push_back("the index lacks tensor " + Quote(name));
  }
}

// The next three tell which of the files beside a model's shards must not follow it into FP8. In
// doubt they are false, since a file that is not copied may be a part of the model, such as a
// pooling head, an adapter or a table of speakers.

// The same weights in another format, their index, or their optimizer's state.
bool IsCopyOfWeights(std::string_view file) {
  // Other folders hold other parts of the model, under the same names.
  static const LazyRE2 pattern = {
      R"(((original|metal|openvino)/)?)"
      R"(((pytorch_|tf_|flax_|rust_|openvino_)?model|consolidated|optimizer)([-.][^/]*)?)"
      R"(\.(safetensors|bin|pt|pth|ckpt|h5|msgpack|ot)(\.index(\.\w+)?\.json)?)"
      R"(|(onnx/.*|(\w+_)?model[^/]*)\.onnx([._]data\w*)?)"
      R"(|.*\.(gguf|tflite))"};
  return RE2::FullMatch(file, *pattern);
}

// Whether it describes the quantization of the weights beside it, as some engines read it.
bool IsQuantizerFile(std::string_view file) {
  return file == "hf_quant_config.json" || file == "quantize_config.json" ||
         file == "quantization_config.json" || file == "recipe.yaml";
}

// The model at an earlier step of its training.
bool IsTrainingSnapshot(std::string_view folder) {
  static const LazyRE2 pattern = {R"((.*/)?(checkpoint-|global_step)\d+)"};
  return RE2::FullMatch(folder, *pattern);
}

absl::Status AddOtherFiles(const Checkpoint& checkpoint, const std::string& folder,
                           OtherFiles& files) {
  ABSL_ASSIGN_OR_RETURN(const auto entries, ListNames(checkpoint.PathOf(folder)));
  for (const std::string& entry : entries) {
    const std::string name = folder + entry;
    const std::string path = checkpoint.PathOf(name);
    if (name == kConfigName || name == kIndexName ||
        std::ranges::count(checkpoint.shards, name, &Shard::name) > 0) {
      continue;
    }
    std::error_code error;
    const bool is_folder = fs::is_directory(path, error);
    // Mistral's params.json describes its consolidated weights, which sort before it, and vLLM may
    // prefer it to config.json.
    const bool is_orphan =
        entry == "params.json" && std::ranges::any_of(files.left_out, [&](const auto& other) {
          return other.starts_with(folder + "consolidated");
        });
    if (is_folder ? fs::is_symlink(path, error) || IsTrainingSnapshot(name)
                  : is_orphan || IsCopyOfWeights(name) ||
                        (IsQuantizerFile(name) && checkpoint.HasFp8())) {
      files.left_out.push_back(name);
    } else if (!is_folder) {
      ABSL_ASSIGN_OR_RETURN(const auto file, OpenMember(path));
      const client::Shape shape = {static_cast<int64_t>(file->size())};
      files.to_copy.push_back({{{name, ElementType::FromName("uint8"), shape}}, path});
    } else if (!entry.starts_with('.')) {
      ABSL_RETURN_IF_ERROR(AddOtherFiles(checkpoint, name + "/", files));
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<Json> ReadJsonFile(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(const auto file, OpenMember(path));
  if (file->size() > kLargestJsonFile) {
    return At(path, "over the limit of " + FormatBytes(kLargestJsonFile) + " for a JSON file");
  }
  absl::StatusOr<std::string> text = file->ReadString(0, file->size());
  if (!text.ok()) return At(path, text.status().message());
  if (text->starts_with("\xFF\xFE") || text->starts_with("\xFE\xFF")) {
    return At(path, "UTF-16, which no loader reads; save it as UTF-8");
  }
  absl::StatusOr<Json> json = ParseConfig(*text);
  return json.ok() ? std::move(json) : At(path, json.status().message());
}

absl::StatusOr<Checkpoint> Checkpoint::Open(const std::string& directory) {
  Checkpoint checkpoint;
  checkpoint.directory = directory;
  if (std::error_code error; !fs::is_directory(directory, error)) {
    return At(directory, error ? error.message() + "; name the directory of a downloaded model"
                               : "not a directory; name the one that holds config.json");
  }
  if (!Exists(checkpoint.PathOf(kConfigName))) {
    if (Exists(checkpoint.PathOf(kUnfinishedName))) {
      return At(directory, "an unfinished conversion; run the same `fp8ctl convert` again");
    }
    constexpr std::pair<const char*, const char*> kOthers[] = {
        {"snapshots",
         "a Hugging Face cache entry; give the model's name, or a directory in snapshots/"},
        {"adapter_config.json", "a PEFT adapter; convert its base model, or the merged model"},
        {"model_index.json", kDiffusers}};
    for (const auto& [file, cause] : kOthers) {
      if (Exists(checkpoint.PathOf(file))) return At(directory, cause);
    }
    return At(directory, "has no config.json, so no loader could be told of its scales");
  }
  ABSL_ASSIGN_OR_RETURN(checkpoint.config, ReadJsonFile(checkpoint.PathOf(kConfigName)));
  if (checkpoint.config.contains("_diffusers_version")) return At(directory, kDiffusers);
  const bool indexed = Exists(checkpoint.PathOf(kIndexName));
  if (indexed) {
    ABSL_ASSIGN_OR_RETURN(checkpoint.index, ReadJsonFile(checkpoint.PathOf(kIndexName)));
  }
  ABSL_ASSIGN_OR_RETURN(const std::set<std::string> names,
                        indexed ? IndexedShards(checkpoint) : UnindexedShards(directory));
  for (const std::string& name : names) ABSL_RETURN_IF_ERROR(AddShard(name, checkpoint));
  if (indexed) CompareWithIndex(checkpoint);
  return checkpoint;
}

std::string Checkpoint::PathOf(std::string_view name) const { return fs::path(directory) / name; }

bool Checkpoint::HasFile(std::string_view name) const {
  std::error_code error;
  return fs::is_regular_file(PathOf(name), error);
}

const Stored* Checkpoint::Find(std::string_view name) const {
  const auto found = tensors.find(name);
  return found == tensors.end() ? nullptr : &found->second;
}

bool Checkpoint::HasFp8() const {
  return std::ranges::any_of(tensors, [](const auto& tensor) { return IsPayload(tensor.second); });
}

absl::StatusOr<OtherFiles> Checkpoint::ListOtherFiles() const {
  OtherFiles files;
  ABSL_RETURN_IF_ERROR(AddOtherFiles(*this, "", files));
  return files;
}

}  // namespace fp8d::cli
