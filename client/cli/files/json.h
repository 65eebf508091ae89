#ifndef FP8D_CLIENT_CLI_FILES_JSON_H_
#define FP8D_CLIENT_CLI_FILES_JSON_H_

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace fp8d::cli {

// Not ordered_json, whose lookup is linear: a header can have many thousand keys.
using Json = nlohmann::json;

// Parses an object from an untrusted file. Refuses repeated keys and deep nesting.
absl::StatusOr<Json> ParseJsonObject(std::string_view text);

// The string at `key` of `object`; an error if either has another type.
absl::StatusOr<std::string> StringField(const Json& object, const char* key);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_JSON_H_
