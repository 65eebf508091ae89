// Connections that are cut, and one server that restarts.

#include <random>
#include <thread>

#include "tests/client/cutter.h"
#include "tests/client/replica.h"
#include "tests/client/test_model.h"

namespace fp8d::client {
namespace {

using enum absl::StatusCode;

constexpr float kSeven[] = {7};

TensorView Seven() { return TensorView::Of(kSeven, {1, 1}); }

absl::Status AddToSums(const Linear& layer, Handle& handle) {
  return layer.Backward(handle, Seven(), {.weight_gradient = WeightGradient::kAccumulate}).status();
}

Handle KeepPass(const Linear& layer) { return Must(layer.Forward(Seven(), {.keep = true})).handle; }

// Shared memory, messages, and chunks over two connections.
std::vector<ClientOptions> EveryRoute() {
  return {{.transport = Transport::kSharedMemory},
          {.transport = Transport::kNetwork},
          {.max_message_bytes = 12000, .transport = Transport::kNetwork, .connections = 2}};
}

TEST(ReconnectTest, AppliesACallOnceIfItsResponseIsCutOff) {
  const Replica server(Storage::kNone);
  Cutter cutter(server.address());
  Session session = Must(Must(Client::Connect(cutter.address())).CreateSession());
  cutter.CutResponse();
  const Linear fc = Must(session.CreateLinear("fc", Seven(), {.recipe = Recipe::kBf16}));
  cutter.CutResponse();
  Handle handle = KeepPass(fc);
  cutter.CutResponse();
  Must(AddToSums(fc, handle));
  cutter.CutResponse();
  const AccumulatedGradients sums = Must(fc.FetchGradients());
  EXPECT_EQ(sums.count, 1);
  EXPECT_THAT(FloatsOf(sums.weight), testing::ElementsAre(49));
  cutter.CutResponse();
  EXPECT_EQ(Must(fc.SetWeights({.weight = Seven()})), 2);
  cutter.CutResponse();
  Must(session.Step());
  EXPECT_EQ(server.Sessions().at(0).step, 1);
  cutter.CutResponse();
  Must(session.Close());
  EXPECT_EQ(cutter.cuts(), 7);
}

TEST(ReconnectTest, SaysSoIfTheResponseWasNotKept) {
  const Replica server(Storage::kNone, {.max_kept_bytes = 1});
  Cutter cutter(server.address());
  Session session = Must(Must(Client::Connect(cutter.address())).CreateSession());
  const Linear fc = Must(session.CreateLinear("fc", Seven()));
  Handle handle = KeepPass(fc);
  cutter.CutResponse();
  EXPECT_TRUE(Fails(AddToSums(fc, handle), kAborted, "--max_kept_bytes"));
  EXPECT_EQ(Must(fc.FetchGradients({.keep = true})).count, 1);
  Must(session.RestartStep());
  EXPECT_EQ(Must(fc.FetchGradients()).count, 0);
}

TEST(ReconnectTest, TrainsThroughCutsAsWithoutThem) {
  const std::vector<std::string> expected = Training::Unbroken(3);
  const Replica server(Storage::kNone);
  unsigned seed = 0;
  for (const ClientOptions& options : EveryRoute()) {
    std::mt19937 random(++seed);
    Cutter cutter(server.address());
    Training training(Must(Client::Connect(cutter.address(), options)),
                      [&] { cutter.CutAfter(static_cast<int>(random() % 8)); });
    EXPECT_TRUE(training.Run(3) == expected);
    EXPECT_EQ(training.losses, 0);
    EXPECT_GE(cutter.cuts(), 8);
    // A cut may retire one buffer and make its successor twice, but they do not grow.
    EXPECT_LE(server.Sessions().at(0).memory_bytes, (2 * cutter.cuts() + 2) * (2U << 20));
  }
}

TEST_P(ClientTest, MapsMemoryAndRestoresWeightsAfterARestart) {
  Replica server(Storage::kStore, {}, GetParam());
  const std::optional<Gpu> gpu = GetParam() == "cpu" ? std::nullopt : std::optional(Gpu{});
  const std::vector<float> values = Normal(size_t{256} * 256);
  const Tensor x = Must(Tensor::CopyOf(TensorView::Of(values, {256, 256}), gpu));
  const Transport transport = gpu ? Transport::kCudaIpc : Transport::kSharedMemory;
  const Session session =
      Must(Must(Client::Connect(server.address(), {.transport = transport})).CreateSession());
  const Linear fc = Must(session.CreateLinear("fc", x.view(), {.recipe = Recipe::kRowwise}));
  const Tensor before = Must(fc.Forward(x.view())).output;
  const std::vector<uint8_t> expected = BytesOf(before);
  server.Restart();
  EXPECT_TRUE(BytesOf(Must(fc.Forward(x.view())).output) == expected);
  // It lies in memory that the first run of the server made.
  EXPECT_TRUE(BytesOf(before) == expected);
  EXPECT_TRUE(Same(Must(fc.Forward(before.view())).output,
                   Must(fc.Forward(Must(Tensor::CopyOf(before.view(), gpu)).view())).output));
}

TEST(ReconnectTest, DoesNotReuseABufferThatAResentCallNamed) {
  const Replica server(Storage::kNone);
  const std::vector<float> values = Normal(20000);
  const TensorView input = TensorView::Of(values, {20000});
  Cutter cutter(server.address());
  const Session chunked =
      Must(Must(Client::Connect(cutter.address(), EveryRoute()[2])).CreateSession());
  const auto targets_of_a_cast = [&] {
    Must(chunked.Quantize(input));
    return cutter.TakeChunkTargets(chunked.id());
  };
  const std::set<std::string> first = targets_of_a_cast();
  ASSERT_EQ(first.size(), 1);
  cutter.CutResponse();
  EXPECT_EQ(targets_of_a_cast(), first);
  EXPECT_THAT(targets_of_a_cast(), testing::ElementsAre(testing::Ne(*first.begin())));

  // Apart, since the first one's retired buffer is deleted in the background.
  Cutter second(server.address());
  const Session shared = Must(Must(Client::Connect(second.address())).CreateSession());
  // Keeps the segment mapped, so that its address cannot come back by chance.
  const Tensor neighbour = Must(shared.Empty(DType::kFp32, {1}));
  const auto place_of_a_cast = [&] { return Must(shared.Quantize(input)).data.bytes().data(); };
  const std::byte* const place = place_of_a_cast();
  second.CutResponse();
  EXPECT_EQ(place_of_a_cast(), place);
  EXPECT_NE(place_of_a_cast(), place);
}

TEST(ReconnectTest, GivesAServerTensorANewBufferAfterAResentChunk) {
  const Replica server(Storage::kNone);
  Cutter cutter(server.address());
  const Session session = Must(Must(Client::Connect(cutter.address())).CreateSession());
  const ServerTensor tensor = Must(session.Allocate(DType::kFp32, {1, 1}));
  const std::string before = tensor.buffer_id();
  const uint64_t held = server.Sessions().at(0).memory_bytes;
  cutter.CutResponse();
  Must(tensor.Write(Seven()));
  EXPECT_NE(tensor.buffer_id(), before);
  EXPECT_EQ(Must(tensor.Read()).floats()[0], 7);
  EXPECT_EQ(server.Sessions().at(0).memory_bytes, held);
}

TEST(ReconnectTest, TrainsThroughCrashesAsWithoutThem) {
  const std::vector<std::string> expected = Training::Unbroken(3);
  Replica server(Storage::kStore);
  for (const ClientOptions& options : EveryRoute()) {
    // Before a Forward, a Backward, each FetchGradients, a SetWeights and a Step.
    const std::set<int> crashes = {0, 3, 8, 14, 21, 23};
    int calls = 0;
    Training training(Must(Client::Connect(server.address(), options)), [&] {
      if (crashes.contains(calls++)) server.Restart();
    });
    EXPECT_TRUE(training.Run(3) == expected);
    EXPECT_EQ(training.losses, 3);
  }
}

TEST(ReconnectTest, CommitsOnceIfTheServerCrashesBeforeItAnswers) {
  Replica server(Storage::kStore);
  Cutter cutter(server.address());
  const Client client = Must(Client::Connect(cutter.address()));
  Session session = Must(client.CreateSession());
  Must(session.Observe({{"x", 7}}));
  cutter.CutResponse([&] { server.Restart(); });
  Must(session.Step());
  EXPECT_EQ(cutter.cuts(), 1);
  EXPECT_EQ(session.step(), 1);
  const SlotInfo slot = Must(client.GetSession(session.id())).slots.at(0);
  EXPECT_THAT(slot.history, testing::ElementsAre(7));
  EXPECT_EQ(slot.open_amax, 0);
}

TEST(ReconnectTest, ObservesAgainWhatTheStoreHasLost) {
  Replica server(Storage::kStore);
  const Client client = Must(Client::Connect(server.address()));
  Session session = Must(client.CreateSession());
  const Linear fc = Must(session.CreateLinear("fc", Seven()));
  Must(session.Observe({{"last step", 1}}));
  Must(session.Step());
  server.Stop();
  const std::string backup = server.store() + "-backup";
  std::filesystem::copy(server.store(), backup);
  server.Start();

  Must(session.Quantize(Seven(), {.format = Format::kE5M2, .scaling = Delayed{"cast"}}));
  Must(session.Quantize(Seven(), {.scaling = Delayed{"evaluated", /*record=*/false}}));
  Must(session.Observe({{"seen", 3}, {"seen", 2}}));
  Handle handle = KeepPass(fc);
  Must(fc.Backward(handle, Seven()));
  const std::string expected = Must(session.Export());
  // As after a crash of the machine.
  server.Stop();
  std::filesystem::remove_all(server.store());
  std::filesystem::rename(backup, server.store());
  server.Start();
  EXPECT_EQ(Must(client.GetSession(session.id())).slots.size(), 1);
  EXPECT_EQ(Must(session.Export()), expected);
}

TEST(ReconnectTest, MakesLayersAgainUnderEveryRecipe) {
  Replica server(Storage::kStore);
  const Client client = Must(Client::Connect(server.address()));
  std::vector<TestModel> models;
  std::vector<Tensor> outputs;
  for (const Recipe recipe : kRecipes) {
    const TestModel& model = models.emplace_back(client, "lrl", recipe);
    outputs.push_back(Must(model.block().Forward(model.x())).output);
  }
  server.Restart();
  for (size_t i = 0; i < models.size(); ++i) {
    EXPECT_TRUE(Same(Must(models[i].block().Forward(models[i].x())).output, outputs[i]));
  }
}

TEST(ReconnectTest, RestoresADelayedWeightThatWasSetOnceWithTheSameBits) {
  const auto train = [](int restart_at) {
    Replica server(Storage::kStore);
    Session session = Must(Must(Client::Connect(server.address())).CreateSession());
    std::vector<float> weight = Normal(size_t{32} * 32);
    const TensorView matrix = TensorView::Of(weight, {32, 32});
    const Linear fc = Must(session.CreateLinear("fc", matrix));
    std::vector<std::vector<uint8_t>> outputs;
    for (int step = 0; step < 21; ++step) {
      if (step == 1) {  // It is cast with the larger weight's scale, which then ages out.
        for (float& value : weight) value /= 3;
        Must(fc.SetWeights({.weight = matrix}));
      }
      if (step == restart_at) server.Restart();
      outputs.push_back(BytesOf(Must(fc.Forward(matrix)).output));
      Must(session.Step());
    }
    return outputs;
  };
  const auto unbroken = train(-1);
  EXPECT_TRUE(train(5) == unbroken);
  EXPECT_TRUE(train(20) == unbroken);
}

TEST(ReconnectTest, TreatsALayerThatIsNotRestoredYetAsThere) {
  Replica server(Storage::kStore);
  const Session session = Must(Must(Client::Connect(server.address())).CreateSession());
  std::vector<Linear> layers;
  for (const char* name : {"a", "b", "c", "d", "e"}) {
    layers.push_back(
        Must(session.CreateLinear(name, Seven(), {.bias = TensorView::Of(kSeven, {1})})));
  }
  const float two[] = {2, 2};
  Must(layers[0].SetWeights({.weight = TensorView::Of(std::span(two).first(1), {1, 1})}));
  server.Restart();
  EXPECT_EQ(Must(layers[0].SetWeights({.bias = TensorView::Of(std::span(two).first(1), {1})})), 3);
  const StoredWeights stored = Must(layers[0].GetWeights());
  EXPECT_EQ(stored.weight.floats()[0], 2);
  EXPECT_EQ(stored.bias.floats()[0], 2);
  EXPECT_TRUE(Fails(layers[1].SetWeights({.weight = TensorView::Of(two, {2, 1})}), kInvalidArgument,
                    "[2, 1]"));
  EXPECT_TRUE(Fails(session.CreateLinear("c", Seven()), kAlreadyExists, "exists"));
  EXPECT_TRUE(Must(session.GetLinear("d")).has_bias());
  Must(layers[4].Delete());
  EXPECT_TRUE(Fails(layers[4].Forward(Seven()), kNotFound, "\"e\""));
}

TEST(ReconnectTest, NamesWhatWasLostOnEveryUse) {
  Replica server(Storage::kStore);
  Session session = Must(Must(Client::Connect(server.address())).CreateSession());
  const Linear fc = Must(session.CreateLinear("fc", Seven()));
  const ServerTensor resident = Must(session.Upload(Seven()));
  const Linear from_resident = Must(session.CreateLinear("other", resident));
  Handle handle = KeepPass(fc);
  Must(AddToSums(fc, handle));
  handle = KeepPass(fc);
  server.Restart();
  Handle later = KeepPass(fc);
  for (int use = 0; use < 2; ++use) {
    EXPECT_TRUE(Fails(fc.Backward(handle, Seven()), kDataLoss, "forward pass through (\"fc\")"));
    EXPECT_TRUE(Fails(fc.FetchGradients(), kDataLoss, "gradients of layer \"fc\""));
    EXPECT_TRUE(Fails(AddToSums(fc, later), kDataLoss, "gradients of layer \"fc\""));
    EXPECT_TRUE(Fails(resident.Read(), kDataLoss, "tensor fp32 [1, 1]"));
    EXPECT_TRUE(Fails(resident.Write(Seven()), kDataLoss, "tensor fp32 [1, 1]"));
    EXPECT_TRUE(Fails(fc.Forward(resident), kDataLoss, "(input)"));
    EXPECT_TRUE(Fails(fc.Forward(Seven(), {.output_to = resident}), kDataLoss, "(output_to)"));
    EXPECT_TRUE(Fails(from_resident.Forward(Seven()), kDataLoss, "weights of layer \"other\""));
  }
  Must(handle.Drop());
  Must(session.RestartStep());
  EXPECT_EQ(server.Sessions().at(0).handle_count, 0);
  EXPECT_EQ(Must(fc.FetchGradients()).count, 0);
  EXPECT_TRUE(Fails(resident.Read(), kDataLoss, "Upload()"));
}

TEST(ReconnectTest, NeedsTheWeightsAgainIfNoneAreKept) {
  Replica server(Storage::kStore);
  const Client client = Must(
      Client::Connect(server.address(), {.call_timeout = absl::Seconds(4), .keep_weights = false}));
  const Session session = Must(client.CreateSession());
  const Linear fc = Must(session.CreateLinear("fc", Seven()));
  const Session guest = Must(client.AttachSession(session.id()));
  const Linear shared = Must(guest.GetLinear("fc"));
  server.Restart();
  EXPECT_TRUE(Fails(fc.Forward(Seven()), kDataLoss, "SetWeights"));
  EXPECT_TRUE(Fails(shared.Forward(Seven()), kDataLoss, "SetWeights"));
  Must(fc.SetWeights({.weight = Seven()}));
  EXPECT_EQ(Must(fc.Forward(Seven())).output.floats()[0], 49);
  EXPECT_EQ(Must(shared.Forward(Seven())).output.floats()[0], 49);
}

TEST(ReconnectTest, WaitsForAnIdleHolderToRestoreALayer) {
  Replica server(Storage::kStore);
  const Client client = Must(Client::Connect(server.address()));
  const Session session = Must(client.CreateSession());
  const Linear fc = Must(session.CreateLinear("fc", Seven()));
  const Session guest = Must(client.AttachSession(session.id()));
  constexpr float kTwo[] = {2};
  Must(Must(guest.GetLinear("fc")).SetWeights({.weight = TensorView::Of(kTwo, {1, 1})}));
  server.Restart();
  EXPECT_EQ(Must(fc.Forward(Seven())).output.floats()[0], 14);
}

TEST(ReconnectTest, SaysThatASessionWithoutAStoreIsGone) {
  Replica server(Storage::kNone);
  const Client client = Must(Client::Connect(server.address()));
  Session session = Must(client.CreateSession());
  server.Restart();
  for (int use = 0; use < 2; ++use) EXPECT_TRUE(Fails(session.Step(), kNotFound, "--state_dir"));
  Must(client.Quantize(Seven()));
}

TEST(ReconnectTest, WaitsForTheServerWithinItsLimitsOnly) {
  Replica server(Storage::kStore);
  const auto open = [&](absl::Duration reconnect) {
    return Must(Must(Client::Connect(server.address(), {.reconnect = reconnect})).CreateSession());
  };
  Session hasty = open(absl::ZeroDuration());
  Session brief = open(absl::Milliseconds(50));
  Session patient = open(absl::InfiniteDuration());
  Session closing = open(absl::InfiniteDuration());
  const Linear fc = Must(closing.CreateLinear("fc", Seven()));
  Handle handle = KeepPass(fc);
  server.Stop();
  EXPECT_EQ(hasty.Step().code(), kUnavailable);
  EXPECT_TRUE(Fails(brief.Step(), kUnavailable, "gave up after 50ms"));
  const auto step = [&] { return patient.Step(); };
  EXPECT_EQ(patient.Async(step, absl::Milliseconds(50)).Get().code(), kDeadlineExceeded);
  auto cancelled = patient.Async(step);
  EXPECT_FALSE(cancelled.Wait(absl::Milliseconds(50)));
  cancelled.Cancel();
  EXPECT_EQ(cancelled.Get().code(), kCancelled);
  EXPECT_EQ(handle.Drop().code(), kUnavailable);
  EXPECT_EQ(closing.Close().code(), kUnavailable);

  auto waiting = patient.Async(step);
  EXPECT_FALSE(waiting.Wait(absl::Milliseconds(50)));
  server.Start();
  Must(waiting.Get());
  EXPECT_TRUE(Eventually([&] { return hasty.Step().ok(); }));
}

TEST(ReconnectTest, RecoversForManyThreadsAtOnce) {
  Replica server(Storage::kStore);
  const Session session = Must(Must(Client::Connect(server.address())).CreateSession());
  const std::vector<float> values = Normal(100 * 100);
  const TensorView matrix = TensorView::Of(values, {100, 100});
  const Linear fc = Must(session.CreateLinear("fc", matrix));
  const Tensor expected = Must(fc.Forward(matrix)).output;
  std::atomic<int> passes = 0;
  std::vector<std::jthread> threads(4);
  for (std::jthread& thread : threads) {
    thread = std::jthread([&](const std::stop_token& stop) {
      for (; !stop.stop_requested(); ++passes) {
        const auto result = fc.Forward(matrix);
        EXPECT_TRUE(result.ok() && Same(result->output, expected)) << result.status();
      }
    });
  }
  for (int restart = 0; restart < 3; ++restart) {
    server.Restart();
    EXPECT_TRUE(Eventually([&, enough = passes + 12] { return passes > enough; }));
  }
}

}  // namespace
}  // namespace fp8d::client
