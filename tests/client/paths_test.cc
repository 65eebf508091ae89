// Every transport, from the host and from a GPU, must give the bytes of an inline call.

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/cuda_driver.h"
#include "tests/client/fixture.h"
#include "tests/client/test_model.h"

namespace fp8d::client {
namespace {

struct Route {
  Transport transport;
  // Where the caller's tensors lie.
  std::optional<Gpu> gpu;
};

std::vector<Route> RoutesTo(const std::string& device) {
  std::vector<Route> routes;
  for (const Transport transport : kTransports) {
    if (device != "cpu" || transport != Transport::kCudaIpc) routes.push_back({transport});
    if (device != "cpu") routes.push_back({transport, Gpu{}});
  }
  return routes;
}

std::string Describe(const Route& route) {
  return absl::StrCat(Name(route.transport), route.gpu ? " from the GPU" : " from the host");
}

// With small messages and an odd chunk size, the network needs chunks that cut elements in two.
ClientOptions OptionsOf(const Route& route) {
  return {.max_message_bytes = 64 << 10,
          .transport = route.transport,
          .chunk_bytes = 30001,
          .calls_in_flight = 4,
          .connections = 3};
}

Tensor SharedCopy(const Session& session, const TensorView& view, const std::optional<Gpu>& gpu) {
  Tensor tensor = Must(session.Empty(view.dtype, view.shape, gpu));
  if (gpu) {
    Must(internal::cuda::Copy(*gpu, tensor.mutable_bytes().data(), view.bytes.data(),
                              view.bytes.size()));
  } else {
    std::ranges::copy(view.bytes, tensor.mutable_bytes().begin());
  }
  return tensor;
}

// `matrix` is fp32 [301, 258].
std::vector<QuantizeItem> EveryKindOfCast(const TensorView& matrix) {
  const auto part = [&](DType dtype, size_t offset, Shape shape, std::vector<int64_t> strides) {
    return TensorView{dtype, std::move(shape), matrix.bytes.subspan(offset), std::move(strides),
                      matrix.gpu};
  };
  const Norm norm = {.weight = part(DType::kFp32, 0, {258}, {1}), .residual = matrix};
  std::vector<QuantizeItem> items = {
      {"tiny", part(DType::kFp32, 4, {3}, {1})},
      {"empty", part(DType::kFp32, 0, {0, 5}, {})},
      {"misaligned", part(DType::kBf16, 1, {20001}, {1})},
      {"transposed", part(DType::kFp32, 0, {258, 301}, {1, 258}), {.layout = Layout::kTransposed}},
      {"sliced", part(DType::kFp32, 8, {301, 100}, {258, 1})},
      {"strided", part(DType::kFp32, 0, {301, 100}, {258, 2})},
      {"given", matrix, {.scaling = GivenScale{part(DType::kFp32, 0, {}, {})}}},
      {"norm", matrix, {.granularity = Granularity::kRow, .producer = norm}},
      {"swiglu", matrix, {.producer = SwiGlu{}}}};
  items[1].input.bytes = {};
  std::get<GivenScale>(items[6].options.scaling).scale.bytes = matrix.bytes.first(sizeof(float));
  for (const Granularity granularity : kGranularities) {
    items.push_back({std::string(Name(granularity)),
                     matrix,
                     {.granularity = granularity, .layout = Layout::kBoth}});
  }
  return items;
}

TEST_P(ClientTest, CastsAlikeOnEveryTransport) {
  std::vector<float> values = Normal(301 * 258);
  values[0] = 3;
  const TensorView matrix = TensorView::Of(values, {301, 258});
  const Client plain = client();
  const auto expected = Must(plain.QuantizeBatch(EveryKindOfCast(matrix)));
  for (const Route& route : RoutesTo(GetParam())) {
    SCOPED_TRACE(Describe(route));
    const Client client = ConnectTo(server(), OptionsOf(route));
    const Session session = Must(client.CreateSession());
    const Tensor own = Must(Tensor::CopyOf(matrix, route.gpu));
    const Tensor shared = SharedCopy(session, matrix, route.gpu);
    const auto copied = Must(client.QuantizeBatch(EveryKindOfCast(own.view())));
    const auto in_place = Must(session.QuantizeBatch(EveryKindOfCast(shared.view())));
    for (size_t i = 0; i < expected.size(); ++i) {
      SCOPED_TRACE(expected[i].name);
      ExpectSame(copied[i], expected[i]);
      ExpectSame(in_place[i], expected[i]);
      const Tensor back = Must(session.Dequantize(in_place[i], DType::kBf16));
      EXPECT_TRUE(Same(back, Must(plain.Dequantize(expected[i], DType::kBf16))));
      EXPECT_EQ(back.gpu(), route.gpu);
    }
    EXPECT_EQ(copied.back().amax.gpu(), route.gpu);
    EXPECT_EQ(Must(session.ComputeScales({shared.view()})).at(0).amax,
              Must(plain.ComputeScales({matrix})).at(0).amax);
  }
}

// The inputs take turns in the same memory, so a read that came too early would show.
TEST_P(ClientTest, StreamsLargeInputsThroughSharedMemory) {
  Session plain = Must(client().CreateSession());
  Session shared =
      Must(ConnectTo(server(), {.transport = Transport::kSharedMemory}).CreateSession());
  for (unsigned step = 0; step < 3; ++step) {
    const std::vector<float> values = Normal(size_t{2051} * 2053, step + 1);
    const TensorView matrix = TensorView::Of(values, {2051, 2053});
    const QuantizeOptions options =
        step < 2 ? QuantizeOptions{.scaling = Delayed{"x"}} : QuantizeOptions{.producer = Norm{}};
    ExpectSame(Must(shared.Quantize(matrix, options)), Must(plain.Quantize(matrix, options)));
    Must(shared.Step());
    Must(plain.Step());
  }
}

TEST_P(ClientTest, TrainsAlikeOnEveryTransport) {
  const auto train = [](const Client& client, const std::optional<Gpu>& gpu) {
    const TestModel model(client, "rlslR", Recipe::kRowwise, /*rows=*/200, /*width=*/96);
    const Tensor x = Must(Tensor::CopyOf(model.x(), gpu));
    const Tensor dy = SharedCopy(model.session, model.dy(), gpu);
    ForwardResult y = Must(model.block().Forward(x.view(), {.keep = true}));
    BackwardResult d = Must(model.block().Backward(y.handle, dy.view()));
    EXPECT_EQ(y.output.gpu(), gpu);
    EXPECT_EQ(d.gradients[1].weight.gpu(), gpu);
    const Linear& up = model.layer(1);
    Must(up.SetWeights({.weight = d.gradients[1].weight.view()}));
    std::vector<std::vector<uint8_t>> results = {
        BytesOf(y.output), BytesOf(d.grad_input), BytesOf(d.gradients[3].weight),
        BytesOf(Must(up.GetWeights()).weight),
        BytesOf(Must(Must(model.session.Upload(d.grad_input.view())).Read()))};
    return results;
  };
  const auto expected = train(client(), std::nullopt);
  for (const Route& route : RoutesTo(GetParam())) {
    EXPECT_TRUE(train(ConnectTo(server(), OptionsOf(route)), route.gpu) == expected)
        << Describe(route);
  }
}

TEST_P(ClientTest, KeepsResultsAfterLaterCallsAndAfterEverythingHasEnded) {
  const std::vector<float> values = Normal(100000, 1);
  const std::vector<float> others = Normal(100000, 2);
  const TensorView input = TensorView::Of(values, {100000});
  const QuantizedTensor expected = Must(client().Quantize(input));
  std::vector<QuantizedTensor> results;
  {
    const auto mortal = StartServer(GetParam());
    for (const Route& route : RoutesTo(GetParam())) {
      const Session session = Must(ConnectTo(*mortal, OptionsOf(route)).CreateSession());
      results.push_back(Must(session.Quantize(SharedCopy(session, input, route.gpu).view())));
      const Tensor other = SharedCopy(session, TensorView::Of(others, {100000}), route.gpu);
      for (int i = 0; i < 3; ++i) Must(session.Quantize(other.view()));
      session.Trim();
    }
  }
  for (const QuantizedTensor& result : results) ExpectSame(result, expected);
}

TEST_P(ClientTest, ReadsSharedTensorsInPlaceAndReusesMemory) {
  const std::vector<float> values = Normal(2 << 20);
  const std::optional<Gpu> gpu = GetParam() == "cpu" ? std::nullopt : std::optional(Gpu{});
  const Client client = ConnectTo(server());
  const Session owner = Must(client.CreateSession());
  const auto held = [&] { return Must(client.GetSession(owner.id())).session.memory_bytes; };
  {
    const Session session = Must(client.AttachSession(owner.id()));
    const Tensor shared = SharedCopy(session, TensorView::Of(values, {2 << 20}), gpu);
    const uint64_t input_alone = held();
    Must(session.ComputeScales({shared.view()}));
    EXPECT_EQ(held(), input_alone);
    Must(session.Quantize(shared.view()));
    const uint64_t with_result = held();
    for (int i = 0; i < 20; ++i) Must(session.Quantize(shared.view()));
    EXPECT_EQ(held(), with_result);
    session.Trim();
    EXPECT_EQ(held(), input_alone);
  }
  EXPECT_EQ(held(), 0);
}

TEST_P(ClientTest, SendsABatchLargerThanItsQuotaInWaves) {
  const auto small = StartServer(GetParam(), {.max_session_bytes = 8 << 20});
  const std::vector<float> values = Normal(70000);
  std::vector<QuantizeItem> items(100);
  for (size_t i = 0; i < items.size(); ++i) {
    const int64_t count = 50000 + i;
    items[i].input = TensorView::Of(std::span(values).subspan(100 * i, count), {count});
  }
  const auto results =
      Must(ConnectTo(*small, OptionsOf({Transport::kNetwork})).QuantizeBatch(items));
  for (size_t i = 0; i < items.size(); ++i) {
    ExpectSame(results[i], Must(client().Quantize(items[i].input)));
  }
}

TEST_P(ClientTest, CastsMoreThanFourGibibytes) {
  if (GetParam() == "cpu") GTEST_SKIP() << "needs 10 GiB of host memory on the CPU";
  const Shape shape = {65537, 16384};
  // Pages that are never written read as zeros and take no memory.
  const size_t size = Must(ByteSize(shape, sizeof(float)));
  const std::unique_ptr<float, decltype(&std::free)> values(
      static_cast<float*>(std::calloc(size, 1)), std::free);
  const std::span<float> elements(values.get(), size / sizeof(float));
  elements.front() = -1;
  elements.back() = 7;
  for (const Transport transport : {Transport::kNetwork, Transport::kCudaIpc}) {
    const QuantizedTensor q = Must(
        ConnectTo(server(), {.transport = transport}).Quantize(TensorView::Of(elements, shape)));
    EXPECT_EQ(q.amax.floats()[0], 7);
    EXPECT_EQ(q.data.bytes().front(), std::byte{0xE8});
    EXPECT_EQ(q.data.bytes().back(), std::byte{0x7E});
  }
}

}  // namespace
}  // namespace fp8d::client
