#include <cmath>
#include <vector>

#include "absl/synchronization/notification.h"
#include "tests/client/fixture.h"
#include "tests/client/relay.h"

namespace fp8d::client {
namespace {

using enum absl::StatusCode;

constexpr absl::Duration kBrief = absl::Milliseconds(50);

TEST(AsyncTest, KeepsASessionsWorkInOrder) {
  const auto server = StartServer("cpu");
  Session session = Must(ConnectTo(*server).CreateSession({.history_len = 1, .initial_scale = 1}));
  std::vector<Future<absl::StatusOr<QuantizedTensor>>> casts;
  std::vector<Future<absl::Status>> steps;
  for (int i = 0; i < 20; ++i) {
    casts.push_back(session.Async([&session, value = std::ldexp(448.0F, -i - 1)] {
      return session.Quantize(TensorView::Of({&value, 1}, {1}), {.scaling = Delayed{"x"}});
    }));
    steps.push_back(session.Async([&] { return session.Step(); }));
  }
  for (int i = 0; i < 20; ++i) {
    EXPECT_EQ(Must(casts[i].Get()).scale.floats()[0], std::ldexp(1.0F, i));
    Must(steps[i].Get());
  }
}

TEST(AsyncTest, SkipsWaitingWorkThatIsCancelledOrLate) {
  const auto server = StartServer("cpu");
  Session session = Must(ConnectTo(*server).CreateSession());
  absl::Notification go;
  auto first = session.Async([&] {
    go.WaitForNotification();
    return absl::OkStatus();
  });
  const auto step = [&] { return session.Step(); };
  auto cancelled = session.Async(step);
  auto late = session.Async(step, kBrief);
  static_cast<void>(session.Async(step));
  auto last = session.Async(step);
  cancelled.Cancel();
  EXPECT_TRUE(Fails(cancelled.Get(), kCancelled, "before the work began"));
  EXPECT_TRUE(Fails(late.Get(), kDeadlineExceeded, "before the work began"));
  EXPECT_FALSE(last.Wait(absl::ZeroDuration()));
  go.Notify();
  Must(last.Get());
  EXPECT_EQ(session.step(), 1);
}

TEST(AsyncTest, GivesUpAStalledCallAndDoesNotReuseItsMemory) {
  const auto server = StartServer("cpu");
  Relay relay(*server, /*with_handover=*/true);
  const std::vector<float> values = Normal(2000 * 1000);
  const TensorView input = TensorView::Of(values, {2000, 1000});
  const QuantizedTensor expected = Must(ConnectTo(*server).Quantize(input));
  for (const Transport transport : {Transport::kNetwork, Transport::kSharedMemory}) {
    for (const absl::StatusCode code : {kCancelled, kDeadlineExceeded}) {
      SCOPED_TRACE(Name(transport));
      const Client client = Must(Client::Connect(relay.address(), {.transport = transport}));
      const Session session = Must(client.CreateSession());
      const auto cast = [&] { return session.Quantize(input); };
      const auto held = [&] { return Must(client.GetSession(session.id())).session.memory_bytes; };
      const std::byte* const place = Must(cast()).data.bytes().data();
      const uint64_t before = held();
      Must(cast());
      ASSERT_EQ(held(), before);
      // Keeps the result's segment mapped, so that its address cannot come back by chance.
      const Tensor neighbour = Must(session.Empty(DType::kFp32, {1}));

      relay.Stall(true);
      if (code == kCancelled) {
        auto future = session.Async(cast);
        relay.AwaitRequest();
        future.Cancel();
        EXPECT_EQ(future.Get().status().code(), code);
      } else {
        const ScopedDeadline deadline(kBrief);
        EXPECT_EQ(cast().status().code(), code);
      }
      relay.Stall(false);
      const QuantizedTensor after = Must(cast());
      ExpectSame(after, expected);
      if (transport == Transport::kSharedMemory) {
        EXPECT_NE(after.data.bytes().data(), place);
      }
    }
  }
}

TEST(AsyncTest, AppliesTheCallTimeoutAndTheEarliestDeadline) {
  const auto server = StartServer("cpu");
  Relay relay(*server, /*with_handover=*/false);
  const Client client = Must(Client::Connect(relay.address()));
  const Client timed = Must(Client::Connect(relay.address(), {.call_timeout = kBrief}));
  const std::vector<float> values = Normal(1000);
  {
    const ScopedDeadline passed(absl::ZeroDuration());
    const ScopedDeadline later(absl::Hours(1));
    EXPECT_EQ(client.GetServerInfo().status().code(), kDeadlineExceeded);
  }
  Must(client.Async([&] { return client.GetServerInfo(); }).Get());
  relay.Stall(true);
  EXPECT_EQ(timed.Quantize(TensorView::Of(values, {1000})).status().code(), kDeadlineExceeded);
  relay.Stall(false);
}

TEST(AsyncTest, RetriesWhileTheServerIsBusy) {
  const auto server = StartServer("cpu", {.max_queued_bytes = 4 << 20});
  const Client client = ConnectTo(*server, {.transport = Transport::kNetwork});
  const std::vector<float> values = Normal(300000);
  const auto cast = [&] { return client.Quantize(TensorView::Of(values, {300000})); };
  const QuantizedTensor expected = Must(cast());
  std::vector<FutureOf<decltype(cast)>> futures;
  futures.reserve(24);
  for (int i = 0; i < 24; ++i) futures.push_back(client.Async(cast));
  for (auto& future : futures) ExpectSame(Must(future.Get()), expected);
}

}  // namespace
}  // namespace fp8d::client
