#ifndef FP8D_CLIENT_CLI_OUTPUT_TRACE_H_
#define FP8D_CLIENT_CLI_OUTPUT_TRACE_H_

#include <string>
#include <string_view>

#include "absl/types/span.h"
#include "client/cli/profile/step_times.h"

namespace fp8d::cli {

// Chrome trace-event JSON, which Perfetto opens: a track for each series, with each pass's kernels
// nested in it. A pass is drawn from the moment when the client sent it.
std::string ChromeTrace(std::string_view title, absl::Span<const Series> all);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_OUTPUT_TRACE_H_
