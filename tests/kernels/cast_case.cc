#include "tests/kernels/cast_case.h"

#include <numeric>

#include "absl/strings/str_cat.h"

namespace fp8d {
namespace {

constexpr float kEps = 1e-5f;

std::string Describe(const CastCase& c) {
  const TargetCase& t = c.target;
  return absl::StrCat(Name(c.dtype), " [", c.rows, ", ", c.cols, "] pad ", c.pad, " skew ", c.skew,
                      " producer ", c.producer, " second ", !c.second.empty(), " to ",
                      Name(t.rule.format), " by ", Name(t.group), " scale ", t.tensor_scale, "/",
                      t.given_scale, " data ", t.data, " transposed ", t.transposed);
}

double At(const CastCase& c, const Bytes& matrix, int64_t row, int64_t col) {
  return matrix.empty() ? 0 : reference::Get(matrix, c.dtype, row * (c.cols + c.pad) + col);
}

float SumAt(const CastCase& c, int64_t row, int64_t col) {
  return static_cast<float>(At(c, c.input, row, col)) +
         static_cast<float>(At(c, c.second, row, col));
}

std::vector<double> NormalizedRow(const CastCase& c, int64_t row) {
  std::vector<double> x(c.cols);
  for (int64_t col = 0; col < c.cols; ++col) x[col] = SumAt(c, row, col);
  const auto cols = static_cast<double>(c.cols);
  const double mean =
      c.producer == Producer::kLayerNorm ? std::reduce(x.begin(), x.end()) / cols : 0;
  for (double& value : x) value -= mean;
  const double rms =
      std::sqrt(std::inner_product(x.begin(), x.end(), x.begin(), 0.0) / cols + kEps);
  for (int64_t col = 0; col < c.cols; ++col) {
    x[col] /= rms;
    if (!c.weight.empty()) x[col] *= reference::Get(c.weight, c.vector_dtype, col);
    if (!c.bias.empty()) x[col] += reference::Get(c.bias, c.vector_dtype, col);
  }
  return x;
}

// The values to cast, computed in fp64, with no padding.
std::vector<float> ValuesOf(const CastCase& c) {
  std::vector<float> values;
  values.reserve(c.rows * c.cols);
  const bool norm = c.producer == Producer::kLayerNorm || c.producer == Producer::kRmsNorm;
  for (int64_t row = 0; row < c.rows; ++row) {
    const std::vector<double> normalized = norm ? NormalizedRow(c, row) : std::vector<double>();
    for (int64_t col = 0; col < c.cols; ++col) {
      double value = norm ? normalized[col] : At(c, c.input, row, col);
      if (c.producer == Producer::kSwiGlu)
        value *= At(c, c.second, row, col) / (1 + std::exp(-value));
      values.push_back(static_cast<float>(value));
    }
  }
  return values;
}

float GivenScale(const TargetCase& t, int64_t index) {
  return t.given_scale * static_cast<float>(1 + index % 8);
}

Target UploadTarget(KernelTest& test, const CastCase& c, const TargetCase& t) {
  const int64_t groups = t.group.Count(c.rows, c.cols);
  Target target{.rule = t.rule,
                .tensor_scale = t.tensor_scale,
                .layout = ScaleLayout::RowMajor(t.group, c.cols),
                .tally = test.Zeroed<Tally>()};
  if (t.data) target.data = {test.Poisoned<uint8_t>(c.stored_size(), c.skew), c.cols + c.pad};
  if (t.transposed) {
    target.transposed = {test.Poisoned<uint8_t>(c.cols * (c.rows + c.pad), c.skew), c.rows + c.pad};
  }
  if (!target.has_payload()) return target;
  target.scale = test.Poisoned<float>(groups);
  target.scale_inv = test.Poisoned<float>(groups);
  if (!t.group.is_tensor()) target.amax = test.Poisoned<float>(groups);
  if (t.rule.e8m0) target.e8m0 = test.Poisoned<uint8_t>(groups);
  if (t.given_scale > 0) {
    Bytes table(groups * sizeof(float));
    for (int64_t i = 0; i < groups; ++i) reference::Put(table, DType::kFp32, i, GivenScale(t, i));
    target.group_scales = test.Upload<float>(table);
  }
  return target;
}

CastJob UploadJob(KernelTest& test, const CastCase& c) {
  const auto upload = [&](const Bytes& bytes, DType dtype) {
    return bytes.empty() ? nullptr : test.Upload<void>(bytes, c.skew * SizeOf(dtype));
  };
  const int64_t pitch = c.cols + c.pad;
  CastJob job{.source = {.rows = c.rows,
                         .cols = c.cols,
                         .dtype = c.dtype,
                         .producer = c.producer,
                         .eps = kEps,
                         .input = {upload(c.input, c.dtype), pitch},
                         .second = {upload(c.second, c.dtype), pitch},
                         .weight = {upload(c.weight, c.vector_dtype), c.vector_dtype},
                         .bias = {upload(c.bias, c.vector_dtype), c.vector_dtype}},
              .target = UploadTarget(test, c, c.target),
              .error = c.statistics ? test.Zeroed<ErrorSums>() : nullptr};
  if (job.source.is_norm() && job.source.second) {
    job.source.sum = {upload(Bytes(c.input.size(), KernelTest::kPoison), c.dtype), pitch};
  }
  job.scratch = test.Zeroed<uint8_t>(test.backend().ScratchBytes(job.source, c.target.group));
  return job;
}

// Compares one target's outputs with the reference.
class TargetChecker {
 public:
  TargetChecker(KernelTest& test, const CastCase& c, const TargetCase& t, const Target& target,
                const std::vector<float>& values)
      : test_(test),
        c_(c),
        t_(t),
        target_(target),
        values_(values),
        groups_(t.group.Count(c.rows, c.cols)),
        exact_(c.producer == Producer::kNone),
        tally_(test.Download(target.tally, 1)[0]) {}

  void Check(const ErrorSums* error) {
    CheckAmax();
    if (!target_.has_payload()) return;
    CheckScales();
    CheckPayloads(error);
  }

 private:
  int64_t GroupOf(int64_t i) const { return target_.layout.Index(i / c_.cols, i % c_.cols); }

  void CheckAmax() {
    std::vector<float> expected(groups_);
    uint64_t nonfinite = 0;
    for (int64_t i = 0; i < std::ssize(values_); ++i) {
      if (std::isfinite(values_[i])) {
        expected[GroupOf(i)] = std::max(expected[GroupOf(i)], std::abs(values_[i]));
      } else {
        ++nonfinite;
      }
    }
    EXPECT_EQ(tally_.nonfinite, nonfinite);
    amax_ = t_.group.is_tensor() ? std::vector{tally_.amax} : test_.Download(target_.amax, groups_);
    for (int64_t i = 0; i < groups_; ++i) {
      ASSERT_NEAR(amax_[i], expected[i], exact_ ? 0 : 1e-4 * (1 + expected[i])) << "group " << i;
    }
  }

  // From the amax that the kernel reported, so that they are exact under a producer too.
  void CheckScales() {
    scales_ = test_.Download(target_.scale, groups_);
    const std::vector<float> inverses = test_.Download(target_.scale_inv, groups_);
    const Bytes e8m0 = t_.rule.e8m0 ? test_.Download(target_.e8m0, groups_) : Bytes();
    for (int64_t i = 0; i < groups_; ++i) {
      float scale = reference::Scale(amax_[i], t_.rule.format, t_.rule.pow2, t_.rule.margin);
      if (t_.tensor_scale > 0) scale = t_.tensor_scale;
      if (t_.given_scale > 0) scale = GivenScale(t_, i);
      if (t_.rule.e8m0) {
        ASSERT_EQ(e8m0[i], reference::MxExponent(amax_[i], t_.rule.format)) << "group " << i;
        scale = std::ldexp(1.0f, 127 - e8m0[i]);
      }
      ASSERT_EQ(scales_[i], scale) << "group " << i;
      ASSERT_EQ(inverses[i], static_cast<float>(1.0 / scale)) << "group " << i;
    }
  }

  void CheckPayloads(const ErrorSums* error) {
    Bytes data(c_.stored_size(), KernelTest::kPoison);
    Bytes transposed(c_.cols * (c_.rows + c_.pad), KernelTest::kPoison);
    const reference::Encoding type = reference::EncodingOf(DTypeOf(t_.rule.format));
    ErrorSums sums{};
    int64_t clipped = 0;
    for (int64_t i = 0; i < std::ssize(values_); ++i) {
      const double value = values_[i];
      const float scale = scales_[GroupOf(i)];
      const reference::Cast cast = reference::CastOne(values_[i], scale, t_.rule.format);
      data[i / c_.cols * (c_.cols + c_.pad) + i % c_.cols] = cast.byte;
      transposed[i % c_.cols * (c_.rows + c_.pad) + i / c_.cols] = cast.byte;
      clipped += cast.clipped;
      if (error == nullptr || !std::isfinite(value)) continue;
      sums.signal += value * value;
      sums.noise += std::pow(type.Value(cast.byte) * (1 / scale) - value, 2);
      sums.flushed += value != 0 && type.Value(cast.byte) == 0;
    }
    const double slack = exact_ ? 0 : std::ceil(static_cast<double>(values_.size()) / 1000);
    EXPECT_NEAR(tally_.clipped, clipped, slack);
    if (t_.data) CheckBytes(target_.data.data, data, slack);
    if (t_.transposed) CheckBytes(target_.transposed.data, transposed, slack);
    if (error == nullptr) return;
    const ErrorSums found = test_.Download(error, 1)[0];
    EXPECT_NEAR(found.signal, sums.signal, sums.signal * (exact_ ? 1e-9 : 1e-3));
    EXPECT_NEAR(found.noise, sums.noise, exact_ ? sums.noise * 1e-9 : sums.signal * 1e-5);
    EXPECT_NEAR(found.flushed, sums.flushed, slack);
  }

  void CheckBytes(const uint8_t* payload, const Bytes& expected, double slack) {
    const Bytes found = test_.Download(payload, expected.size());
    const auto ordinal = [](uint8_t byte) { return byte < 0x80 ? byte : 0x80 - byte; };
    int64_t different = 0;
    for (size_t i = 0; i < found.size(); ++i) {
      if (found[i] == expected[i]) continue;
      ++different;
      ASSERT_TRUE(!exact_ && std::abs(ordinal(found[i]) - ordinal(expected[i])) <= 1)
          << "byte " << i << " is " << +found[i] << ", not " << +expected[i];
    }
    EXPECT_LE(different, slack);
  }

  KernelTest& test_;
  const CastCase& c_;
  const TargetCase& t_;
  const Target& target_;
  const std::vector<float>& values_;
  const int64_t groups_;
  const bool exact_;
  const Tally tally_;
  std::vector<float> amax_;
  std::vector<float> scales_;
};

void CheckSum(KernelTest& test, const CastCase& c, const void* sum) {
  Bytes expected(c.input.size(), KernelTest::kPoison);
  for (int64_t i = 0; i < c.rows * c.cols; ++i) {
    reference::Put(expected, c.dtype, i / c.cols * (c.cols + c.pad) + i % c.cols,
                   SumAt(c, i / c.cols, i % c.cols));
  }
  EXPECT_TRUE(test.Download(static_cast<const uint8_t*>(sum), expected.size()) == expected);
}

}  // namespace

Timeline CheckCasts(KernelTest& test, const std::vector<CastCase>& cases) {
  std::vector<CastJob> jobs;
  jobs.reserve(cases.size());
  for (const CastCase& c : cases) jobs.push_back(UploadJob(test, c));
  test.stream().Cast(jobs);
  Timeline timeline = test.Finish();
  for (size_t i = 0; i < cases.size(); ++i) {
    const CastCase& c = cases[i];
    SCOPED_TRACE(Describe(c));
    const std::vector<float> values = ValuesOf(c);
    TargetChecker(test, c, c.target, jobs[i].target, values).Check(jobs[i].error);
    if (jobs[i].source.sum) CheckSum(test, c, jobs[i].source.sum.data);
  }
  test.FreeAll();
  return timeline;
}

}  // namespace fp8d
