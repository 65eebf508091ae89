#ifndef FP8D_SERVER_RPC_HANDOVER_H_
#define FP8D_SERVER_RPC_HANDOVER_H_

#include <sys/types.h>

#include <memory>
#include <string>
#include <string_view>
#include <thread>

#include "absl/status/statusor.h"
#include "server/rpc/access.h"
#include "server/sessions/sessions.h"

namespace fp8d::rpc {

// Added to the path of a Unix socket for gRPC, to make that of its handover socket.
inline constexpr std::string_view kHandoverSuffix = ".fd";

// Gives clients the descriptors of their shared buffers; see HandoverRequest in buffer.proto.
class Handover {
 public:
  // The references outlive the result. A socket that an earlier server left at `path` is replaced.
  static absl::StatusOr<std::unique_ptr<Handover>> Listen(std::string path, Sessions& sessions,
                                                          Access& access);
  ~Handover();

 private:
  Handover(int listener, std::string path, Sessions& sessions, Access& access);

  void Serve() const;
  void Answer(int connection) const;

  const int listener_;
  const std::string path_;
  const ino_t inode_;
  Sessions& sessions_;
  Access& access_;
  std::jthread thread_;
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_HANDOVER_H_
