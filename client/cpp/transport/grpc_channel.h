#ifndef FP8D_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_
#define FP8D_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_

#include <grpcpp/support/channel_arguments.h>

namespace fp8d::client::internal {

// The settings of each of a client's channels. They give it a connection of its own.
grpc::ChannelArguments ChannelSettings();

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_
