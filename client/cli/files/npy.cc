#include "client/cli/files/npy.h"

#include <algorithm>
#include <optional>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/strings/strip.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

constexpr size_t kNpyPreambleBytes = kNpyMagic.size() + 2;
constexpr uint32_t kLongestNpyHeader = 1 << 20;
constexpr size_t kLargestNpyRank = 64;

// Reads the Python literal of a header: {'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }
class NpyHeaderParser {
 public:
  explicit NpyHeaderParser(std::string_view text) : rest_(text) {}

  absl::StatusOr<Entry> Parse() {
    if (!Take("{")) return Expected("{");
    Entry entry;
    bool has_order = false;
    bool has_shape = false;
    while (!Take("}")) {
      const std::optional<std::string_view> key = TakeString();
      if (!key || !Take(":")) return Expected("a key");
      if (key == "descr") {
        ABSL_RETURN_IF_ERROR(TakeType(entry));
      } else if (key == "fortran_order") {
        entry.column_major = Take("True");
        has_order = entry.column_major || Take("False");
      } else if (key == "shape") {
        ABSL_ASSIGN_OR_RETURN(entry.shape, TakeShape());
        has_shape = true;
      } else {
        return Invalid("the header has the unknown key " + Quote(*key));
      }
      Take(",");
    }
    if (entry.type != nullptr && has_order && has_shape) return entry;
    return Invalid("the header lacks descr, fortran_order or shape");
  }

 private:
  absl::Status Expected(std::string_view what) const {
    return Invalid("the header is damaged: expected ", what, " at ", Quote(rest_.substr(0, 16)));
  }

  bool Take(std::string_view token) {
    rest_ = absl::StripLeadingAsciiWhitespace(rest_);
    return absl::ConsumePrefix(&rest_, token);
  }

  std::optional<std::string_view> TakeString() {
    for (const std::string_view quote : {"'", "\""}) {
      if (!Take(quote)) continue;
      const size_t end = rest_.find(quote);
      if (end == std::string_view::npos) break;
      return std::exchange(rest_, rest_.substr(end + 1)).substr(0, end);
    }
    return std::nullopt;
  }

  absl::Status TakeType(Entry& entry) {
    if (Take("[")) return Invalid("a structured array; save one of its fields");
    const std::optional<std::string_view> descr = TakeString();
    if (!descr) return Expected("a dtype");
    const std::string_view code =
        descr->substr(std::min(descr->find_first_not_of("<>|="), descr->size()));
    entry.big_endian = descr->starts_with('>');
    entry.type = ElementType::FromNpy(code);
    if (entry.type != nullptr) return absl::OkStatus();
    if (code.starts_with('O')) {
      return Invalid("an array of Python objects, stored as a pickle; save an array of numbers");
    }
    return Invalid("the dtype ", Quote(*descr), " is not supported",
                   code == "V2" ? " (.npy does not record bfloat16 as such)" : "",
                   "; save it as float32");
  }

  absl::StatusOr<client::Shape> TakeShape() {
    if (!Take("(")) return Expected("a shape");
    client::Shape shape;
    while (!Take(")")) {
      const std::string_view digits = rest_.substr(0, rest_.find_first_not_of("0123456789"));
      if (digits.empty()) return Expected("a dimension");
      if (!absl::SimpleAtoi(digits, &shape.emplace_back())) {
        return Invalid("the dimension " + Quote(digits) + " overflows");
      }
      rest_.remove_prefix(digits.size());
      // Python 2 wrote long integers as 3L.
      Take("L");
      if (!Take(",") && !rest_.starts_with(')')) return Expected("a comma");
    }
    return shape;
  }

  std::string_view rest_;
};

}  // namespace

absl::StatusOr<Contents> ReadNpyHeader(const InputFile& file, std::string name) {
  ABSL_ASSIGN_OR_RETURN(const std::string preamble, file.ReadString(0, kNpyPreambleBytes));
  const int version = static_cast<uint8_t>(preamble[kNpyMagic.size()]);
  if (version < 1 || version > 3) {
    return Invalid(".npy version ", version, " is not supported; versions 1 to 3 are");
  }
  const size_t length_bytes = version == 1 ? 2 : 4;
  uint32_t length = 0;
  ABSL_RETURN_IF_ERROR(file.Read(
      kNpyPreambleBytes, std::as_writable_bytes(std::span(&length, 1)).first(length_bytes)));
  if (length > kLongestNpyHeader) {
    return Invalid("the header is damaged: it claims to take ", length, " bytes");
  }
  const uint64_t text_start = kNpyPreambleBytes + length_bytes;
  ABSL_ASSIGN_OR_RETURN(const std::string text, file.ReadString(text_start, length));
  ABSL_ASSIGN_OR_RETURN(Entry entry, NpyHeaderParser(text).Parse());
  entry.name = std::move(name);
  entry.offset = text_start + length;
  ABSL_ASSIGN_OR_RETURN(const size_t size, client::ByteSize(entry.shape, entry.type->size));
  // More bytes than that are further arrays from repeated saves, which would be lost in silence.
  if (const uint64_t present = file.size() - entry.offset; present != size) {
    return absl::DataLossError(absl::StrCat(
        present < size ? "truncated: " : "holds more than one array: ", Describe(entry), " needs ",
        size, " bytes, but the file has ", present));
  }
  return Contents{.entries = {std::move(entry)}};
}

absl::StatusOr<std::string> LayOutNpy(Contents& contents) {
  if (contents.entries.size() != 1) {
    return Invalid("a .npy file holds one tensor, but there are ", contents.entries.size(),
                   "; write a .safetensors file");
  }
  Entry& entry = contents.entries.front();
  if (entry.type->npy.empty() || entry.shape.size() > kLargestNpyRank) {
    return Invalid("a .npy file cannot hold ", Describe(entry), "; write a .safetensors file");
  }
  std::string text =
      absl::StrCat("{'descr': '<", entry.type->npy, "', 'fortran_order': False, 'shape': (",
                   absl::StrJoin(entry.shape, ", "), entry.shape.size() == 1 ? "," : "", "), }");
  // NumPy aligns the data to 64 bytes, with spaces and a final newline.
  const size_t text_start = kNpyPreambleBytes + 2;
  entry.offset = (text_start + text.size() + 64) / 64 * 64;
  text.resize(entry.offset - text_start, ' ');
  text.back() = '\n';
  const std::string version_and_length = {1, 0, static_cast<char>(text.size() & 0xFF),
                                          static_cast<char>(text.size() >> 8)};
  return absl::StrCat(kNpyMagic, version_and_length, text);
}

}  // namespace fp8d::cli
