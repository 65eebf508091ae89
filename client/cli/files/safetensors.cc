#include "client/cli/files/safetensors.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "client/cli/files/json.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr size_t kLengthBytes = sizeof(uint64_t);
// The limit of the format's reference implementation.
constexpr uint64_t kLongestHeader = 100'000'000;

absl::Status CheckHeaderLength(uint64_t length) {
  if (length <= kLongestHeader) return absl::OkStatus();
  return Invalid("a header of ", length, " bytes is over the safetensors limit of ",
                 kLongestHeader);
}

absl::StatusOr<std::vector<int64_t>> CountsField(const Json& object, const char* key) {
  const auto is_count = [](const Json& value) {
    return value.is_number_unsigned() &&
           value.get<uint64_t>() <= uint64_t{std::numeric_limits<int64_t>::max()};
  };
  const auto field = object.find(key);
  if (field == object.end() || !field->is_array()) {
    return Invalid(Quote(key), " is missing or not a list");
  }
  if (!std::all_of(field->begin(), field->end(), is_count)) {
    return Invalid(Quote(key), " has a value that is negative, overflows or is not a whole number");
  }
  return field->get<std::vector<int64_t>>();
}

absl::StatusOr<Entry> ParseEntry(const std::string& name, const Json& json, uint64_t data_start,
                                 uint64_t file_size) {
  ABSL_ASSIGN_OR_RETURN(const std::string code, StringField(json, "dtype"));
  Entry entry{.name = name, .type = ElementType::FromSafetensors(code)};
  if (code == "F4" || code.starts_with("F6_")) {
    return Invalid("already quantized, to ", Quote(code));
  }
  if (entry.type == nullptr) return Invalid("unknown dtype " + Quote(code));
  ABSL_ASSIGN_OR_RETURN(entry.shape, CountsField(json, "shape"));
  ABSL_ASSIGN_OR_RETURN(const size_t size, client::ByteSize(entry.shape, entry.type->size));
  ABSL_ASSIGN_OR_RETURN(const std::vector<int64_t> range, CountsField(json, "data_offsets"));
  if (range.size() != 2 || range[0] > range[1]) {
    return Invalid("\"data_offsets\" is not [begin, end]");
  }
  if (std::cmp_not_equal(range[1] - range[0], size)) {
    return Invalid(range[1] - range[0], " bytes given, but ", Describe(entry), " needs ", size);
  }
  entry.offset = data_start + range[0];
  if (entry.offset + size > file_size) {
    return absl::DataLossError(absl::StrCat("ends at byte ", entry.offset + size,
                                            ", but the file is truncated at ", file_size));
  }
  return entry;
}

absl::StatusOr<Metadata> ParseMetadata(const Json& json) {
  Metadata metadata;
  if (json.is_null()) return metadata;
  if (!json.is_object()) return Invalid("the metadata is not a JSON object");
  for (const auto& [key, value] : json.items()) {
    if (!value.is_string()) {
      return Invalid("the metadata's " + Quote(key) + " is not a string");
    }
    metadata[key] = value.get<std::string>();
  }
  return metadata;
}

absl::Status CheckNoOverlap(const std::vector<Entry>& sorted) {
  const Entry* previous = nullptr;
  for (const Entry& entry : sorted) {
    if (entry.size() == 0) continue;
    if (previous != nullptr && previous->offset + previous->size() > entry.offset) {
      return Invalid("the bytes of tensors ", Quote(previous->name), " and ", Quote(entry.name),
                     " overlap");
    }
    previous = &entry;
  }
  return absl::OkStatus();
}

}  // namespace

bool LooksLikeSafetensors(std::string_view start) {
  // No header is 4 GiB long, so the upper half of its length is zero. That rules out text.
  return start.size() > kLengthBytes && start.substr(4, 4) == std::string(4, '\0') &&
         absl::StripLeadingAsciiWhitespace(start.substr(kLengthBytes)).starts_with('{');
}

absl::StatusOr<Contents> ReadSafetensorsHeader(const InputFile& file) {
  uint64_t length = 0;
  ABSL_RETURN_IF_ERROR(file.Read(0, std::as_writable_bytes(std::span(&length, 1))));
  ABSL_RETURN_IF_ERROR(CheckHeaderLength(length));
  ABSL_ASSIGN_OR_RETURN(const std::string text, file.ReadString(kLengthBytes, length),
                        _ << "its header takes " << length);
  ABSL_ASSIGN_OR_RETURN(const Json header, ParseJsonObject(text), _.SetPrepend() << "header: ");

  Contents contents;
  for (const auto& [name, json] : header.items()) {
    if (name == kMetadataKey) {
      ABSL_ASSIGN_OR_RETURN(contents.metadata, ParseMetadata(json));
    } else {
      ABSL_ASSIGN_OR_RETURN(contents.entries.emplace_back(),
                            ParseEntry(name, json, kLengthBytes + length, file.size()),
                            _.SetPrepend() << "tensor " << Quote(name) << ": ");
    }
  }
  std::ranges::stable_sort(contents.entries, {}, &Entry::offset);
  ABSL_RETURN_IF_ERROR(CheckNoOverlap(contents.entries));
  return contents;
}

absl::StatusOr<std::string> LayOutSafetensors(Contents& contents) {
  Json header = Json::object();
  if (!contents.metadata.empty()) header[kMetadataKey] = contents.metadata;
  // The format allows no gaps, so alignment comes from putting the widest types first.
  uint64_t end = 0;
  for (const size_t element_size : {8, 4, 2, 1}) {
    for (Entry& entry : contents.entries) {
      if (entry.type->size != element_size) continue;
      entry.offset = std::exchange(end, end + entry.size());
      header[entry.name] = {{"dtype", entry.type->safetensors},
                            {"shape", entry.shape},
                            {"data_offsets", {entry.offset, end}}};
    }
  }
  std::string bytes = std::string(kLengthBytes, '\0') + header.dump();
  bytes.resize((bytes.size() + 7) / 8 * 8, ' ');
  const uint64_t length = bytes.size() - kLengthBytes;
  ABSL_RETURN_IF_ERROR(CheckHeaderLength(length));
  std::memcpy(bytes.data(), &length, kLengthBytes);
  for (Entry& entry : contents.entries) entry.offset += bytes.size();
  return bytes;
}

}  // namespace fp8d::cli
