#ifndef FP8D_CLIENT_CLI_FILES_SAFETENSORS_H_
#define FP8D_CLIENT_CLI_FILES_SAFETENSORS_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cli/files/contents.h"
#include "client/cli/files/file.h"

namespace fp8d::cli {

// The header's key for metadata, which no tensor can have as its name.
inline constexpr char kMetadataKey[] = "__metadata__";

// `start` is the file's first bytes.
bool LooksLikeSafetensors(std::string_view start);

// The entries come in the order of their bytes. Each lies inside the file and overlaps no other.
absl::StatusOr<Contents> ReadSafetensorsHeader(const InputFile& file);

// Sets each entry's offset, aligned to its element size, and returns the bytes that precede them.
// Names must be unique, and all text UTF-8.
absl::StatusOr<std::string> LayOutSafetensors(Contents& contents);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_SAFETENSORS_H_
