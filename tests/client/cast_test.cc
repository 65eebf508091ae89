#include <cmath>
#include <limits>

#include "tests/client/fixture.h"

namespace fp8d::client {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;
using testing::FloatNear;

constexpr float kInfinity = std::numeric_limits<float>::infinity();

TEST_P(ClientTest, QuantizesAndDequantizes) {
  const float values[] = {7, -3.5F, 0, kInfinity};
  const QuantizedTensor q = Must(client().Quantize(TensorView::Of(values, {2, 2})));
  EXPECT_EQ(q.data.dtype(), DType::kE4M3);
  EXPECT_THAT(BytesOf(q.data), ElementsAre(0x7E, 0xF6, 0x00, 0x7F));
  EXPECT_THAT(FloatsOf(q.scale), ElementsAre(64));
  EXPECT_THAT(FloatsOf(q.amax), ElementsAre(7));
  EXPECT_EQ(q.nonfinite, 1);
  EXPECT_FALSE(q.statistics);
  EXPECT_THAT(FloatsOf(Must(client().Dequantize(q))), ElementsAre(7, -3.5F, 0, testing::IsNan()));
  EXPECT_EQ(Must(client().Dequantize(q, DType::kBf16)).dtype(), DType::kBf16);
}

TEST_P(ClientTest, EveryGranularityRoundTripsInEveryLayout) {
  const Shape shape = {130, 257};
  const std::vector<float> values = Normal(130 * 257);
  for (const Granularity granularity : kGranularities) {
    for (const Layout layout : {Layout::kRowMajor, Layout::kTransposed, Layout::kBoth}) {
      SCOPED_TRACE(testing::Message() << Name(granularity) << " " << static_cast<int>(layout));
      const QuantizedTensor q = Must(
          client().Quantize(TensorView::Of(values, shape),
                            {.granularity = granularity, .layout = layout, .statistics = true}));
      EXPECT_EQ(q.scale_inv.shape(), ScaleShape(shape, granularity));
      EXPECT_EQ(q.data.empty(), layout == Layout::kTransposed);
      EXPECT_EQ(q.transposed.empty(), layout == Layout::kRowMajor);

      const Tensor back = Must(client().Dequantize(q));
      ASSERT_EQ(back.shape(), shape);
      double signal = 0;
      double noise = 0;
      for (size_t i = 0; i < values.size(); ++i) {
        signal += std::pow(values[i], 2);
        noise += std::pow(values[i] - back.floats()[i], 2);
      }
      EXPECT_NEAR(q.statistics.value().sqnr_db, 10 * std::log10(signal / noise), 0.01);
      EXPECT_GT(q.statistics.value().sqnr_db, 31);
    }
  }
}

TEST_P(ClientTest, PassesFormatPow2AndGivenScales) {
  const float values[] = {3, 1000};
  const TensorView input = TensorView::Of(values, {2});
  const QuantizedTensor wide =
      Must(client().Quantize(input, {.format = Format::kE5M2, .pow2 = true}));
  EXPECT_EQ(wide.data.dtype(), DType::kE5M2);
  EXPECT_THAT(FloatsOf(wide.scale), ElementsAre(32));

  const float one[] = {1};
  const QuantizedTensor given = Must(client().Quantize(
      input, {.scaling = GivenScale{TensorView::Of(one, {})}, .statistics = true}));
  EXPECT_THAT(BytesOf(given.data), ElementsAre(0x44, 0x7E));
  EXPECT_EQ(given.clipped, 1);
  EXPECT_EQ(given.statistics.value().clipped_share, 0.5);
}

TEST_P(ClientTest, StridedViewsGiveTheBytesOfAContiguousCopy) {
  const std::vector<float> values = Normal(64 * 64);
  const auto bytes = std::as_bytes(std::span(values));
  const TensorView views[] = {{DType::kFp32, {40, 50}, bytes, {1, 40}},
                              {DType::kFp32, {20, 30}, bytes.subspan(12), {64, 1}},
                              {DType::kFp32, {3, 5, 7}, bytes, {2, 640, 9}},
                              {DType::kFp16, {33, 65}, bytes.subspan(1, 33 * 65 * 2)}};
  for (const TensorView& view : views) {
    SCOPED_TRACE(ToString(view.shape));
    const Tensor copy = Must(Tensor::CopyOf(view));
    const QuantizeOptions rows = {.granularity = Granularity::kRow};
    ExpectSame(Must(client().Quantize(view, rows)), Must(client().Quantize(copy.view(), rows)));
  }
  // The server reads a producer's input only along contiguous rows.
  const QuantizeOptions norm = {.producer = Norm{}};
  ExpectSame(Must(client().Quantize(views[0], norm)),
             Must(client().Quantize(Must(Tensor::CopyOf(views[0])).view(), norm)));
}

TEST_P(ClientTest, FusesNorms) {
  const float input[] = {0, 4};
  const float residual[] = {1, -1};
  const float weight[] = {2, 4};
  const float bias[] = {0.25F, 3};
  const Norm layer = {.eps = 0,
                      .weight = TensorView::Of(weight, {2}),
                      .bias = TensorView::Of(bias, {2}),
                      .residual = TensorView::Of(residual, {1, 2})};
  const QuantizedTensor q =
      Must(client().Quantize(TensorView::Of(input, {1, 2}), {.producer = layer}));
  EXPECT_THAT(FloatsOf(q.residual_sum), ElementsAre(1, 3));
  EXPECT_THAT(FloatsOf(Must(client().Dequantize(q))),
              ElementsAre(FloatNear(-1.75F, 1e-5F), FloatNear(7, 1e-5F)));

  const QuantizedTensor rms = Must(client().Quantize(
      TensorView::Of(input, {1, 2}), {.producer = Norm{.kind = NormKind::kRms, .eps = 8}}));
  EXPECT_THAT(FloatsOf(rms.amax), ElementsAre(FloatNear(1, 1e-5F)));
}

TEST_P(ClientTest, FusesSwiGlu) {
  const float values[] = {1, 0, 3, 5};
  const std::span<const float> both = values;
  const QuantizedTensor packed =
      Must(client().Quantize(TensorView::Of(both, {1, 4}), {.producer = SwiGlu{}}));
  EXPECT_EQ(packed.data.shape(), (Shape{1, 2}));
  EXPECT_THAT(FloatsOf(packed.amax), ElementsAre(FloatNear(3 / (1 + std::exp(-1.0F)), 1e-5F)));
  ExpectSame(packed,
             Must(client().Quantize(TensorView::Of(both.first(2), {1, 2}),
                                    {.producer = SwiGlu{TensorView::Of(both.last(2), {1, 2})}})));
}

TEST_P(ClientTest, ComputesScales) {
  const float a[] = {1, -7};
  const float b[] = {kInfinity, 3};
  const auto scales = Must(client().ComputeScales({TensorView::Of(a, {2}), TensorView::Of(b, {2})},
                                                  {.format = Format::kE5M2, .pow2 = true}));
  EXPECT_THAT(scales, ElementsAre(testing::FieldsAre(7, 8192, 1.0F / 8192, 0),
                                  testing::FieldsAre(3, 16384, 1.0F / 16384, 1)));
}

TEST_P(ClientTest, AcceptsEmptyTensorsAndBatches) {
  EXPECT_TRUE(Must(client().QuantizeBatch({})).empty());
  for (const Granularity granularity : kGranularities) {
    SCOPED_TRACE(Name(granularity));
    const QuantizedTensor q =
        Must(client().Quantize(TensorView::Of({}, {0, 4096}), {.granularity = granularity}));
    EXPECT_EQ(q.scale_inv.shape(), ScaleShape({0, 4096}, granularity));
    EXPECT_EQ(Must(client().Dequantize(q)).shape(), (Shape{0, 4096}));
  }
}

TEST_P(ClientTest, ErrorsNameTheTensor) {
  const float values[] = {1, 2, 3};
  EXPECT_TRUE(Fails(client().QuantizeBatch({{"fc1.weight", TensorView::Of(values, {4, 4})}}),
                    kInvalidArgument, "tensor \"fc1.weight\": input: 12 bytes given"));
  EXPECT_TRUE(
      Fails(client().QuantizeBatch({{"odd", TensorView::Of(values, {3}), {.producer = SwiGlu{}}}}),
            kInvalidArgument, "\"odd\""));
  EXPECT_TRUE(Fails(client().Quantize(TensorView::Of(values, {3}), {.scaling = Delayed{"x"}}),
                    kInvalidArgument, "needs a session"));
}

}  // namespace
}  // namespace fp8d::client
