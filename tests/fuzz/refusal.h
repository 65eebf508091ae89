#ifndef FP8D_TESTS_FUZZ_REFUSAL_H_
#define FP8D_TESTS_FUZZ_REFUSAL_H_

#include <string>

#include "absl/log/check.h"
#include "absl/status/status.h"
#include "client/cli/text/text.h"

namespace fp8d::fuzz {

// Whether `status` is OK. An error must blame the file, in words that are safe on a terminal.
inline bool Passes(const absl::Status& status) {
  if (status.ok()) return true;
  CHECK(!absl::IsInternal(status) && !absl::IsUnknown(status) && !status.message().empty())
      << status;
  const std::string shown = cli::Escape(status.message());
  CHECK(cli::IsUtf8(shown) && shown.find('\x1B') == std::string::npos) << status;
  return false;
}

}  // namespace fp8d::fuzz

#endif  // FP8D_TESTS_FUZZ_REFUSAL_H_
