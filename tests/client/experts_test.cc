#include <cmath>
#include <cstdint>
#include <vector>

#include "tests/client/fixture.h"
#include "tests/client/replica.h"
#include "tests/client/test_model.h"

namespace fp8d::client {
namespace {

// Random experts and one batch, on a server and in fp64. No token chooses the last expert.
class Mixture {
 public:
  static constexpr int64_t kExperts = 4, kTokens = 150, kTopK = 2, kWidth = 128, kHidden = 48;

  Mixture(const Client& client, Recipe recipe)
      : session(Must(client.CreateSession())),
        gate_up(Must(session.CreateLinear("moe.gate_up_proj", w13(), {.recipe = recipe}))),
        down(Must(session.CreateLinear("moe.down_proj", w2(), {.recipe = recipe}))),
        experts(Must(session.CreateExperts(gate_up, down))) {
    for (int64_t i = 0; i < kTokens * kTopK; ++i) choices.push_back(i * i / 3 % (kExperts - 1));
  }

  TensorView x() const { return TensorView::Of(x_, {kTokens, kWidth}); }
  TensorView dy() const { return TensorView::Of(dy_, {kTokens, kWidth}); }
  TensorView router() const { return TensorView::Of(router_, {kTokens, kTopK}); }
  TensorView w13() const { return TensorView::Of(w13_, {kExperts, 2 * kHidden, kWidth}); }
  TensorView w2() const { return TensorView::Of(w2_, {kExperts, kWidth, kHidden}); }

  absl::StatusOr<ForwardResult> Forward() const {
    return experts.Forward(x(), choices, router(), {.keep = true});
  }

  void ExpectTrains() const {
    // A gradient has passed through three products, one of them in E5M2.
    constexpr double kDecibels = 18;
    const Exact exact = Differentiate();
    ForwardResult y = Must(Forward());
    EXPECT_TRUE(Within(kDecibels, y.output, exact.y));
    const BackwardResult d = Must(experts.Backward(y.handle, dy()));
    EXPECT_TRUE(Within(kDecibels, d.grad_input, exact.dx));
    EXPECT_TRUE(Within(kDecibels, d.grad_router_weights, exact.router));
    EXPECT_TRUE(Within(kDecibels, d.gradients.at(0).weight, exact.w13));
    EXPECT_TRUE(Within(kDecibels, d.gradients.at(1).weight, exact.w2));
    EXPECT_EQ(d.gradients.at(1).weight.shape(), w2().shape);
    EXPECT_EQ(Must(session.DropHandles()), 0);
  }

 private:
  struct Exact {
    reference::Values y, dx, router, w13, w2;
  };

  static std::vector<float> Scaled(int64_t count, unsigned seed, float deviation) {
    std::vector<float> values = Normal(count, seed);
    for (float& value : values) value *= deviation;
    return values;
  }

  Exact Differentiate() const {
    using reference::Values;
    Exact to{Values(x_.size()), Values(x_.size()), Values(router_.size()), Values(w13_.size()),
             Values(w2_.size())};
    for (int64_t choice = 0; choice < kTokens * kTopK; ++choice) {
      for (int64_t unit = 0; unit < kHidden; ++unit) AddUnit(choice, unit, to);
    }
    return to;
  }

  // What one hidden unit of one chosen expert adds.
  void AddUnit(int64_t choice, int64_t unit, Exact& to) const {
    const int64_t token = choice / kTopK * kWidth;
    const int64_t gate_row = (choices[choice] * 2 * kHidden + unit) * kWidth;
    const int64_t up_row = gate_row + kHidden * kWidth;
    const int64_t column = choices[choice] * kWidth * kHidden + unit;
    double gate = 0;
    double up = 0;
    double grad = 0;
    for (int64_t k = 0; k < kWidth; ++k) {
      gate += double{w13_[gate_row + k]} * x_[token + k];
      up += double{w13_[up_row + k]} * x_[token + k];
      grad += double{w2_[column + k * kHidden]} * dy_[token + k];
    }
    const double weight = router_[choice];
    const double sigmoid = 1 / (1 + std::exp(-gate));
    const double hidden = gate * sigmoid * up;
    const double grad_gate = weight * grad * up * sigmoid * (1 + gate * (1 - sigmoid));
    const double grad_up = weight * grad * gate * sigmoid;
    to.router[choice] += grad * hidden;
    for (int64_t k = 0; k < kWidth; ++k) {
      to.y[token + k] += weight * hidden * w2_[column + k * kHidden];
      to.dx[token + k] += grad_gate * w13_[gate_row + k] + grad_up * w13_[up_row + k];
      to.w13[gate_row + k] += grad_gate * x_[token + k];
      to.w13[up_row + k] += grad_up * x_[token + k];
      to.w2[column + k * kHidden] += weight * hidden * dy_[token + k];
    }
  }

  const std::vector<float> x_ = Normal(kTokens * kWidth, 1);
  const std::vector<float> dy_ = Normal(kTokens * kWidth, 2);
  const std::vector<float> router_ = Normal(kTokens * kTopK, 3);
  const std::vector<float> w13_ = Scaled(kExperts * 2 * kHidden * kWidth, 4, 0.1F);
  const std::vector<float> w2_ = Scaled(kExperts * kWidth * kHidden, 5, 0.1F);

 public:
  Session session;
  const Linear gate_up;
  const Linear down;
  const Experts experts;
  std::vector<int64_t> choices;
};

TEST_P(ClientTest, TrainsExperts) {
  for (const Recipe recipe : {Recipe::kDelayed, Recipe::kTensorwise, Recipe::kBlockwise}) {
    SCOPED_TRACE(Name(recipe));
    Mixture mixture(client(), recipe);
    for (int step = 0; step < 2; ++step) {
      mixture.ExpectTrains();
      Must(mixture.session.Step());
    }
  }
}

TEST_P(ClientTest, TrainsExpertsThatAreOverTheMessageLimit) {
  const Mixture mixture(small_client(), Recipe::kDelayed);
  mixture.ExpectTrains();
  const Linear found = Must(mixture.session.GetLinear("moe.gate_up_proj"));
  EXPECT_EQ(found.experts(), Mixture::kExperts);
  EXPECT_TRUE(Same(Must(found.GetWeights()).weight, Must(Tensor::CopyOf(mixture.w13()))));
}

TEST_P(ClientTest, RunsExpertsOnTensorsThatStayOnTheServer) {
  const Mixture mixture(client(), Recipe::kTensorwise);
  const Session& session = mixture.session;
  ForwardResult sent = Must(mixture.Forward());
  const BackwardResult expected = Must(mixture.experts.Backward(sent.handle, mixture.dy()));

  const ServerTensor y = Must(session.Allocate(DType::kFp32, mixture.x().shape));
  const ServerTensor dw13 = Must(session.Allocate(DType::kFp32, mixture.w13().shape));
  const ServerTensor dw2 = Must(session.Allocate(DType::kFp32, mixture.w2().shape));
  ForwardResult kept = Must(mixture.experts.Forward(
      Must(session.Upload(mixture.x())), mixture.choices, Must(session.Upload(mixture.router())),
      {.keep = true, .output_to = y}));
  const BackwardResult got = Must(mixture.experts.Backward(
      kept.handle, mixture.dy(), {.skip_grad_input = true, .grad_weights_to = {dw13, dw2}}));
  EXPECT_TRUE(Same(Must(y.Read()), sent.output));
  EXPECT_TRUE(Same(Must(dw13.Read()), expected.gradients.at(0).weight));
  EXPECT_TRUE(Same(Must(dw2.Read()), expected.gradients.at(1).weight));
  EXPECT_TRUE(Same(got.grad_router_weights, expected.grad_router_weights));
  EXPECT_TRUE(got.grad_input.empty());
}

TEST_P(ClientTest, RefusesBadExpertsByName) {
  using enum absl::StatusCode;
  Mixture mixture(client(), Recipe::kDelayed);
  EXPECT_TRUE(Fails(mixture.session.CreateExperts(mixture.down, mixture.gate_up), kInvalidArgument,
                    "gate_up is [4, 128, 48] and down is [4, 96, 128]"));
  ForwardResult y = Must(mixture.Forward());
  EXPECT_TRUE(Fails(mixture.experts.Backward(y.handle, mixture.dy(),
                                             {.weight_gradient = WeightGradient::kAccumulate}),
                    kInvalidArgument, "does not accumulate"));
  mixture.choices[15] = Mixture::kExperts;
  EXPECT_TRUE(Fails(mixture.Forward(), kInvalidArgument, "token 7 has expert 4 at position 1"));
  mixture.choices.pop_back();
  EXPECT_TRUE(Fails(mixture.Forward(), kInvalidArgument, "choices: 2392 bytes given"));
}

TEST_P(ClientTest, RestoresExpertsAfterARestart) {
  Replica server(Storage::kStore, {}, GetParam());
  Mixture mixture(Must(Client::Connect(server.address())), Recipe::kDelayed);
  Must(mixture.Forward());
  Must(mixture.session.Step());
  ForwardResult before = Must(mixture.Forward());
  server.Restart();
  EXPECT_TRUE(NeedsRestartStep(mixture.experts.Backward(before.handle, mixture.dy()).status()));
  Must(mixture.session.RestartStep());
  EXPECT_TRUE(Same(Must(mixture.Forward()).output, before.output));
}

}  // namespace
}  // namespace fp8d::client
