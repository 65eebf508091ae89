// The stored format of `fp8ctl quantize`. docs/fp8ctl.md specifies it, and every later release must
// open what this one writes.

#ifndef FP8D_CLIENT_CLI_FILES_FP8_FILE_H_
#define FP8D_CLIENT_CLI_FILES_FP8_FILE_H_

#include <map>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/cli/files/contents.h"
#include "fp8d/quantize.h"

namespace fp8d::cli {

// Whether `entry` is cast: a float tensor with elements. All others are copied.
bool IsQuantizable(const Entry& entry);

std::string ScaleName(const std::string& name);

// An error if `contents` has been quantized, by fp8ctl or by a tool that it recognizes.
absl::Status CheckNotQuantized(const Contents& contents);

// The contents of the file that quantizing `source` gives.
absl::StatusOr<Contents> PlanFp8File(const Contents& source,
                                     const client::QuantizeOptions& options);

// A quantized file, sorted into its parts and checked against its metadata.
struct Fp8File {
  static absl::StatusOr<Fp8File> Parse(const Contents& contents);

  struct Scaling {
    Entry scale_inv;
    client::Granularity granularity;
    const ElementType* original_type;
  };

  std::vector<Entry> payloads;
  // By the payload's name.
  std::map<std::string, Scaling> scalings;
  // The tensors that were copied, and the source's own metadata.
  Contents unchanged;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_FP8_FILE_H_
