// Every value that a cast can meet, through each kernel family.

#include "tests/kernels/cast_case.h"

namespace fp8d {
namespace {

FP8D_KERNEL_SUITE(Rounding);

void CheckInEachFamily(KernelTest& test, CastCase c, int64_t count) {
  c.cols = 64;
  c.rows = CeilDiv(count, c.cols);
  c.input.resize(c.stored_size() * SizeOf(c.dtype));
  std::vector<CastCase> cases(3, c);
  cases[1].target->transposed = true;
  cases[2].target->group = kRowGroup;
  cases[2].target->given_scale = std::exchange(cases[2].target->tensor_scale, 0);
  CheckCasts(test, cases);
}

TEST_P(Rounding, EveryBf16AndFp16BitPattern) {
  Bytes patterns;
  for (int bits = 0; bits < 65536; ++bits) {
    patterns.insert(patterns.end(), {static_cast<uint8_t>(bits), static_cast<uint8_t>(bits >> 8)});
  }
  for (const DType dtype : {DType::kBf16, DType::kFp16}) {
    for (const Format format : kFormats) {
      for (const float scale : {0.0f, 1.0f, 0.3f, 0x1p122f, 0x1p-120f}) {
        CheckInEachFamily(*this,
                          {.dtype = dtype,
                           .input = patterns,
                           .target = TargetCase{{format}, kTensorGroup, scale}},
                          65536);
      }
      CheckCasts(*this, {{.rows = 2048,
                          .cols = 32,
                          .dtype = dtype,
                          .input = patterns,
                          .target = TargetCase{{.format = format, .e8m0 = true}, kMxGroup}}});
    }
  }
}

TEST_P(Rounding, Fp32AtAndBesideEveryTie) {
  for (const Format format : kFormats) {
    const reference::Encoding type = reference::EncodingOf(DTypeOf(format));
    std::vector<float> values;
    for (uint32_t code = 0; code < type.end; ++code) {  // The last tie decides what is clipped.
      const auto exact = static_cast<float>(type.Magnitude(code));
      const auto tie = static_cast<float>((exact + type.Magnitude(code + 1)) / 2);
      for (const float x : {exact, tie, std::nextafter(tie, 0.0f), std::nextafter(tie, 1e9f)}) {
        values.insert(values.end(), {x, -x});
      }
    }
    Bytes input(values.size() * sizeof(float));
    std::memcpy(input.data(), values.data(), input.size());
    CheckInEachFamily(*this, {.input = input, .target = TargetCase{{format}, kTensorGroup, 1}},
                      std::ssize(values));
  }
}

TEST_P(Rounding, ScalesOfExtremeAndOrdinaryAmaxes) {
  std::vector<float> amaxes = {0,
                               1e-45f,
                               1e-37f,
                               1e-12f,
                               std::nextafter(1e-12f, 1.0f),
                               448.f,
                               3e38f,
                               std::numeric_limits<float>::max()};
  while (amaxes.size() < 20000) amaxes.push_back(FloatOf(Below(kInfinityBits)));
  CastCase c{.rows = std::ssize(amaxes), .input = Bytes(amaxes.size() * sizeof(float))};
  std::memcpy(c.input.data(), amaxes.data(), c.input.size());
  for (const Format format : kFormats) {
    for (const ScaleRule rule :
         {ScaleRule{format}, ScaleRule{format, true}, ScaleRule{format, false, true},
          ScaleRule{format, false, false, 20}}) {
      c.target = TargetCase{rule, rule.e8m0 ? kMxGroup : kRowGroup};
      CheckCasts(*this, {c});
    }
  }
}

}  // namespace
}  // namespace fp8d
