#include "tests/kernels/cast_case.h"

namespace fp8d {
namespace {

FP8D_KERNEL_SUITE(Casts);

constexpr int64_t kSides[] = {1, 2, 7, 8, 15, 19, 32, 111, 128, 129, 136, 256, 264, 385};
constexpr Producer kProducers[] = {Producer::kLayerNorm, Producer::kRmsNorm, Producer::kSwiGlu};

TargetCase RandomTarget(KernelTest& test, Group group, double deviation) {
  TargetCase t{{test.Pick(kFormats), test.Below(4) == 0, group == kMxGroup}, group};
  if (test.Below(3) == 0 && group != kMxGroup) {
    (group.is_tensor() ? t.tensor_scale : t.given_scale) =
        static_cast<float>(reference::Largest(t.rule.format) / deviation / 3);
  }
  t.transposed = test.Below(2) == 0;
  t.data = !t.transposed || test.Below(2) == 0;
  return t;
}

CastCase RandomCase(KernelTest& test, int64_t rows, int64_t cols, Group group,
                    Producer producer = Producer::kNone) {
  CastCase c{rows, cols, test.Pick(kWideTypes), test.Pick({0, 0, 0, 8, 3}),
             test.Pick({0, 0, 0, 0, 0, 1, 2, 3, 4, 7})};
  const double deviation = producer == Producer::kNone ? test.Pick({1e-6, 0.02, 1.0, 300.0}) : 2;
  c.input = test.Normal(c.dtype, c.stored_size(), deviation, deviation / 4);
  c.target = RandomTarget(test, group, deviation);
  c.statistics = test.Below(4) == 0;
  c.producer = producer;
  if (producer == Producer::kNone) {
    for (int64_t i = test.Pick({0, 0, 1, 9}); i > 0; --i) {
      reference::Put(c.input, c.dtype, test.Below(c.stored_size()),
                     test.Pick({reference::kNan, reference::kInfinity, -reference::kInfinity}));
    }
    return c;
  }
  const bool norm = producer != Producer::kSwiGlu;
  c.vector_dtype = test.Pick(kWideTypes);
  if (!norm || test.Below(2) == 0) c.second = test.Normal(c.dtype, c.stored_size());
  if (norm && test.Below(3) > 0) c.weight = test.Normal(c.vector_dtype, cols, 0.2, 1);
  if (norm && test.Below(2) == 0) c.bias = test.Normal(c.vector_dtype, cols, 0.2);
  return c;
}

TEST_P(Casts, RandomShapesStridesTypesAndGroups) {
  for (int round = 0; round < 30; ++round) {
    std::vector<CastCase> batch(Pick({1, 1, 1, 40}));
    for (CastCase& c : batch) c = RandomCase(*this, Pick(kSides), Pick(kSides), Pick(kEveryGroup));
    CheckCasts(*this, batch);
  }
}

TEST_P(Casts, RandomProducers) {
  for (int round = 0; round < 30; ++round) {
    std::vector<CastCase> batch(Pick({1, 1, 1, 30}));
    for (CastCase& c : batch) {
      c = RandomCase(*this, Pick(kSides), Pick({15, 64, 111, 264, 512}), Pick(kEveryGroup),
                     Pick(kProducers));
    }
    CheckCasts(*this, batch);
  }
}

TEST_P(Casts, AllThatALayerWantsFromOneRead) {
  using enum Producer;
  for (int round = 0; round < 250; ++round) {
    const Producer producer = Pick({kNone, kLayerNorm, kRmsNorm, kSwiGlu, kLayerNormBackward,
                                    kRmsNormBackward, kSwiGluBackward});
    // Any producer's case has only finite values, which column sums need.
    CastCase c = RandomCase(*this, Pick(kSides), Pick({30, 48, 222, 256, 1040}), Pick(kEveryGroup),
                            producer == kLayerNorm || producer == kRmsNorm ? producer : kSwiGlu);
    c.producer = producer;
    c.statistics = false;
    c.sums = Below(2) == 0;
    if (producer == kNone) c.second.clear();
    if (c.is_norm_backward() && Below(2) == 0) c.weight = Normal(c.vector_dtype, c.cols, 0.2, 1);
    if (c.is_norm_backward() && Below(2) == 0) c.addend = Normal(c.dtype, c.stored_size());
    if (Below(4) == 0) c.target.reset();
    if (c.target && Below(3) > 0) c.twin = RandomTarget(*this, Pick(kEveryGroup), 2);
    if (!c.target || Below(3) == 0) c.wide = Pick(kWideTypes);
    CheckCasts(*this, {c});
  }
}

// Lone, aligned casts with no ragged columns have kernels of their own on a GPU.
CastCase DenseCase(KernelTest& test, int64_t rows, int64_t cols, DType dtype, Group group,
                   Producer producer) {
  CastCase c{rows, cols, dtype, test.Pick({0, 0, 8})};
  c.input = test.Normal(dtype, c.stored_size(), 2, 0.5);
  c.target = RandomTarget(test, group, 1);
  c.target->given_scale = 0;
  c.producer = producer;
  c.vector_dtype = dtype;
  c.transposed_alignment = kMatmulAlignment;
  if (producer == Producer::kNone) {
    reference::Put(c.input, dtype, test.Below(cols), reference::kInfinity);
    return c;
  }
  const bool norm = producer == Producer::kLayerNorm || producer == Producer::kRmsNorm;
  if (!norm || test.Below(2) == 0) c.second = test.Normal(dtype, c.stored_size());
  if (norm && test.Below(3) > 0) c.weight = test.Normal(dtype, cols, 0.2, 1);
  if (norm && test.Below(2) == 0) c.bias = test.Normal(dtype, cols, 0.2);
  return c;
}

TEST_P(Casts, DenseRows) {
  for (int round = 0; round < 80; ++round) {
    const bool large = round % 4 == 0;
    const DType dtype = round % 8 == 0 ? DType::kFp32 : DType::kBf16;
    const Producer producer = Below(3) == 0 ? Producer::kNone : Pick(kProducers);
    const Group group = producer == Producer::kNone ? Pick({kRowGroup, k1x128Group, kMxGroup})
                                                    : Pick({kTensorGroup, kTensorGroup, kRowGroup});
    const int64_t cols = large ? Pick({2048, 5120, 32768}) : Pick({256, 1024, 8192});
    CastCase c = DenseCase(*this, large ? (1 << 20) / cols + 1 : 3, cols, dtype, group, producer);
    c.target->data = true;
    c.target->transposed = false;
    if (producer != Producer::kNone && Below(4) == 0) {
      c.target.reset();
      c.wide = dtype;
    }
    CheckCasts(*this, {c});
  }
}

// A CPU casts two blocks of bf16 together.
TEST_P(Casts, AnOddCountOfMxBlocks) {
  for (const int64_t blocks : {3, 67}) {
    CastCase c = DenseCase(*this, 5, 32 * blocks, DType::kBf16, kMxGroup, Producer::kNone);
    c.target->data = true;
    c.target->transposed = false;
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, DenseTiles) {
  using enum Producer;
  for (int round = 0; round < 60; ++round) {
    const Producer producer = Pick({kNone, kSwiGlu, kSwiGluBackward, kRmsNorm, kLayerNorm});
    const bool large = round % 4 == 0;  // A small dynamic cast takes the general kernel.
    const int64_t rows = large ? Pick({1408, 1411}) : Pick({1, 77, 128, 200, 384});
    CastCase c = DenseCase(*this, rows, large ? 768 : Pick({256, 768}), DType::kBf16, kTensorGroup,
                           producer);
    if (Source{.producer = producer}.is_norm()) c.second.clear();
    c.target->transposed = true;
    if (large) c.target->tensor_scale = 0;
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, ShortColumns) {
  for (int round = 0; round < 30; ++round) {
    CastCase c = DenseCase(*this, Pick({128, 384}), Pick({32, 96, 1024}), DType::kBf16, k128x1Group,
                           Producer::kNone);
    reference::Put(c.input, c.dtype, Below(c.stored_size()), reference::kNan);
    c.target->data = true;
    c.target->transposed = false;
    c.target->totals = Below(2) == 0;
    c.statistics = Below(4) == 0;
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, ALargeDynamicCastInBothLayouts) {
  for (const int64_t cols : {1024, 1027}) {
    for (const bool totals : {false, true}) {
      CastCase c = DenseCase(*this, 1100, cols, DType::kFp32, kTensorGroup, Producer::kNone);
      c.pad = 0;
      c.input.resize(c.stored_size() * sizeof(float));
      c.target = TargetCase{.transposed = true, .totals = totals};
      CheckCasts(*this, {c, c});
      CheckCasts(*this, {c});
    }
  }
}

TEST_P(Casts, Activations) {
  using enum Activation;
  for (int round = 0; round < 90; ++round) {
    CastCase c =
        RandomCase(*this, Pick(kSides), Pick({30, 222, 256}), Pick(kEveryGroup), Producer::kSwiGlu);
    c.producer = Pick({Producer::kActivation, Producer::kActivationBackward});
    c.activation = Pick({kSilu, kGelu, kGeluTanh});
    c.statistics = false;
    c.sums = Below(3) == 0;
    if (Below(3) == 0) c.second.clear();
    if (c.producer != Producer::kActivation && Below(2) == 0) {
      c.third = Normal(c.dtype, c.stored_size());
    }
    if (Below(3) == 0) c.twin = RandomTarget(*this, Pick(kEveryGroup), 2);
    if (Below(3) == 0) c.wide = Pick(kWideTypes);
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, AnRmsNormsGradientWithNoCast) {
  for (int round = 0; round < 40; ++round) {
    const DType dtype = Pick({DType::kBf16, DType::kFp32});
    CastCase c = DenseCase(*this, Pick({1, 31, 32, 67}), Pick({256, 768, 1024, 4096, 8192}), dtype,
                           kTensorGroup, Producer::kRmsNormBackward);
    c.target.reset();
    c.vector_dtype = Pick({dtype, DType::kFp32});
    c.bias_gradient = false;
    c.weight_gradient = Below(4) > 0;
    if (Below(4) > 0) c.weight = Normal(c.vector_dtype, c.cols, 0.2, 1);
    if (Below(2) == 0) c.addend = Normal(dtype, c.stored_size());
    if (!c.weight_gradient || Below(4) > 0) c.wide = dtype;
    CheckCasts(*this, {c});
  }
}

// Gives a tensor-wide target a history that is empty, fits, is too low, or is far too high.
void Guard(KernelTest& test, CastCase& c) {
  float amax = 0;
  for (const float value : ValuesOf(c).values) {
    if (std::isfinite(value)) amax = std::max(amax, std::abs(value));
  }
  TargetCase& t = *c.target;
  t.rule.margin = test.Pick<uint8_t>({0, 0, 2});
  t.history_amax = amax * test.Pick({0.0f, 1.0f, 3.0f, 0.1f, 40.0f});
  t.tensor_scale = t.history_amax > 0 ? ScaleFromAmax(t.history_amax, t.rule) : 0;
  t.stored = t.tensor_scale == 0 || test.Below(2) == 0;
  t.recast =
      test.Pick({Recast::kIfMisfit, Recast::kIfMisfit, Recast::kIfClipped, Recast::kIfNoScale});
  t.totals = test.Below(2) == 0;
  t.records = t.totals && test.Below(2) == 0;
  t.siblings = t.totals ? static_cast<int>(test.Below(kMaxSiblings)) : 0;
}

TEST_P(Casts, TheGuardInEveryKernel) {
  using enum Producer;
  for (int round = 0; round < 40; ++round) {
    std::vector<CastCase> batch(Pick({1, 1, 1, 20}));
    for (CastCase& c : batch) {
      c = RandomCase(*this, Pick(kSides), Pick({15, 64, 264}), kTensorGroup,
                     Pick({kNone, kNone, kLayerNorm, kRmsNorm, kSwiGlu}));
      Guard(*this, c);
    }
    CheckCasts(*this, batch);
  }
  for (int round = 0; round < 80; ++round) {
    const Producer producer = Pick({kNone, kSwiGlu, kSwiGluBackward, kRmsNorm, kRmsNormBackward});
    CastCase c =
        DenseCase(*this, Pick({128, 256}), Pick({256, 768}), DType::kBf16, kTensorGroup, producer);
    c.sums = producer != kNone && Below(4) == 0;
    Guard(*this, c);
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, TheGuardOfMoreRowsThanBlocks) {
  for (const Producer producer : {Producer::kRmsNorm, Producer::kLayerNorm, Producer::kSwiGlu}) {
    CastCase c = DenseCase(*this, 1030, 2048, DType::kBf16, kTensorGroup, producer);
    c.target = TargetCase{.tensor_scale = 448, .recast = Recast::kIfMisfit, .history_amax = 1};
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, ZeroingKeepsToItsRows) {
  for (int round = 0; round < 40; ++round) {
    const int64_t rows = Pick({1, 3, 300});
    const int64_t bytes = Pick({1, 15, 16, 100, 4096});
    const int64_t pitch = bytes + Pick({0, 5, 16});
    auto* memory = Poisoned<uint8_t>(rows * pitch, Pick({0, 3}));
    stream().ZeroRows({memory, pitch}, rows, bytes);
    Finish();
    Bytes expected(rows * pitch, kPoison);
    for (int64_t row = 0; row < rows; ++row) std::fill_n(&expected[row * pitch], bytes, 0);
    EXPECT_TRUE(Download(memory, expected.size()) == expected);
    FreeAll();
  }
}

TEST_P(Casts, SiblingsShareTheirLaunches) {
  for (int round = 0; round < 60; ++round) {
    const bool is_swiglu = round % 2 == 0;
    const bool guarded = Below(3) > 0;
    const auto make = [&](Producer producer) {
      CastCase c = DenseCase(*this, Pick({8, 77, 256}), Pick({128, 384}), DType::kBf16,
                             kTensorGroup, producer);
      c.target->rule.format = is_swiglu || round % 4 == 1 ? Format::kE5M2 : Format::kE4M3;
      c.target->tensor_scale = 0;
      return c;
    };
    std::vector<CastCase> cases(2, make(Producer::kSwiGlu));
    cases[0].producer = Producer::kActivationBackward;
    cases[0].third = Normal(DType::kBf16, cases[0].stored_size());
    if (!is_swiglu) {
      cases.resize(Pick({2, 3}));
      for (CastCase& c : cases) c = make(Producer::kNone);
    }
    for (CastCase& c : cases) {
      if (guarded) Guard(*this, c);
    }
    if (round % 3 == 0 && round % 8 != 4) {
      for (CastCase& c : cases) reference::Put(c.input, c.dtype, 5, reference::kNan);
    }
    if (round % 8 == 4) cases[0].wide = cases[1].wide = DType::kBf16;
    if (round % 4 == 2) {
      CastCase& values = cases.emplace_back(cases[0]);
      values.producer = Producer::kSwiGlu;
      values.second = std::exchange(values.third, {});
      values.target =
          TargetCase{.rule = {.format = Format::kE4M3}, .tensor_scale = 64, .transposed = true};
    }
    const Timeline timeline = CheckSiblingCasts(*this, cases);
    if (!backend().is_host()) {
      EXPECT_EQ(timeline.kernels.size(), 2);
    }
  }
}

TEST_P(Casts, SiblingsThatAreNotAlike) {
  for (int round = 0; round < 20; ++round) {
    std::vector<CastCase> cases = {
        DenseCase(*this, 128, 256, DType::kBf16, kTensorGroup, Producer::kNone),
        RandomCase(*this, Pick(kSides), Pick(kSides), Pick(kEveryGroup))};
    if (Below(2) == 0) std::swap(cases[0], cases[1]);
    CheckSiblingCasts(*this, cases);
  }
}

TEST_P(Casts, TheGuardsBoundsAreExact) {
  CastCase c{.rows = 1, .cols = 8, .input = Bytes(8 * sizeof(float))};
  c.target = TargetCase{.tensor_scale = 1, .recast = Recast::kIfMisfit, .history_amax = 448};
  for (const float amax :
       {0.0f, 28.0f, std::nextafter(28.0f, 0.0f), 464.0f, std::nextafter(464.0f, 500.0f)}) {
    reference::Put(c.input, c.dtype, 3, -amax);
    CheckCasts(*this, {c});
  }
}

// More blocks than the guard launches, so each of its own takes several.
TEST_P(Casts, ALargeRecast) {
  if (GetParam() == std::string("portable")) GTEST_SKIP() << "no different from cpu";
  CastCase c{.rows = 4224, .cols = 4096, .dtype = DType::kBf16};
  c.input = Normal(c.dtype, c.stored_size());
  for (const bool transposed : {false, true}) {
    c.target = TargetCase{.tensor_scale = 448,
                          .data = !transposed,
                          .transposed = transposed,
                          .recast = Recast::kIfMisfit,
                          .totals = true};
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, DynamicCastsCountInTheirTotals) {
  for (int round = 0; round < 60; ++round) {
    const Group group = Pick(kEveryGroup);
    CastCase c = round % 2 == 0 ? RandomCase(*this, Pick(kSides), Pick(kSides), group)
                                : DenseCase(*this, 128, 256, DType::kBf16, group, Producer::kNone);
    c.target->tensor_scale = c.target->given_scale = 0;
    c.target->totals = true;
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, WideRows) {
  std::vector<CastCase> batch;
  for (const int64_t cols : {989, 4096, 4099, 14336, 32768, 32776, 65536}) {
    for (const Group group : {kTensorGroup, kRowGroup, kMxGroup}) {
      for (const Producer producer : {Producer::kNone, Pick(kProducers), Pick(kProducers)}) {
        batch.push_back(RandomCase(*this, 3, cols, group, producer));
        if (Below(4) > 0) batch.back().target = TargetCase{batch.back().target->rule, group};
      }
    }
  }
  CheckCasts(*this, batch);
}

// More tiles than the GPU measures ahead of casting, in strips of which the last is narrow.
TEST_P(Casts, GroupsThatSpanManyTiles) {
  if (GetParam() == std::string("portable")) GTEST_SKIP() << "no different from cpu";
  CastCase c{.rows = 3208, .cols = 3144, .dtype = DType::kBf16};
  c.input = Normal(c.dtype, c.stored_size());
  for (const Group group : {kTensorGroup, kRowGroup, kColumnGroup}) {
    c.target = TargetCase{.group = group, .transposed = true};
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, ZerosAndALoneValueGiveFiniteScales) {
  CastCase c{.rows = 256, .cols = 256, .input = Bytes(256 * 256 * sizeof(float))};
  for (const double lone : {0.0, 3.0}) {
    reference::Put(c.input, c.dtype, 200 * 256 + 77, lone);
    for (const Group group : kEveryGroup) {
      c.target = TargetCase{{.e8m0 = group == kMxGroup}, group};
      CheckCasts(*this, {c});
    }
  }
}

TEST_P(Casts, ANormOfALargeMeanLosesNoPrecision) {
  for (const bool transposed : {false, true}) {
    CheckCasts(*this, {{.rows = 8,
                        .cols = 4096,
                        .input = Normal(DType::kFp32, 8 * 4096, 1, 30),
                        .target = TargetCase{.transposed = transposed},
                        .producer = Producer::kLayerNorm}});
  }
}

TEST_P(Casts, ANonfiniteInputSpoilsOnlyItsRowOfANorm) {
  for (const bool transposed : {false, true}) {
    CastCase c{.rows = 9, .cols = 111, .input = Normal(DType::kFp32, 9 * 111)};
    c.producer = Producer::kLayerNorm;
    c.target->transposed = transposed;
    reference::Put(c.input, c.dtype, 4 * 111 + 5, reference::kInfinity);
    CheckCasts(*this, {c});
  }
}

TEST_P(Casts, ABatchTakesAFixedNumberOfLaunches) {
  for (const bool payload : {false, true}) {
    std::vector<CastCase> batch(300);
    for (CastCase& c : batch) {
      c = {.rows = 1 + Below(40), .cols = 8 * (1 + Below(90)), .dtype = DType::kBf16};
      c.input = Normal(c.dtype, c.stored_size());
      c.target->data = payload;
    }
    const Timeline timeline = CheckCasts(*this, batch);
    if (!backend().is_host()) {
      EXPECT_EQ(timeline.kernels.size(), payload ? 2 : 1);
    }
  }
}

TEST_P(Casts, MoreThanTwoToThe31Elements) {
  if (GetParam() == std::string("portable")) GTEST_SKIP() << "no different from cpu";
  constexpr int64_t kRows = 65537;
  constexpr int64_t kCols = 32768;
  constexpr int64_t kLast = kRows * kCols - 1;
  constexpr uint16_t kSeven = 0x40E0;
  uint8_t* input = Allocate(2 * kRows * kCols);
  uint8_t* payload = Allocate(kRows * kCols);
  stream().Zero(input, 2 * kRows * kCols);
  stream().Copy(input + 2 * kLast, &kSeven, sizeof kSeven);
  for (const auto& [group, transposed] :
       {std::pair(kTensorGroup, false), {kRowGroup, false}, {kColumnGroup, true}}) {
    const int64_t groups = group.Count(kRows, kCols);
    CastJob job{
        .source = {.rows = kRows, .cols = kCols, .dtype = DType::kBf16, .input = {input, kCols}},
        .target = {.layout = ScaleLayout::RowMajor(group, kCols),
                   .scale = Poisoned<float>(groups),
                   .tally = Zeroed<Tally>()}};
    (transposed ? job.target.transposed : job.target.data) = {payload, transposed ? kRows : kCols};
    job.target.scratch = Zeroed<uint8_t>(backend().ScratchBytes(kRows, kCols, group));
    Bytes last(2, kPoison);
    stream().Copy(payload + kLast - 1, last.data(), last.size());
    stream().Cast({{job}});
    stream().Copy(last.data(), payload + kLast - 1, last.size());
    EXPECT_EQ(Download(job.target.scale, groups).back(), 64) << Name(group);
    EXPECT_EQ(last, (Bytes{0, 0x7E})) << Name(group);
  }
}

}  // namespace
}  // namespace fp8d
