#ifndef FP8D_SERVER_OPERATIONS_RETRY_H_
#define FP8D_SERVER_OPERATIONS_RETRY_H_

#include "absl/status/status.h"
#include "server/messages/operations.h"

namespace fp8d {

// For a retry: ABORTED if its original replaced or used up something that it reads, so that running
// it again would give other results.
absl::Status CheckRepeatable(const Call& call);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_RETRY_H_
