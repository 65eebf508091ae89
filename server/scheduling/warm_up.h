#ifndef FP8D_SERVER_SCHEDULING_WARM_UP_H_
#define FP8D_SERVER_SCHEDULING_WARM_UP_H_

#include "absl/status/status.h"
#include "server/memory/lane.h"

namespace fp8d {

// Runs small forms of the operations, so that kernels are loaded before the first client's call
// and a device that cannot run them is found before the server reports ready. A lane that
// runs no layers is spared the memory of their products.
absl::Status WarmUp(const Lane& lane, bool runs_layers);

}  // namespace fp8d

#endif  // FP8D_SERVER_SCHEDULING_WARM_UP_H_
