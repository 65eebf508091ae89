// Several servers, and servers that drain.

#include <grpcpp/create_channel.h>

#include <array>
#include <atomic>
#include <thread>

#include "absl/synchronization/notification.h"
#include "client/cpp/threads/ticker.h"
#include "fp8d/v1/service.grpc.pb.h"
#include "tests/client/cutter.h"
#include "tests/client/replica.h"

namespace fp8d::client {
namespace {

using enum absl::StatusCode;

// With time for the slowest server to answer on a loaded machine.
Client ConnectToAll(const std::string& first, const std::string& second) {
  return Must(Client::Connect(first + "," + second, {.connect_timeout = absl::Minutes(2)}));
}

// The session is on `first`, and `second` is idle.
struct Pair {
  explicit Pair(Storage storage, const SessionOptions& options = {}, const Limits& limits = {})
      : first(storage, limits), second(storage, limits) {
    second.Stop();
    session.emplace(Must(Connect().CreateSession({}, options)));
    second.Start();
  }

  Client Connect() const { return ConnectToAll(first.address(), second.address()); }

  Replica first;
  Replica second;
  std::optional<Session> session;
};

std::vector<float> HistoryOn(const Replica& server, const Session& session) {
  return Must(Must(Client::Connect(server.address())).GetSession(session.id())).slots.at(0).history;
}

TEST(ReplicasTest, TakesListsAndNames) {
  const auto server =
      Must(Server::Start({.listen = {"unix:" + NewSocketPath(), "localhost:0"}, .device = "cpu"}));
  const std::string& named = server->addresses().back();
  const std::string nobody = "unix:" + NewSocketPath();
  const Client client = ConnectToAll(nobody, " " + named + "," + server->addresses().front());
  const Session session = Must(client.CreateSession());
  // One server, under the first of its addresses.
  EXPECT_EQ(Must(client.ListSessions()).size(), 1);
  EXPECT_EQ(Must(session.GetTransport()).transport, Transport::kNetwork);
  const Client hasty =
      Must(Client::Connect(nobody + "," + named, {.reconnect = absl::ZeroDuration()}));
  EXPECT_TRUE(Fails(hasty.AttachSession("none"), kUnavailable, nobody));
  EXPECT_TRUE(Fails(Client::Connect(nobody + "," + nobody + "2"), kUnavailable, nobody + "2"));
  EXPECT_TRUE(Fails(Client::Connect(named + ","), kInvalidArgument, "empty"));
  EXPECT_TRUE(Fails(Client::Connect(named, {.reconnect = -absl::Seconds(1)}), kInvalidArgument,
                    "reconnect"));
}

TEST(ReplicasTest, OpensSessionsOnTheLeastLoadedServerThatIsNotDraining) {
  Replica first(Storage::kNone);
  const Replica second(Storage::kNone);
  std::vector<Session> sessions;
  const auto open = [&](const Client& client, int count) {
    while (count-- > 0) sessions.push_back(Must(client.CreateSession()));
  };
  open(Must(Client::Connect(second.address())), 3);
  const Client client = ConnectToAll(first.address(), second.address());
  open(client, 3);
  EXPECT_EQ(first.Sessions().size(), 3);
  EXPECT_EQ(Must(client.ListSessions()).size(), 6);
  for (const Session& session : sessions) Must(Must(client.AttachSession(session.id())).Refresh());
  sessions.erase(sessions.begin() + 3, sessions.end());
  first.Drain();
  open(client, 1);
  EXPECT_EQ(second.Sessions().size(), 4);
}

TEST(ReplicasTest, TakesCallsWithoutASessionToAnyServer) {
  Replica first(Storage::kNone);
  Replica second(Storage::kNone);
  second.Stop();
  const Client client = ConnectToAll(first.address(), second.address());
  const std::vector<float> values = Normal(100000);
  const TensorView input = TensorView::Of(values, {100000});
  const QuantizedTensor expected = Must(client.Quantize(input));
  second.Start();
  first.Drain();
  ExpectSame(Must(client.Quantize(input)), expected);
  EXPECT_TRUE(first.Sessions().empty());
  first.Restart();
  second.Stop();
  ExpectSame(Must(client.Quantize(input)), expected);
}

TEST(ReplicasTest, TrainsThroughARollingRestartAsWithoutIt) {
  std::array<Replica, 3> servers = {Replica(Storage::kNone), Replica(Storage::kStore),
                                    Replica(Storage::kNone)};
  Replica* draining = nullptr;
  int calls = 0;
  int moves = 0;
  // Seven calls apart, the drains meet every kind of call in a step.
  const auto roll = [&] {
    if (draining != nullptr && draining->Sessions().empty()) {
      std::exchange(draining, nullptr)->Restart();
      ++moves;
    }
    if (calls++ % 7 != 0 || draining != nullptr) return;
    for (Replica& server : servers) {
      if (!server.Sessions().empty()) draining = &server;
    }
    draining->Drain();
  };
  Training training(
      ConnectToAll(servers[0].address(), servers[1].address() + "," + servers[2].address()), roll);
  EXPECT_TRUE(training.Run(7) == Training::Unbroken(7));
  EXPECT_EQ(training.losses, 0);
  EXPECT_GE(moves, 4);
}

TEST(ReplicasTest, MovesAnIdleSessionAndOtherHoldersFollow) {
  Pair pair(Storage::kNone, {.label = "run", .lease = absl::Minutes(7)});
  Session early = Must(pair.Connect().AttachSession(pair.session->id()));
  Session late = Must(pair.Connect().AttachSession(pair.session->id()));
  Must(early.Observe({{"x", 7}}));
  pair.first.Drain();
  ASSERT_TRUE(Eventually([&] { return pair.first.Sessions().empty(); }));
  const SessionInfo moved = pair.second.Sessions().at(0);
  EXPECT_EQ(moved.id, pair.session->id());
  EXPECT_EQ(moved.label, "run");
  EXPECT_EQ(moved.lease, absl::Minutes(7));
  Must(early.Observe({{"x", 1}}));
  pair.first.Stop();
  Must(late.Step());
  EXPECT_THAT(HistoryOn(pair.second, late), testing::ElementsAre(7));
  Must(pair.session->Close());
  EXPECT_TRUE(pair.second.Sessions().empty());
}

TEST(ReplicasTest, LeavesTheMoveToTheOpener) {
  Pair pair(Storage::kNone, {.keep_alive = false});
  Session guest = Must(pair.Connect().AttachSession(pair.session->id()));
  pair.first.Drain();
  auto waiting = guest.Async([&] { return guest.Observe({{"x", 7}}); });
  EXPECT_FALSE(waiting.Wait(absl::Milliseconds(100)));
  EXPECT_TRUE(pair.second.Sessions().empty());
  Must(pair.session->Observe({{"x", 1}}));
  Must(waiting.Get());
  Must(pair.session->Step());
  EXPECT_THAT(HistoryOn(pair.second, guest), testing::ElementsAre(7));
}

TEST(ReplicasTest, LetsTheServerGoIfThereIsNoTarget) {
  for (const Storage storage : {Storage::kNone, Storage::kStore}) {
    Pair pair(storage);
    pair.second.Stop();
    Must(pair.session->Observe({{"x", 7}}));
    const std::string state = Must(pair.session->Export());
    pair.first.Drain();
    ASSERT_TRUE(Eventually([&] { return pair.first.drained(); }));
    pair.first.Stop();
    if (storage == Storage::kNone) {
      EXPECT_EQ(Must(pair.session->Export()), state);
    }
    pair.first.Start();
    Must(pair.session->Step());
    EXPECT_THAT(HistoryOn(pair.first, *pair.session), testing::ElementsAre(7));
  }
}

TEST(ReplicasTest, DoesNotHoldADrainUpForASessionThatWasReleased) {
  Pair pair(Storage::kNone);
  pair.session->Release();
  pair.session.reset();
  pair.first.Drain();
  EXPECT_TRUE(Eventually([&] { return pair.first.drained(); }));
  EXPECT_EQ(pair.first.Sessions().size(), 1);
}

TEST(ReplicasTest, CarriesASessionAcrossTheRestartOfItsOnlyServer) {
  Replica server(Storage::kNone);
  const Client client =
      Must(Client::Connect(server.address(), {.reconnect = absl::ZeroDuration()}));
  Session session = Must(client.CreateSession());
  Must(session.Observe({{"x", 7}}));
  server.Drain();
  EXPECT_TRUE(Fails(session.Step(), kUnavailable, "stopping"));
  server.Restart();
  Must(session.Step());
  EXPECT_THAT(HistoryOn(server, session), testing::ElementsAre(7));
}

TEST(ReplicasTest, CarriesAnIdleSessionTooIfItsOnlyServerHasNoStore) {
  Replica server(Storage::kNone);
  Session session = Must(Must(Client::Connect(server.address())).CreateSession());
  Must(session.Observe({{"x", 7}}));
  server.Drain();
  ASSERT_TRUE(Eventually([&] { return server.drained(); }));
  server.Restart();
  Must(session.Step());
  EXPECT_THAT(HistoryOn(server, session), testing::ElementsAre(7));
}

TEST(ReplicasTest, ExportsACopyWhoseMoveNobodyFinishes) {
  Replica server(Storage::kStore);
  const Client client =
      Must(Client::Connect(server.address(), {.reconnect = absl::Milliseconds(200)}));
  Session opener = Must(client.CreateSession());
  const std::string id = opener.id();
  Must(opener.Observe({{"x", 7}}));
  const std::string state = Must(opener.Export());
  opener.Release();
  Must(opener.Close());
  grpc::ClientContext context;
  v1::ExportSessionRequest request;
  request.set_session_id(id);
  request.set_for_move(true);
  v1::ExportSessionResponse response;
  v1::Fp8Service::Stub stub(
      grpc::CreateChannel(server.address(), grpc::InsecureChannelCredentials()));
  ASSERT_TRUE(stub.ExportSession(&context, request, &response).ok());
  server.Restart();

  Session other = Must(client.AttachSession(id));
  EXPECT_TRUE(server.Sessions().at(0).moving);
  EXPECT_TRUE(Fails(other.Step(), kUnavailable, "move"));
  EXPECT_EQ(Must(other.Export()), state);
}

TEST(ReplicasTest, NamesThePassThatAnOverdueDrainLost) {
  Pair pair(Storage::kNone);
  const float one = 1;
  const TensorView matrix = TensorView::Of({&one, 1}, {1, 1});
  const Linear fc = Must(pair.session->CreateLinear("fc", matrix));
  Handle handle = Must(fc.Forward(matrix, {.keep = true})).handle;
  pair.first.Drain(absl::ZeroDuration());
  EXPECT_TRUE(Fails(fc.Backward(handle, matrix), kDataLoss, "RestartStep"));
  EXPECT_EQ(pair.second.Sessions().size(), 1);
}

TEST(ReplicasTest, FindsAStoredSessionAtAnotherAddress) {
  Pair pair(Storage::kStore);
  Must(pair.session->Observe({{"x", 7}}));
  pair.second.Stop();
  pair.first.RestartAt(pair.second.address());
  Must(pair.session->Step());
  EXPECT_THAT(HistoryOn(pair.first, *pair.session), testing::ElementsAre(7));
}

TEST(ReplicasTest, IgnoresAStaleCopyAndReplacesItInAMove) {
  Pair pair(Storage::kStore);
  Session& session = *pair.session;
  pair.first.Stop();
  pair.second.Stop();
  std::filesystem::remove_all(pair.second.store());
  std::filesystem::copy(pair.first.store(), pair.second.store());
  pair.first.Start();
  Must(session.Observe({{"x", 7}}));
  Must(session.Step());
  pair.first.Stop();
  pair.second.Start();
  auto waiting = session.Async([&] { return session.Observe({{"x", 3}}); });
  EXPECT_FALSE(waiting.Wait(absl::Milliseconds(200)));
  pair.first.Start();
  Must(waiting.Get());
  EXPECT_EQ(pair.second.Sessions().at(0).step, 0);

  pair.first.Drain();
  Must(session.Step());
  EXPECT_THAT(HistoryOn(pair.second, session), testing::ElementsAre(7, 3));
}

TEST(ReplicasTest, TellsACopyAtTheSameStepByItsGeneration) {
  Pair pair(Storage::kStore);
  const std::string backup = NewSocketPath();
  pair.first.Stop();
  std::filesystem::copy(pair.first.store(), backup);
  pair.first.Start();
  Must(pair.session->Observe({{"x", 7}}));
  pair.first.Drain();
  ASSERT_TRUE(Eventually([&] { return pair.first.Sessions().empty(); }));
  pair.first.Stop();
  std::filesystem::remove_all(pair.first.store());
  std::filesystem::rename(backup, pair.first.store());
  pair.first.Start();
  // This puts the stale copy's server first.
  const Session load = Must(Must(Client::Connect(pair.second.address())).CreateSession());
  Must(Must(pair.Connect().AttachSession(pair.session->id())).Step());
  EXPECT_THAT(HistoryOn(pair.second, *pair.session), testing::ElementsAre(7));
}

TEST(ReplicasTest, AttachesOnceTheSessionsServerIsBack) {
  Pair pair(Storage::kStore);
  pair.first.Stop();
  const std::jthread restart([&] {
    absl::SleepFor(absl::Milliseconds(200));
    pair.first.Start();
  });
  EXPECT_EQ(Must(pair.Connect().AttachSession(pair.session->id())).id(), pair.session->id());
}

TEST(ReplicasTest, WaitsForTheRestartRatherThanCrowdAnotherServer) {
  Pair pair(Storage::kStore, {}, {.max_device_bytes = 64 << 20});
  const Session other = Must(pair.Connect().CreateSession());
  const std::vector<float> values(size_t{2048} * 3072);
  const TensorView weight = TensorView::Of(values, {2048, 3072});
  const Linear ours = Must(pair.session->CreateLinear("fc", weight));
  const Linear theirs = Must(other.CreateLinear("fc", weight));
  pair.first.Drain();
  ASSERT_TRUE(Eventually([&] { return pair.first.drained(); }));
  pair.first.Restart();
  Must(pair.session->Step());
  EXPECT_EQ(pair.first.Sessions().at(0).step, 1);
}

TEST(TickerTest, AStuckChoreHoldsUpNoOther) {
  absl::Notification other_ran;
  std::atomic<int> stuck_runs = 0;
  internal::Ticker ticker;
  const auto stuck = ticker.Add(absl::Milliseconds(1), [&] {
    ++stuck_runs;
    other_ran.WaitForNotification();
    return false;
  });
  ASSERT_TRUE(Eventually([&] { return stuck_runs > 0; }));
  ticker.Add(absl::Milliseconds(20), [&] {
    other_ran.Notify();
    return false;
  });
  ticker.Remove(stuck);
  EXPECT_TRUE(other_ran.HasBeenNotified());
  EXPECT_EQ(stuck_runs, 1);
}

TEST(ReplicasTest, MovesOnceWhereverAConnectionIsCut) {
  Replica first(Storage::kNone);
  Replica second(Storage::kNone);
  // The survey, the export or the import, and the deletion or the next call.
  for (int frames = 0; frames < 50; frames += 2) {
    SCOPED_TRACE(frames);
    std::array<Cutter, 2> cutters = {Cutter(first.address()), Cutter(second.address())};
    second.Stop();
    Session session =
        Must(ConnectToAll(cutters[0].address(), cutters[1].address()).CreateSession());
    second.Start();
    Must(session.Observe({{"x", 7}}));
    first.Drain();
    cutters[frames / 2 % 2].CutAfter(frames / 2 + 1);
    Must(session.Step());
    EXPECT_THAT(HistoryOn(second, session), testing::ElementsAre(7));
    EXPECT_TRUE(first.Sessions().empty());
    first.Restart();
  }
}

}  // namespace
}  // namespace fp8d::client
