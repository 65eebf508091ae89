#ifndef FP8D_SERVER_RPC_SERVICE_H_
#define FP8D_SERVER_RPC_SERVICE_H_

#include <memory>

#include "server/metrics/metrics.h"
#include "server/rpc/access.h"
#include "server/scheduling/dispatcher.h"

namespace grpc {
class Service;
}

namespace fp8d::rpc {

// fp8d.v1.Fp8Service on gRPC's callback API: no gRPC thread waits for a device. `dispatcher` and
// `metrics` outlive it.
std::shared_ptr<grpc::Service> NewService(Dispatcher& dispatcher, Metrics& metrics, Access& access);

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_SERVICE_H_
