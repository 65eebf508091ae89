#ifndef FP8D_SERVER_OPERATIONS_STREAMED_INPUT_H_
#define FP8D_SERVER_OPERATIONS_STREAMED_INPUT_H_

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/time/time.h"
#include "kernels/backend.h"
#include "server/memory/workspace.h"

namespace fp8d {

// An input in shared host memory that its client is still writing. The work that can start on a
// part of it is launched in bands, as the client's count of written bytes goes up.
//
// Waiting holds a lane, so a client that falls behind gets the reason INPUT_LATE. Nothing but
// ranges of results has been written by then.
class StreamedInput {
 public:
  StreamedInput(Place place, uint64_t bytes, uint64_t& progress)
      : place_(place), bytes_(bytes), progress_(progress) {}

  // The input is then late unless it is whole.
  void ForbidWaiting() { waited_ = absl::InfiniteDuration(); }

  // If one of `copies` is of this input, takes it out and launches it. The others may then start.
  absl::Status Copy(std::vector<Staging::Copy>& copies, Stream& stream);
  // The same for a job that needs one pass. The others must await the whole input.
  absl::Status Cast(std::vector<CastJob>& jobs, Stream& stream);
  absl::Status AwaitWhole() {
    return ForEachBand([](uint64_t, uint64_t) {});
  }

 private:
  absl::Status ForEachBand(absl::FunctionRef<void(uint64_t begin, uint64_t end)> launch);
  // Returns false if the client is late.
  bool Await(uint64_t bytes);

  const Place place_;
  const uint64_t bytes_;
  uint64_t& progress_;
  uint64_t written_ = 0;
  absl::Duration waited_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_STREAMED_INPUT_H_
