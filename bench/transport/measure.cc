#include "bench/transport/measure.h"

#include <algorithm>
#include <chrono>
#include <cstring>
#include <random>
#include <utility>

#include "absl/status/status_macros.h"
#include "client/cpp/tensors/cuda_driver.h"

namespace fp8d::bench {

absl::StatusOr<std::vector<double>> Sample(absl::FunctionRef<absl::Status()> work,
                                           absl::Duration span) {
  ABSL_RETURN_IF_ERROR(work());
  std::vector<double> samples;
  for (double left = absl::ToDoubleSeconds(span); left > 0 || samples.size() < 3;) {
    const auto start = std::chrono::steady_clock::now();
    ABSL_RETURN_IF_ERROR(work());
    left -= samples.emplace_back(
        std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  return samples;
}

double Quantile(std::vector<double> samples, double share) {
  std::ranges::sort(samples);
  return samples[static_cast<size_t>(share * static_cast<double>(samples.size() - 1))];
}

absl::StatusOr<double> MedianSeconds(absl::FunctionRef<absl::Status()> work) {
  ABSL_ASSIGN_OR_RETURN(std::vector<double> samples, Sample(work, absl::Milliseconds(500)));
  return Quantile(std::move(samples), 0.5);
}

absl::StatusOr<Pattern> Pattern::Make(client::DType dtype, size_t elements) {
  constexpr uint8_t kSmallestNormal = 0x08;
  constexpr uint8_t kLargest = 0x7E;
  // A prime, so that a chunk in the wrong place does not match.
  constexpr size_t kPeriod = 1000003;
  Pattern pattern;
  ABSL_ASSIGN_OR_RETURN(pattern.values_,
                        client::Tensor::Allocate(dtype, {static_cast<int64_t>(elements)}));
  std::vector<uint8_t>& codes = pattern.codes_;
  codes.assign(elements, kLargest);
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): runs must be alike.
  for (size_t i = 1; i < elements; ++i) {
    codes[i] = i >= kPeriod ? codes[i - kPeriod]
                            : kSmallestNormal + random() % (kLargest - kSmallestNormal);
  }
  const size_t halves = ElementSize(dtype) / 2;
  auto* to = reinterpret_cast<uint16_t*>(pattern.values_.mutable_bytes().data());
  for (size_t i = 0; i < elements; ++i) {
    to[i * halves] = 0;
    // The exponent's bias goes from 7 to 127, and the mantissa from 3 bits to bf16's 7.
    to[(i + 1) * halves - 1] = (codes[i] + (120 << 3)) << 4;
  }
  return pattern;
}

client::TensorView Pattern::View(const client::Shape& shape) const {
  const size_t size = client::ByteSize(shape, ElementSize(values_.dtype())).value();
  return {values_.dtype(), shape, values_.bytes().first(size)};
}

absl::StatusOr<client::Tensor> Pattern::Share(const client::Session& session,
                                              const client::Shape& shape,
                                              const std::optional<client::Gpu>& gpu) const {
  ABSL_ASSIGN_OR_RETURN(client::Tensor tensor, session.Empty(values_.dtype(), shape, gpu));
  const std::span<std::byte> to = tensor.mutable_bytes();
  if (gpu) {
    ABSL_RETURN_IF_ERROR(
        client::internal::cuda::Copy(*gpu, to.data(), values_.bytes().data(), to.size()));
  } else {
    std::memcpy(to.data(), values_.bytes().data(), to.size());
  }
  return tensor;
}

absl::Status Pattern::Check(const client::QuantizedTensor& cast) const {
  ABSL_ASSIGN_OR_RETURN(const client::Tensor got, client::Tensor::CopyOf(cast.data.view()));
  if (!got.empty() && std::memcmp(got.bytes().data(), codes_.data(), got.bytes().size()) == 0) {
    return absl::OkStatus();
  }
  return absl::DataLossError("a cast gave wrong bytes");
}

absl::StatusOr<client::Session> OpenSession(const client::Client& client) {
  return client.CreateSession({.initial_scale = 1});
}

}  // namespace fp8d::bench
