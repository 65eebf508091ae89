#ifndef FP8D_SERVER_RPC_OPEN_SERVICES_H_
#define FP8D_SERVER_RPC_OPEN_SERVICES_H_

#include <memory>

#include "server/base/limits.h"

namespace grpc {
class HealthCheckServiceInterface;
class ServerBuilder;
}  // namespace grpc

namespace fp8d::rpc {

// Health and reflection, which need no token. gRPC's own would parse a request as large as any
// that their server takes. So they run in a server with no address, and get only small requests.
class OpenServices {
 public:
  static constexpr int kMaxRequestBytes = 16 << 10;

  // The result must outlive the builder's server.
  static std::unique_ptr<OpenServices> AddTo(grpc::ServerBuilder& builder, const Limits& limits);
  virtual ~OpenServices() = default;

  virtual grpc::HealthCheckServiceInterface& health() = 0;
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_OPEN_SERVICES_H_
