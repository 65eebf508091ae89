// The input of `fp8ctl quantize`, with or without --compare.

#ifndef FP8D_CLIENT_CLI_COMMANDS_SOURCE_H_
#define FP8D_CLIENT_CLI_COMMANDS_SOURCE_H_

#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "client/cli/files/tensor_file.h"
#include "fp8d/quantize.h"

namespace fp8d::cli {

struct Source {
  // Refuses a file that is already quantized, and says on stderr if fp64 is going to be rounded.
  static absl::StatusOr<Source> Open(const std::string& path);

  // One item an entry, each with `options`. They view `storage`.
  absl::StatusOr<std::vector<client::QuantizeItem>> Load(std::span<const Entry> entries,
                                                         const client::QuantizeOptions& options,
                                                         std::vector<Bytes>& storage) const;

  TensorReader reader;
  std::vector<Entry> to_cast;
  std::vector<Entry> to_copy;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_COMMANDS_SOURCE_H_
