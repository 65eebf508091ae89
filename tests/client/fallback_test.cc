// The choice of a transport, and its reasons.

#include "tests/client/fixture.h"
#include "tests/client/relay.h"

namespace fp8d::client {
namespace {

using enum absl::StatusCode;

testing::AssertionResult Chose(const absl::StatusOr<TransportChoice>& choice, Transport transport,
                               std::string_view reason) {
  if (!choice.ok()) return testing::AssertionFailure() << choice.status();
  if (choice->transport == transport && choice->reason.find(reason) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << Name(choice->transport) << ": " << choice->reason;
}

TEST(FallbackTest, NamesWhatRulesEachTransportOut) {
  const auto server = StartServer("cpu");
  const std::string& local = server->addresses().front();
  const std::string& tcp = server->addresses().back();
  const Client client = ConnectTo(*server);
  EXPECT_TRUE(Chose(client.GetTransport(), Transport::kSharedMemory, "self-test passed"));
  EXPECT_TRUE(Chose(Must(client.CreateSession()).GetTransport(Gpu{}), Transport::kSharedMemory,
                    "no cuda_ipc: the server runs on the CPU"));
  EXPECT_TRUE(Chose(Must(Client::Connect(tcp)).GetTransport(), Transport::kNetwork, "unix:PATH"));
  EXPECT_TRUE(Chose(ConnectTo(*server, {.transport = Transport::kNetwork}).GetTransport(Gpu{}),
                    Transport::kNetwork, "asked for"));

  EXPECT_TRUE(Fails(Client::Connect(tcp, {.transport = Transport::kSharedMemory}),
                    kFailedPrecondition, "unix:PATH"));
  EXPECT_TRUE(Fails(Client::Connect(local, {.transport = Transport::kCudaIpc}), kFailedPrecondition,
                    "cuda_ipc cannot be used: the server runs on the CPU"));
  EXPECT_TRUE(Fails(Client::Connect(local, {.connections = 0}), kInvalidArgument, "connections"));
}

TEST(FallbackTest, UsesTheNetworkWithoutAHandoverSocket) {
  const auto server = StartServer("cpu");
  const Relay relay(*server, /*with_handover=*/false);
  const std::vector<float> values = Normal(100000);
  const TensorView input = TensorView::Of(values, {100000});
  const Client client = Must(Client::Connect(relay.address()));
  ExpectSame(Must(client.Quantize(input)), Must(ConnectTo(*server).Quantize(input)));
  EXPECT_TRUE(Chose(client.GetTransport(), Transport::kNetwork, "handover socket"));
  EXPECT_EQ(Must(client.ListSessions()).at(0).memory_bytes, 0);
  EXPECT_TRUE(Fails(Client::Connect(relay.address(), {.transport = Transport::kSharedMemory}),
                    kFailedPrecondition, "handover socket"));
}

TEST(FallbackTest, ShowsAQuotaThatFillsInMidRun) {
  const auto server = StartServer("cpu", {.max_shared_buffers = 1});
  const std::vector<float> values = Normal(2 << 20);
  const TensorView input = TensorView::Of(values, {2 << 20});
  const Client insisting = ConnectTo(*server, {.transport = Transport::kSharedMemory});
  const Session session = Must(ConnectTo(*server).CreateSession());
  Tensor held = Must(session.Empty(DType::kFp32, {1}));
  EXPECT_TRUE(Chose(session.GetTransport(), Transport::kSharedMemory, "self-test"));

  ExpectSame(Must(session.Quantize(input)),
             Must(ConnectTo(*server, {.transport = Transport::kNetwork}).Quantize(input)));
  EXPECT_TRUE(Chose(session.GetTransport(), Transport::kNetwork, "--max_shared_buffers"));
  EXPECT_TRUE(Fails(insisting.Quantize(input), kResourceExhausted, "--max_shared_buffers"));
  held = Tensor();
  session.Trim();
  Must(insisting.Quantize(TensorView::Of(std::span(values).first(100000), {100000})));
}

TEST(FallbackTest, GivesUpIdleBuffersForTheSessionsOwnNeeds) {
  const auto server = StartServer("cpu", {.max_session_bytes = 16 << 20});
  const Session session = Must(ConnectTo(*server).CreateSession());
  const std::vector<float> values = Normal(2 << 20);
  const TensorView input = TensorView::Of(values, {2 << 20});
  const QuantizedTensor expected = Must(ConnectTo(*server).Quantize(input));
  Must(session.Quantize(input));
  const ServerTensor most = Must(session.Allocate(DType::kE4M3, {15 << 20}));
  // No buffer fits now, but a message does.
  ExpectSame(Must(session.Quantize(input)), expected);
  EXPECT_TRUE(Chose(session.GetTransport(), Transport::kNetwork, "--max_session_bytes"));
}

TEST(FallbackTest, DoesWithoutAHiddenSessionAndReplacesALostOne) {
  const auto server = StartServer("cpu", {.max_sessions = 1});
  const std::vector<float> values = Normal(100000);
  const TensorView input = TensorView::Of(values, {100000});
  const Client client = ConnectTo(*server);
  Session only = Must(client.CreateSession());
  const QuantizedTensor expected = Must(client.Quantize(input));
  EXPECT_TRUE(Chose(client.GetTransport(), Transport::kNetwork, "--max_sessions"));
  Must(only.Close());

  const std::string address = "unix:" + NewSocketPath();
  auto first = Must(Server::Start({.listen = {address}, .device = "cpu"}));
  const Client survivor = Must(Client::Connect(address));
  ExpectSame(Must(survivor.Quantize(input)), expected);
  first.reset();
  const auto second = Must(Server::Start({.listen = {address}, .device = "cpu"}));
  ExpectSame(Must(survivor.Quantize(input)), expected);
}

TEST_P(ClientTest, NamesAnotherGpu) {
  if (GetParam() == "cpu") GTEST_SKIP() << "needs a GPU";
  const Client client = ConnectTo(server());
  EXPECT_TRUE(Chose(client.GetTransport(Gpu{0}), Transport::kCudaIpc, "self-test passed"));
  EXPECT_TRUE(Chose(client.GetTransport(Gpu{1}), Transport::kSharedMemory, "another GPU"));
  EXPECT_TRUE(Fails(ConnectTo(server(), {.transport = Transport::kCudaIpc}).GetTransport(Gpu{1}),
                    kFailedPrecondition, "another GPU"));
}

}  // namespace
}  // namespace fp8d::client
