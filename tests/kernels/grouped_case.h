// Routes and casts on a back end, and reads the results as kernels/grouped.h describes them.

#ifndef FP8D_TESTS_KERNELS_GROUPED_CASE_H_
#define FP8D_TESTS_KERNELS_GROUPED_CASE_H_

#include <cstring>
#include <vector>

#include "tests/kernels/fixture.h"

namespace fp8d {

template <typename T>
Bytes BytesOf(const std::vector<T>& values) {
  Bytes bytes(values.size() * sizeof(T));
  std::memcpy(bytes.data(), values.data(), bytes.size());
  return bytes;
}

// A shuffled list in which expert e stands sizes[e] times.
inline std::vector<int64_t> ChoicesOfSizes(KernelTest& test, const std::vector<int>& sizes) {
  std::vector<int64_t> choices;
  for (size_t e = 0; e < sizes.size(); ++e)
    choices.insert(choices.end(), sizes[e], static_cast<int64_t>(e));
  for (int64_t i = std::ssize(choices) - 1; i > 0; --i)
    std::swap(choices[i], choices[test.Below(i + 1)]);
  return choices;
}

// It runs a RouteJob, and works out on the host what that must find.
struct RoutedCase {
  RoutedCase(KernelTest& test, const std::vector<int64_t>& choices, int top_k, int experts,
             DType weights_dtype = DType::kFp32)
      : routing{std::ssize(choices) / top_k, top_k, experts}, members(experts) {
    const Bytes given = test.Normal(weights_dtype, std::ssize(choices), 0.2, 0.5);
    routing.tables = test.Poisoned<uint8_t>(routing.bytes());
    test.stream().Grouped(RouteJob{routing, test.Upload<int64_t>(BytesOf(choices)),
                                   test.Upload(given), weights_dtype,
                                   test.Poisoned<int32_t>(size_t{RouteJob::kRuns} * experts)});
    for (int32_t i = 0; i < std::ssize(choices); ++i) {
      weights.push_back(reference::Get(given, weights_dtype, i));
      rows.push_back(choices[i] == experts ? kNoRow : kBadChoice);
      if (choices[i] >= 0 && choices[i] < experts) members[choices[i]].push_back(i);
    }
    for (const std::vector<int32_t>& own : members) {
      for (int32_t i = 0; i < std::ssize(own); ++i) rows[own[i]] = first_bands.back() * kBand + i;
      first_bands.push_back(first_bands.back() +
                            static_cast<int32_t>(CeilDiv(std::ssize(own), kBand)));
    }
  }

  Routing routing;
  // By expert: its choices.
  std::vector<std::vector<int32_t>> members;
  std::vector<int32_t> first_bands{0};
  // By choice.
  std::vector<int32_t> rows;
  std::vector<double> weights;
};

// A cast to both layouts, under dynamic scales unless `job` is changed before Run().
class GroupedCastCase {
 public:
  GroupedCastCase(KernelTest& test, const RoutedCase& routed, GroupedSource source, Format format,
                  GroupedScales scales)
      : test_(test), routed_(routed) {
    source.routing = routed.routing;
    job = {.source = source, .rule = {format}, .scales = scales};
    scale_count_ = scales == GroupedScales::kExpert
                       ? source.routing.experts
                       : source.max_bands() * source.tiles_across() *
                             (scales == GroupedScales::kStrip ? kBand : 1);
    job.data = test.Poisoned<uint8_t>(source.max_rows() * source.cols);
    job.transposed = test.Poisoned<uint8_t>(source.max_bands() * kBand * source.cols);
    job.scale_inv = test.Poisoned<float>(scale_count_);
    if (scales == GroupedScales::kStrip)
      job.transposed_scale_inv = test.Poisoned<float>(scale_count_);
    job.tallies = test.Zeroed<Tally>(source.routing.experts);
  }

  void Run() {
    const GroupedSource& source = job.source;
    test_.stream().Grouped(job);
    bytes_[0] = test_.Download(job.data, source.max_rows() * source.cols);
    bytes_[1] = test_.Download(job.transposed, source.max_bands() * kBand * source.cols);
    for (const bool transposed : {false, true}) {
      scales_[transposed] = test_.Download(ScaleTable(transposed), scale_count_);
    }
    tallies = test_.Download(job.tallies, source.routing.experts);
  }

  const float* ScaleTable(bool transposed) const {
    return transposed && job.scales == GroupedScales::kStrip ? job.transposed_scale_inv
                                                             : job.scale_inv;
  }
  int64_t RowsOf(int expert) const {
    const int64_t routed = std::ssize(routed_.members[expert]);
    return job.source.is_stack() && routed > 0 ? job.source.stack_rows : routed;
  }

  // These take a row of the expert's own.
  uint8_t Byte(bool transposed, int expert, int64_t row, int64_t col) const {
    const GroupedSource& source = job.source;
    if (transposed)
      return bytes_[1][(BandOf(expert, row) * source.cols + col) * kBand + row % kBand];
    const int64_t first =
        source.is_stack() ? expert * source.stack_rows : BandOf(expert, 0) * kBand;
    return bytes_[0][(first + row) * source.cols + col];
  }
  float ScaleInv(bool transposed, int expert, int64_t row, int64_t col) const {
    const std::vector<float>& table = scales_[transposed];
    if (job.scales == GroupedScales::kExpert) return table[expert];
    const int64_t tile = BandOf(expert, row) * CeilDiv(job.source.cols, kBand) + col / kBand;
    if (job.scales == GroupedScales::kTile) return table[tile];
    return table[tile * kBand + (transposed ? col : row) % kBand];
  }
  double Value(bool transposed, int expert, int64_t row, int64_t col) const {
    return reference::EncodingOf(DTypeOf(job.rule.format))
               .Value(Byte(transposed, expert, row, col)) *
           ScaleInv(transposed, expert, row, col);
  }

  GroupedCastJob job;
  std::vector<Tally> tallies;

 private:
  int64_t BandOf(int expert, int64_t row) const {
    return row / kBand + (job.source.is_stack() ? expert * CeilDiv(job.source.stack_rows, kBand)
                                                : routed_.first_bands[expert]);
  }

  KernelTest& test_;
  const RoutedCase& routed_;
  int64_t scale_count_;
  // The direct layout's, and the transposed one's.
  Bytes bytes_[2];
  std::vector<float> scales_[2];
};

}  // namespace fp8d

#endif  // FP8D_TESTS_KERNELS_GROUPED_CASE_H_
