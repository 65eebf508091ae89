#ifndef FP8D_CLIENT_CLI_TEXT_TEXT_H_
#define FP8D_CLIENT_CLI_TEXT_TEXT_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"

namespace fp8d::cli {

bool IsUtf8(std::string_view text);

// Spells out what could move a terminal's cursor or reorder its text, and bytes that are not UTF-8.
std::string Escape(std::string_view text);

// A user's text for a message: in quotes, and cut short if it is very long.
std::string Quote(std::string_view text);

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

// The enumerator among `values` that has this Name().
template <typename Enum, size_t kCount>
std::optional<Enum> Named(std::string_view name, const std::array<Enum, kCount>& values) {
  for (const Enum value : values) {
    if (Name(value) == name) return value;
  }
  return std::nullopt;
}

// As in "12 B" and "1.5 GiB".
std::string FormatBytes(uint64_t bytes);
// As in "0.25%".
std::string FormatShare(double share);
// As in "31.5 dB", or "exact" for infinity.
std::string FormatSqnr(double decibels);
// As in "1 tensor" and "2 tensors".
std::string Count(uint64_t count, std::string_view noun);

// Both escape `message` and write it to stderr.
void PrintNote(std::string_view message);
void PrintError(std::string_view message);

// Aligned columns for stdout. Every cell is escaped.
class Table {
 public:
  // `alignment` has an 'l' or an 'r' for each column. The first row is usually the heading.
  explicit Table(std::string_view alignment) : alignment_(alignment) {}

  // A row may have fewer cells than there are columns.
  Table& Add(std::vector<std::string> cells);
  void Print() const;

 private:
  std::string alignment_;
  std::vector<std::vector<std::string>> rows_;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_TEXT_TEXT_H_
