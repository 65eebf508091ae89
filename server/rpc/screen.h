// Checks a request in its wire form, before it is parsed. A parsed message can take sixty times
// the memory of its bytes, so every count is bounded here, and nowhere later.

#ifndef FP8D_SERVER_RPC_SCREEN_H_
#define FP8D_SERVER_RPC_SCREEN_H_

#include "absl/status/status.h"
#include "google/protobuf/descriptor.h"
#include "google/protobuf/io/zero_copy_stream.h"
#include "server/base/limits.h"

namespace fp8d::rpc {

// RESOURCE_EXHAUSTED at the first count or string that is past its limit. INVALID_ARGUMENT if the
// `size` bytes are not a message of `type`, or a string is not UTF-8. It does not read tensor data.
absl::Status Screen(google::protobuf::io::ZeroCopyInputStream& bytes, int size,
                    const google::protobuf::Descriptor& type, const Limits& limits);

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_SCREEN_H_
