#ifndef FP8D_CLIENT_CLI_FILES_NPY_H_
#define FP8D_CLIENT_CLI_FILES_NPY_H_

#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "client/cli/files/contents.h"
#include "client/cli/files/file.h"

namespace fp8d::cli {

inline constexpr std::string_view kNpyMagic = "\x93NUMPY";

// Reads versions 1, 2 and 3. The one entry gets `name`, and lies inside the file.
absl::StatusOr<Contents> ReadNpyHeader(const InputFile& file, std::string name);

// Sets the offset of the one entry, and returns the bytes that precede it.
absl::StatusOr<std::string> LayOutNpy(Contents& contents);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_NPY_H_
