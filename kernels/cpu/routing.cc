// From tokens to rows, and back.

#include <algorithm>
#include <limits>
#include <numeric>
#include <span>
#include <vector>

#include "kernels/cpu/grouped.h"

namespace fp8d::cpu {

void Run(const Context& context, const RouteJob& job) {
  const Routing& routing = job.routing;
  const int32_t experts = routing.experts;
  // Another process may write to shared choices, so each is read once.
  const std::span rows(routing.rows(), routing.choices());
  const std::span segments(routing.segments(), experts + 1);
  std::ranges::fill(segments, Segment{});
  for (size_t i = 0; i < rows.size(); ++i) {
    const int64_t choice = job.choices[i];
    const bool is_expert = choice >= 0 && choice < experts;
    rows[i] = is_expert ? static_cast<int32_t>(choice) : choice == experts ? kNoRow : kBadChoice;
    if (is_expert) ++segments[choice].rows;
  }

  std::fill_n(routing.bands(), routing.max_bands(), Band{});
  std::vector<int32_t> next(experts);
  for (int32_t expert = 0; expert < experts; ++expert) {
    const Segment own = segments[expert];
    segments[expert + 1].first_band = own.first_band + own.bands();
    next[expert] = own.first_band * kBand;
    for (int32_t i = 0; i < own.bands(); ++i) {
      routing.bands()[own.first_band + i] = {expert, std::min(kBand, own.rows - i * kBand)};
    }
  }
  const std::span by_size(routing.by_size(), experts);
  std::iota(by_size.begin(), by_size.end(), 0);
  std::ranges::stable_sort(by_size, std::greater(), [&](int32_t e) { return segments[e].rows; });

  for (int32_t i = 0; std::cmp_less(i, rows.size()); ++i) {
    if (rows[i] < 0) continue;
    rows[i] = next[rows[i]]++;
    Route& route = routing.routes()[rows[i]];
    route.token = i / routing.top_k;
    context.loops->widen(ElementAt(job.weights, job.weights_dtype, i), job.weights_dtype, 1,
                         &route.weight);
  }
}

void Run(const Context& context, const CombineJob& job) {
  const Routing& routing = job.routing;
  ParallelFor(context, routing.tokens, routing.choices() * job.cols, [&](int64_t token) {
    for (int64_t col = 0; col < job.cols; col += kSpan) {
      const int64_t count = std::min(kSpan, job.cols - col);
      float sums[kSpan];
      float values[kSpan];
      std::fill_n(sums, count, 0);
      for (const int32_t row : std::span(routing.rows() + token * routing.top_k, routing.top_k)) {
        if (row == kBadChoice) std::fill_n(sums, count, std::numeric_limits<float>::quiet_NaN());
        if (row < 0) continue;
        context.loops->widen(ElementAt(job.input, DType::kBf16, row * job.cols + col), DType::kBf16,
                             count, values);
        for (int64_t i = 0; i < count; ++i) sums[i] += values[i];
      }
      context.loops->narrow(sums, count, job.output_dtype,
                            ElementAt(job.output, job.output_dtype, token * job.cols + col));
    }
  });
}

void Run(const Context& context, const RouterGradientJob& job) {
  for (int64_t choice = 0; choice < job.routing.choices(); ++choice) {
    const float sum = job.At(choice);
    context.loops->narrow(&sum, 1, job.output_dtype,
                          ElementAt(job.output, job.output_dtype, choice));
  }
}

}  // namespace fp8d::cpu
