// The work on one piece: read, cast, measure and write.

#ifndef FP8D_CLIENT_CLI_CONVERT_CONVERTER_H_
#define FP8D_CLIENT_CLI_CONVERT_CONVERTER_H_

#include <cstddef>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cli/convert/plan.h"
#include "client/cli/convert/staging.h"
#include "fp8d/client.h"

namespace fp8d::cli {

// The amax of some tensors, which takes a read of its own. The threads that need it share that
// read, just before their casts, so the second one finds the tensors in the page cache.
class SharedAmax {
 public:
  // Before any Get().
  void Add(const Weight& tensor);
  // Thread-safe.
  absl::StatusOr<float> Get();

 private:
  std::vector<std::pair<const Weight*, Range>> parts_;
  absl::Mutex mutex_;
  size_t begun_ ABSL_GUARDED_BY(mutex_) = 0;
  size_t reading_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::StatusOr<float> amax_ ABSL_GUARDED_BY(mutex_) = 0.0F;
};

// Thread-safe. The arguments must outlive it.
class Converter {
 public:
  // `client` may be null if the plan has no casts.
  Converter(const Plan& plan, const client::Client* client, Staging& staging);

  // Only a cast has a loss.
  absl::StatusOr<Loss> Run(const Piece& piece);

 private:
  absl::StatusOr<Loss> Cast(const Job& job, Range rows);

  const Plan& plan_;
  const client::Client* const client_;
  Staging& staging_;
  // By Job::group.
  std::map<std::string, SharedAmax> groups_;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_CONVERT_CONVERTER_H_
