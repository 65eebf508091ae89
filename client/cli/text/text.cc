#include "client/cli/text/text.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <initializer_list>
#include <iostream>
#include <optional>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"

namespace fp8d::cli {
namespace {

// Removes one character from `text`, which is not empty; or one byte, if they are not UTF-8.
std::optional<uint32_t> TakeCodePoint(std::string_view& text) {
  const std::string_view start = text;
  text.remove_prefix(1);
  const auto lead = static_cast<uint8_t>(start[0]);
  const size_t length = std::countl_one(lead);
  if (length == 0) return lead;
  if (length == 1 || length > 4 || length > start.size()) return std::nullopt;
  uint32_t code = lead & (0x7FU >> length);
  for (const char next : start.substr(1, length - 1)) {
    if ((next & 0xC0) != 0x80) return std::nullopt;
    code = code << 6 | (next & 0x3F);
  }
  constexpr uint32_t kSmallest[] = {0x80, 0x800, 0x10000};
  if (code < kSmallest[length - 2] || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF)) {
    return std::nullopt;
  }
  text = start.substr(length);
  return code;
}

bool InRanges(uint32_t code, std::initializer_list<std::pair<uint32_t, uint32_t>> ranges) {
  return std::ranges::any_of(
      ranges, [code](const auto& range) { return code >= range.first && code <= range.second; });
}

// Control characters, line separators and the marks that change the direction of text.
bool IsUnsafe(uint32_t code) {
  return InRanges(code, {{0, 0x1F},
                         {0x7F, 0x9F},
                         {0x61C, 0x61C},
                         {0x200B, 0x200F},
                         {0x2028, 0x202E},
                         {0x2066, 0x2069}});
}

// Knows the common combining and double-width ranges; wcwidth() would depend on the locale.
size_t DisplayWidth(std::string_view text) {
  size_t width = 0;
  while (!text.empty()) {
    const uint32_t code = TakeCodePoint(text).value_or(0);
    if (InRanges(code, {{0x300, 0x36F}, {0xFE00, 0xFE0F}})) continue;
    const bool wide =
        InRanges(code, {{0x2E80, 0xA4CF}, {0xAC00, 0xD7A3}, {0xFF01, 0xFF60}, {0x1F300, 0x1FAFF}});
    width += wide ? 2 : 1;
  }
  return width;
}

}  // namespace

bool IsUtf8(std::string_view text) {
  while (!text.empty()) {
    if (!TakeCodePoint(text)) return false;
  }
  return true;
}

std::string Escape(std::string_view text) {
  std::string escaped;
  while (!text.empty()) {
    const std::string_view before = text;
    const std::optional<uint32_t> code = TakeCodePoint(text);
    if (code && !IsUnsafe(*code)) {
      escaped += before.substr(0, before.size() - text.size());
    } else if (code && *code >= 0x80) {
      absl::StrAppendFormat(&escaped, "\\u%04x", *code);
    } else {
      absl::StrAppendFormat(&escaped, "\\x%02x", static_cast<uint8_t>(before[0]));
    }
  }
  return escaped;
}

std::string Quote(std::string_view text) {
  constexpr size_t kLongest = 200;
  return absl::StrCat("\"", text.substr(0, kLongest), text.size() > kLongest ? "..." : "", "\"");
}

std::string FormatBytes(uint64_t bytes) {
  if (bytes < 1024) return absl::StrCat(bytes, " B");
  const int power = (static_cast<int>(std::bit_width(bytes)) - 1) / 10;
  return absl::StrFormat("%.1f %ciB", std::ldexp(static_cast<double>(bytes), -10 * power),
                         "KMGTPE"[power - 1]);
}

std::string FormatShare(double share) {
  if (share == 0) return "0";
  return share < 1e-5 ? "<0.001%" : absl::StrFormat("%.3f%%", share * 100);
}

std::string FormatSqnr(double decibels) {
  return std::isinf(decibels) && decibels > 0 ? "exact" : absl::StrFormat("%.1f dB", decibels);
}

std::string Count(uint64_t count, std::string_view noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

void PrintNote(std::string_view message) { std::cerr << "note: " << Escape(message) << '\n'; }

void PrintError(std::string_view message) { std::cerr << "fp8ctl: " << Escape(message) << '\n'; }

Table& Table::Add(std::vector<std::string> cells) {
  for (std::string& cell : cells) cell = Escape(cell);
  rows_.push_back(std::move(cells));
  return *this;
}

void Table::Print() const {
  // One very long cell pushes out its own row, and not all the others.
  constexpr size_t kWidestColumn = 100;
  std::vector<size_t> widths(alignment_.size());
  for (const auto& row : rows_) {
    for (size_t i = 0; i < row.size(); ++i) {
      widths[i] = std::max(widths[i], std::min(DisplayWidth(row[i]), kWidestColumn));
    }
  }
  for (const auto& row : rows_) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) {
      const std::string padding(widths[i] - std::min(widths[i], DisplayWidth(row[i])), ' ');
      absl::StrAppend(&line, alignment_[i] == 'r' ? padding + row[i] : row[i] + padding, "  ");
    }
    std::cout << absl::StripTrailingAsciiWhitespace(line) << '\n';
  }
}

}  // namespace fp8d::cli
