#include "tests/kernels/fixture.h"

namespace fp8d {
namespace {

FP8D_KERNEL_SUITE(Converts);

// Adds a job on random bit patterns, and returns the bytes that it must write.
Bytes AddRandomConvert(KernelTest& test, std::vector<ConvertJob>& jobs) {
  using enum DType;
  const int64_t rows = test.Pick({1, 8, 19, 130});
  const int64_t cols = test.Pick({1, 15, 128, 264, 2100});
  const int64_t pad = test.Pick({0, 0, 8, 3});
  const int64_t skew = test.Pick({0, 0, 0, 1});
  const bool column_major = test.Below(4) == 0;
  const Group group = test.Pick(kEveryGroup);
  ConvertJob job{.rows = rows,
                 .cols = cols,
                 .input = {.dtype = test.Pick({kE4M3, kE5M2, kE4M3, kE5M2, kFp32, kBf16, kFp16}),
                           .row_stride = column_major ? 1 : cols + pad,
                           .col_stride = column_major ? rows + pad : 1,
                           .layout = ScaleLayout::RowMajor(group, cols)},
                 .output_dtype = test.Pick(kWideTypes)};
  ScaledMatrix& in = job.input;
  Bytes input((rows + pad) * (cols + pad) * SizeOf(in.dtype));
  for (uint8_t& byte : input) byte = static_cast<uint8_t>(test.Below(256));
  in.data = test.Upload(input, skew * SizeOf(in.dtype));

  Bytes scales = test.Normal(kFp32, group.Count(rows, cols), 0.1, 1.5);
  if (group == kMxGroup) {
    for (uint8_t& byte : scales) byte = static_cast<uint8_t>(test.Below(255));
    in.e8m0 = test.Upload(scales);
  } else {
    in.scale_inv = test.Upload<float>(scales);
  }
  const Bytes bias = test.Normal(kBf16, cols);
  if (test.Below(4) == 0) job.bias = {test.Upload(bias), kBf16};

  const DType out = job.output_dtype;
  Bytes expected(rows * (cols + pad) * SizeOf(out), KernelTest::kPoison);
  job.output = {test.Upload(expected, skew * SizeOf(out)), cols + pad};
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t col = 0; col < cols; ++col) {
      const int64_t index = in.layout.Index(row, col);
      const double factor = group == kMxGroup ? std::ldexp(1, scales[index] - 127)
                                              : reference::Get(scales, kFp32, index);
      auto value = static_cast<float>(
          reference::Get(input, in.dtype, row * in.row_stride + col * in.col_stride) * factor);
      if (job.bias) value += static_cast<float>(reference::Get(bias, kBf16, col));
      reference::Put(expected, out, row * (cols + pad) + col, value);
    }
  }
  jobs.push_back(job);
  return expected;
}

TEST_P(Converts, RandomShapesStridesTypesAndGroups) {
  for (int round = 0; round < 16; ++round) {
    std::vector<ConvertJob> jobs;
    std::vector<Bytes> expected(Pick({1, 30}));
    for (Bytes& bytes : expected) bytes = AddRandomConvert(*this, jobs);
    stream().Convert(jobs);
    for (size_t i = 0; i < jobs.size(); ++i) {
      const ConvertJob& job = jobs[i];
      EXPECT_TRUE(Download(static_cast<uint8_t*>(job.output.data), expected[i].size()) ==
                  expected[i])
          << Name(job.input.dtype) << " [" << job.rows << ", " << job.cols << "] by "
          << Name(job.input.layout.group) << " to " << Name(job.output_dtype);
    }
    FreeAll();
  }
}

// A small, lone payload that fills whole blocks has a kernel of its own on a GPU.
TEST_P(Converts, DensePayloads) {
  for (const int64_t count : {2048, 1 << 15}) {
    for (const DType from : {DType::kE4M3, DType::kE5M2}) {
      for (const DType to : kWideTypes) {
        Bytes payload(count);
        for (uint8_t& byte : payload) byte = static_cast<uint8_t>(Below(256));
        const Bytes scale = Normal(DType::kFp32, 1, 0.1, 1.5);
        Bytes expected(count * SizeOf(to));
        auto* output = Poisoned<uint8_t>(expected.size());
        stream().Convert({{{.rows = count / 64,
                            .cols = 64,
                            .input = {Upload(payload), from, 64, 1, Upload<float>(scale)},
                            .output = {output, 64},
                            .output_dtype = to}}});
        const double factor = reference::Get(scale, DType::kFp32, 0);
        for (int64_t i = 0; i < count; ++i) {
          reference::Put(expected, to, i,
                         static_cast<float>(reference::Get(payload, from, i) * factor));
        }
        EXPECT_TRUE(Download(output, expected.size()) == expected)
            << Name(from) << " to " << Name(to);
      }
    }
    FreeAll();
  }
}

TEST_P(Converts, RepacksBytes) {
  for (int round = 0; round < 60; ++round) {
    RepackJob job{Pick({1, 7, 128, 136, 385}), Pick({1, 19, 128, 264})};
    job.transpose = Below(2) == 0;
    const int64_t pad = Pick({0, 0, 8, 3});
    const size_t skew = Pick({0, 0, 1});
    Bytes input(job.rows * (job.cols + pad));
    for (uint8_t& byte : input) byte = static_cast<uint8_t>(Below(256));
    const int64_t pitch = (job.transpose ? job.rows : job.cols) + pad;
    Bytes expected((job.transpose ? job.cols : job.rows) * pitch, kPoison);
    for (int64_t row = 0; row < job.rows; ++row) {
      for (int64_t col = 0; col < job.cols; ++col) {
        expected[job.transpose ? col * pitch + row : row * pitch + col] =
            input[row * (job.cols + pad) + col];
      }
    }
    job.input = {Upload(input, skew), job.cols + pad};
    job.output = {Poisoned<uint8_t>(expected.size(), skew), pitch};
    stream().Repack(job);
    EXPECT_TRUE(Download(job.output.data, expected.size()) == expected) << "round " << round;
  }
}

}  // namespace
}  // namespace fp8d
