#ifndef FP8D_TRANSPORT_H_
#define FP8D_TRANSPORT_H_

#include <array>
#include <string>
#include <string_view>

namespace fp8d::client {

// How tensors' bytes reach the server. All give the same results.
enum class Transport {
  // The best one that works for where a tensor lies.
  kAuto = 1,
  // In messages; large tensors in chunks over several connections.
  kNetwork,
  // Host memory that both processes map. Needs a "unix:" address.
  kSharedMemory,
  // GPU memory that both processes map. Needs a "unix:" address and the session's GPU.
  kCudaIpc,
};

inline constexpr std::array kTransports = {Transport::kAuto, Transport::kNetwork,
                                           Transport::kSharedMemory, Transport::kCudaIpc};

// As in "shared_memory".
std::string_view Name(Transport transport);

struct TransportChoice {
  // Never kAuto.
  Transport transport = Transport::kNetwork;
  // In words, with the cause that rules out each better one.
  std::string reason;
};

}  // namespace fp8d::client

#endif  // FP8D_TRANSPORT_H_
