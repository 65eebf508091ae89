// The threads that take pieces in turn, and the display of how far they are.

#ifndef FP8D_CLIENT_CLI_CHECKPOINT_WORKERS_H_
#define FP8D_CLIENT_CLI_CHECKPOINT_WORKERS_H_

#include <cstddef>
#include <cstdint>
#include <span>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"

namespace fp8d::cli {

// Calls `work` for each index of `bytes`, in order but several at once, so that one piece is read
// while another is cast and a third written. No more are begun after a failure, which is the
// result. Meanwhile another thread calls `tick` every second, and stderr shows the progress, with
// `earlier_bytes` counted as done.
absl::Status RunWorkers(std::span<const uint64_t> bytes, uint64_t earlier_bytes,
                        absl::FunctionRef<absl::Status(size_t index)> work,
                        absl::FunctionRef<absl::Status()> tick);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CHECKPOINT_WORKERS_H_
