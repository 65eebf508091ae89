#include "bench/transport/echo.h"

#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>
#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_builder.h>

#include <algorithm>
#include <iostream>
#include <memory>
#include <vector>

#include "absl/strings/str_cat.h"
#include "bench/transport/measure.h"
#include "client/cpp/threads/threads.h"
#include "client/cpp/transport/grpc_channel.h"
#include "client/cpp/transport/stripes.h"
#include "echo.grpc.pb.h"

namespace fp8d::bench {
namespace {

class EchoService final : public Echo::CallbackService {
  grpc::ServerUnaryReactor* EchoCord(grpc::CallbackServerContext* context,
                                     const CordPayload* request, CordPayload* reply) override {
    reply->set_data(request->data().Subcord(0, request->data().size() / 2));
    return Finish(*context);
  }

  grpc::ServerUnaryReactor* EchoBytes(grpc::CallbackServerContext* context,
                                      const BytesPayload* request, BytesPayload* reply) override {
    reply->set_data(std::string_view(request->data()).substr(0, request->data().size() / 2));
    return Finish(*context);
  }

  static grpc::ServerUnaryReactor* Finish(grpc::CallbackServerContext& context) {
    grpc::ServerUnaryReactor* reactor = context.DefaultReactor();
    reactor->Finish(grpc::Status::OK);
    return reactor;
  }
};

template <typename Payload>
absl::Status Exchange(Echo::Stub& stub,
                      grpc::Status (Echo::Stub::*method)(grpc::ClientContext*, const Payload&,
                                                         Payload*),
                      const Payload& request) {
  grpc::ClientContext context;
  Payload reply;
  const grpc::Status status = (stub.*method)(&context, request, &reply);
  if (status.ok() && reply.data().size() == request.data().size() / 2) return absl::OkStatus();
  return absl::InternalError(absl::StrCat("the echo failed: ", status.error_message()));
}

}  // namespace

absl::Status ServeEcho(const ChannelArguments& arguments) {
  EchoService service;
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port);
  builder.SetMaxReceiveMessageSize(-1);
  for (const auto& [name, value] : arguments) builder.AddChannelArgument(name, value);
  const std::unique_ptr<grpc::Server> server = builder.RegisterService(&service).BuildAndStart();
  if (server == nullptr) return absl::UnavailableError("the echo service cannot listen");
  std::cout << "listen=127.0.0.1:" << port << '\n' << std::flush;
  server->Wait();
  return absl::OkStatus();
}

std::function<absl::Status()> StripedEcho(const std::string& address,
                                          std::span<const std::byte> bytes,
                                          const client::ClientOptions& options,
                                          const ChannelArguments& arguments) {
  grpc::ChannelArguments settings = client::internal::ChannelSettings();
  for (const auto& [name, value] : arguments) settings.SetInt(name, value);
  std::vector<std::shared_ptr<Echo::Stub>> stubs(options.connections);
  const auto plain = grpc::InsecureChannelCredentials();
  for (auto& stub : stubs)
    stub = Echo::NewStub(grpc::CreateCustomChannel(address, plain, settings));
  return [=] {
    const size_t chunk = options.chunk_bytes;
    const client::internal::Lender lender;
    const auto echo = [&](size_t index, size_t lane) {
      const std::span<const std::byte> rest = bytes.subspan(index * chunk);
      CordPayload request;
      request.set_data(lender.Lend(rest.first(std::min(chunk, rest.size()))));
      return Exchange(*stubs[lane % stubs.size()], &Echo::Stub::EchoCord, request);
    };
    return client::internal::ParallelFor((bytes.size() + chunk - 1) / chunk,
                                         options.calls_in_flight, echo);
  };
}

absl::StatusOr<double> TimePlainEcho(const std::string& address, std::span<const std::byte> bytes) {
  grpc::ChannelArguments settings;
  settings.SetMaxReceiveMessageSize(-1);
  Echo::Stub stub(grpc::CreateCustomChannel(address, grpc::InsecureChannelCredentials(), settings));
  BytesPayload request;
  request.set_data(std::string_view(reinterpret_cast<const char*>(bytes.data()), bytes.size()));
  return MedianSeconds([&] { return Exchange(stub, &Echo::Stub::EchoBytes, request); });
}

}  // namespace fp8d::bench
