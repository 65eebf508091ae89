#include "client/cli/text/text.h"

#include <gtest/gtest.h>

namespace fp8d::cli {
namespace {

TEST(TextTest, EscapesWhatCouldActOnATerminal) {
  EXPECT_EQ(Escape("poids.é.权重"), "poids.é.权重");
  EXPECT_EQ(Escape("a\x1B[2J\n\x7F"), "a\\x1b[2J\\x0a\\x7f");
  EXPECT_EQ(Escape("\u009B \u2028"), "\\u009b \\u2028");
  // An overlong form, a surrogate, and a character that is cut short.
  EXPECT_EQ(Escape("\xC0\x9B \xED\xA0\x80 \xE6\x9D"), "\\xc0\\x9b \\xed\\xa0\\x80 \\xe6\\x9d");
}

TEST(TextTest, AlignsWideCharacters) {
  testing::internal::CaptureStdout();
  Table("lr").Add({"权重", "1"}).Add({"w", "100"}).Add({"x"}).Print();
  EXPECT_EQ(testing::internal::GetCapturedStdout(), "权重    1\nw     100\nx\n");
}

TEST(TextTest, FormatsSizes) {
  EXPECT_EQ(FormatBytes(1023), "1023 B");
  EXPECT_EQ(FormatBytes(1536), "1.5 KiB");
  EXPECT_EQ(FormatBytes(UINT64_MAX), "16.0 EiB");
}

}  // namespace
}  // namespace fp8d::cli
