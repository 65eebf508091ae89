#ifndef FP8D_BENCH_TRANSPORT_MEASURE_H_
#define FP8D_BENCH_TRANSPORT_MEASURE_H_

#include <cstddef>
#include <cstdint>
#include <optional>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "fp8d/client.h"

namespace fp8d::bench {

// The seconds of each run of `work`, for `span` and at least three, after one to warm up.
absl::StatusOr<std::vector<double>> Sample(absl::FunctionRef<absl::Status()> work,
                                           absl::Duration span);
double Quantile(std::vector<double> samples, double share);
absl::StatusOr<double> MedianSeconds(absl::FunctionRef<absl::Status()> work);

// Random values that E4M3 holds exactly, the first of them its largest. Their dynamic scale is 1,
// so the bytes of a right cast are known without a second implementation.
class Pattern {
 public:
  // `dtype` is bf16 or fp32.
  static absl::StatusOr<Pattern> Make(client::DType dtype, size_t elements);

  // Each takes as many of the first elements as it needs.
  client::TensorView View(const client::Shape& shape) const;
  absl::StatusOr<client::Tensor> Share(const client::Session& session, const client::Shape& shape,
                                       const std::optional<client::Gpu>& gpu) const;
  absl::Status Check(const client::QuantizedTensor& cast) const;

 private:
  client::Tensor values_;
  std::vector<uint8_t> codes_;
};

// A session whose delayed scales are 1 too.
absl::StatusOr<client::Session> OpenSession(const client::Client& client);

}  // namespace fp8d::bench

#endif  // FP8D_BENCH_TRANSPORT_MEASURE_H_
