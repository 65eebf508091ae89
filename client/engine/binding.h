// What the parts of the module share: errors, names, and the functions that bind them.

#ifndef FP8D_CLIENT_ENGINE_BINDING_H_
#define FP8D_CLIENT_ENGINE_BINDING_H_

#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>

#include <bit>
#include <initializer_list>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "core/errors.h"
#include "kernels/jobs.h"

namespace fp8d::engine {

namespace nb = nanobind;

// Raises ValueError for a caller's mistake, and RuntimeError for anything else.
inline void Raise(const absl::Status& status) {
  if (status.ok()) return;
  if (absl::IsInvalidArgument(status)) throw std::invalid_argument(std::string(status.message()));
  throw std::runtime_error(std::string(status.message()));
}

template <typename T>
T ValueOrRaise(absl::StatusOr<T> result) {
  Raise(result.status());
  return *std::move(result);
}

template <typename T>
T Field(nb::handle object, const char* name) {
  return nb::cast<T>(object.attr(name));
}

// The value that `name` stands for. `kind` says what it should have been.
template <typename T>
T Parse(std::string_view kind, std::string_view name,
        std::initializer_list<std::pair<std::string_view, T>> known) {
  for (const auto& [text, value] : known) {
    if (text == name) return value;
  }
  throw std::invalid_argument(absl::StrCat("unknown ", kind, " ", Quote(name)));
}

inline DType ParseDType(std::string_view name) {
  using enum DType;
  return Parse<DType>("type", name,
                      {{"fp32", kFp32}, {"bf16", kBf16}, {"fp16", kFp16}, {"e4m3", kE4M3}});
}

inline Format ParseFormat(std::string_view name) {
  return Parse<Format>("format", name, {{"e4m3", Format::kE4M3}, {"e5m2", Format::kE5M2}});
}

inline Producer ParseProducer(std::string_view name) {
  using enum Producer;
  return Parse<Producer>(
      "producer", name,
      {{"none", kNone}, {"layer_norm", kLayerNorm}, {"rms_norm", kRmsNorm}, {"swiglu", kSwiGlu}});
}

// A side of 0 spans its dimension.
inline Group GroupOf(std::pair<uint32_t, uint32_t> sides) {
  const auto shift = [](uint32_t side) {
    return side == 0 ? Group::kAll : static_cast<uint8_t>(std::countr_zero(side));
  };
  const Group group{shift(sides.first), shift(sides.second)};
  for (const auto& [known, name] : kGroups) {
    if (group == known) return group;
  }
  throw std::invalid_argument(absl::StrCat("unknown group ", sides.first, "x", sides.second));
}

inline std::pair<uint32_t, uint32_t> SidesOf(Group group) {
  return {group.spans_rows() ? 0 : 1U << group.row_shift,
          group.spans_cols() ? 0 : 1U << group.col_shift};
}

void BindPlan(nb::module_& module);
void BindHistory(nb::module_& module);
void BindCasts(nb::module_& module);
void BindRope(nb::module_& module);

}  // namespace fp8d::engine

#endif  // FP8D_CLIENT_ENGINE_BINDING_H_
