#include "client/cli/profile/random_tensor.h"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <cstring>
#include <numeric>
#include <span>
#include <vector>

#include "absl/status/status_macros.h"

namespace fp8d::cli {

absl::StatusOr<client::Tensor> RandomNormal(const client::Shape& shape, float mean, float deviation,
                                            std::mt19937& random) {
  ABSL_ASSIGN_OR_RETURN(client::Tensor tensor,
                        client::Tensor::Allocate(client::DType::kBf16, shape));
  const std::span<std::byte> bytes = tensor.mutable_bytes();
  size_t period = size_t{1} << 20;
  while (std::gcd(period, shape.back()) != 1) ++period;

  std::vector<uint16_t> values(std::min(period, bytes.size() / sizeof(uint16_t)));
  std::normal_distribution<float> normal(mean, deviation);
  for (uint16_t& value : values) value = (std::bit_cast<uint32_t>(normal(random)) + 0x8000) >> 16;
  const std::span<const std::byte> pattern = std::as_bytes(std::span(values));
  for (size_t done = 0; done < bytes.size(); done += pattern.size()) {
    std::memcpy(&bytes[done], pattern.data(), std::min(pattern.size(), bytes.size() - done));
  }
  return tensor;
}

}  // namespace fp8d::cli
