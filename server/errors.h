#ifndef FP8D_SERVER_ERRORS_H_
#define FP8D_SERVER_ERRORS_H_

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/status_macros.h"
#include "absl/strings/cord.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"

namespace fp8d {

// The status payload that goes to the client as the trailer of this name.
inline constexpr std::string_view kReasonKey = "fp8d-reason";

// A user's text, made safe and short enough for a log or a status message.
inline std::string Quote(std::string_view text) {
  size_t length = std::min<size_t>(text.size(), 200);
  while (length > 0 && length < text.size() && (text[length] & 0xC0) == 0x80) --length;
  return absl::StrCat("\"", absl::Utf8SafeCEscape(text.substr(0, length)),
                      length < text.size() ? "...\"" : "\"");
}

template <typename... Parts>
absl::Status Invalid(const Parts&... parts) {
  return absl::InvalidArgumentError(absl::StrCat(parts...));
}

inline absl::Status WithReason(std::string_view reason, absl::Status error) {
  error.SetPayload(kReasonKey, absl::Cord(reason));
  return error;
}

// Marks a refusal that changed nothing, and that may not come again once other calls have ended.
inline absl::Status Busy(absl::Status refusal) { return WithReason("BUSY", std::move(refusal)); }

// Names the thing that an error is about. As the last argument of the status macros:
// `In(_, "weight")`.
inline absl::Status In(const absl::Status& error, std::string_view thing) {
  if (error.ok()) return error;
  absl::Status named(error.code(), absl::StrCat(thing, ": ", error.message()));
  if (const auto reason = error.GetPayload(kReasonKey)) named.SetPayload(kReasonKey, *reason);
  return named;
}

// `tensor "fc1.weight"`, or `tensor 3` for one without a name.
inline std::string TensorLabel(std::string_view name, size_t index) {
  return name.empty() ? absl::StrCat("tensor ", index) : absl::StrCat("tensor ", Quote(name));
}

}  // namespace fp8d

#endif  // FP8D_SERVER_ERRORS_H_
