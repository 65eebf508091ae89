#ifndef FP8D_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_
#define FP8D_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_

#include <grpcpp/channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/support/channel_arguments.h>

#include <memory>
#include <string>

namespace fp8d::client::internal {

// The settings of each of a client's channels. They give it a connection of its own.
grpc::ChannelArguments ChannelSettings();

// Connects at the first call.
std::shared_ptr<grpc::Channel> OpenChannel(
    const std::string& address, const grpc::ChannelArguments& arguments = ChannelSettings(),
    const std::shared_ptr<grpc::ChannelCredentials>& credentials =
        grpc::InsecureChannelCredentials());

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_GRPC_CHANNEL_H_
