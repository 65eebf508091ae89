#ifndef FP8D_SERVER_BASE_ERRORS_H_
#define FP8D_SERVER_BASE_ERRORS_H_

#include <string>
#include <string_view>
#include <utility>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/strings/str_cat.h"
#include "core/errors.h"

namespace fp8d {

// The status payload that goes to the client as the trailer of this name.
inline constexpr std::string_view kReasonKey = "fp8d-reason";

inline absl::Status WithReason(std::string_view reason, absl::Status error) {
  error.SetPayload(kReasonKey, absl::Cord(reason));
  return error;
}

// Marks a refusal that changed nothing, and that may not come again once other calls have ended.
inline absl::Status Busy(absl::Status refusal) { return WithReason("BUSY", std::move(refusal)); }

inline std::string PartLabel(size_t index) { return absl::StrCat("part ", index, " of the block"); }

// `tensor "fc1.weight"`, or `tensor 3` for one without a name.
inline std::string TensorLabel(std::string_view name, size_t index) {
  return name.empty() ? absl::StrCat("tensor ", index) : absl::StrCat("tensor ", Quote(name));
}

}  // namespace fp8d

#endif  // FP8D_SERVER_BASE_ERRORS_H_
