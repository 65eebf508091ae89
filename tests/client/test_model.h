#ifndef FP8D_TESTS_CLIENT_TEST_MODEL_H_
#define FP8D_TESTS_CLIENT_TEST_MODEL_H_

#include <cmath>
#include <string>
#include <string_view>
#include <vector>

#include "tests/client/fixture.h"
#include "tests/client/reference_block.h"

namespace fp8d::client {

// Whether `got` is fp32 and has at least this signal to noise ratio.
inline testing::AssertionResult Within(double decibels, const Tensor& got,
                                       const reference::Values& expected) {
  if (got.floats().size() != expected.size()) {
    return testing::AssertionFailure() << Name(got.dtype()) << " " << ToString(got.shape())
                                       << " came where " << expected.size() << " floats were due";
  }
  double signal = 0;
  double noise = 0;
  for (size_t i = 0; i < expected.size(); ++i) {
    signal += expected[i] * expected[i];
    noise += std::pow(got.floats()[i] - expected[i], 2);
  }
  if (noise <= signal * std::pow(10, -decibels / 10)) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "only " << 10 * std::log10(signal / noise) << " dB";
}

// A random fp32 model with one batch, on a server and in the reference. Its stages are spelled
// with `l` for a layer, `s` for SwiGLU, `n` for LayerNorm and `r` for RMSNorm; `N` and `R` add the
// residual. Each stage gives `width` columns, or twice as many before SwiGLU.
class TestModel {
 public:
  TestModel(const Client& client, std::string_view spelling, Recipe recipe, int64_t rows = 37,
            int64_t width = 72)
      : session(Must(client.CreateSession())), expected(spelling.size()), rows_(rows) {
    for (size_t i = 0; i < spelling.size(); ++i) {
      expected[i].in = spelling[i] == 's' ? 2 * width : width;
      expected[i].out = spelling.substr(i + 1).starts_with('s') ? 2 * width : width;
      stages.push_back(MakeStage(spelling[i], recipe, expected[i]));
    }
    x_ = Random(rows * expected.front().in, 0, 1);
    dy_ = Random(rows * width, 0, 1);
    output = reference::Forward(expected, x_);
    grad_input = reference::Backward(expected, dy_);
  }

  Block block() const { return Must(session.CreateBlock(stages)); }
  const Linear& layer(size_t stage = 0) const { return std::get<Linear>(stages.at(stage)); }
  TensorView x() const { return AsRows(x_, rows_); }
  TensorView dy() const { return AsRows(dy_, rows_); }

  void ExpectGradients(double decibels, const BackwardResult& got) const {
    EXPECT_EQ(got.grad_input.shape(), x().shape);
    EXPECT_TRUE(Within(decibels, got.grad_input, grad_input));
    ASSERT_EQ(got.gradients.size(), expected.size());
    for (size_t i = 0; i < expected.size(); ++i) {
      EXPECT_TRUE(Within(decibels, got.gradients[i].weight, expected[i].grad_weight))
          << "stage " << i;
      EXPECT_TRUE(Within(decibels, got.gradients[i].bias, expected[i].grad_bias)) << "stage " << i;
    }
  }

  Session session;
  std::vector<Stage> stages;
  std::vector<reference::Stage> expected;
  reference::Values output;
  reference::Values grad_input;

 private:
  static TensorView AsRows(const std::vector<float>& values, int64_t rows) {
    return TensorView::Of(values, {rows, std::ssize(values) / rows});
  }
  static TensorView AsVector(const std::vector<float>& values) {
    return TensorView::Of(values, {std::ssize(values)});
  }

  std::vector<float> Random(size_t count, float mean, float deviation) {
    std::vector<float> values = Normal(count, ++seed_);
    for (float& value : values) value = mean + deviation * value;
    return values;
  }

  Stage MakeStage(char letter, Recipe recipe, reference::Stage& s) {
    using enum reference::Stage::Kind;
    if (letter == 's') {
      s.kind = kSwiGlu;
      return SwiGluStage{};
    }
    if (letter == 'l') {
      s.weight = Random(s.out * s.in, 0, 1 / std::sqrt(static_cast<float>(s.in)));
      s.bias = Random(s.out, 0, 0.2F);
      return Must(session.CreateLinear("fc" + std::to_string(stages.size()),
                                       AsRows(s.weight, static_cast<int64_t>(s.out)),
                                       {.bias = AsVector(s.bias), .recipe = recipe}));
    }
    s.kind = letter == 'n' || letter == 'N' ? kLayerNorm : kRmsNorm;
    s.add_residual = letter == 'N' || letter == 'R';
    s.weight = Random(s.in, 1, 0.2F);
    NormStage norm{
        .kind = NormKind::kRms, .weight = AsVector(s.weight), .add_residual = s.add_residual};
    if (s.kind == kLayerNorm) {
      s.bias = Random(s.in, 0, 0.2F);
      norm.kind = NormKind::kLayer;
      norm.bias = AsVector(s.bias);
    }
    return norm;
  }

  int64_t rows_;
  unsigned seed_ = 0;
  std::vector<float> x_;
  std::vector<float> dy_;
};

}  // namespace fp8d::client

#endif  // FP8D_TESTS_CLIENT_TEST_MODEL_H_
