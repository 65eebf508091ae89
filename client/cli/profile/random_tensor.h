#ifndef FP8D_CLIENT_CLI_PROFILE_RANDOM_TENSOR_H_
#define FP8D_CLIENT_CLI_PROFILE_RANDOM_TENSOR_H_

#include <random>

#include "absl/status/statusor.h"
#include "fp8d/tensor.h"

namespace fp8d::cli {

// bf16 values from a normal distribution. A large tensor repeats 2 MiB of them, in such a way that
// no two of its first million rows are alike. `shape` has at least one dimension, and no zeros.
absl::StatusOr<client::Tensor> RandomNormal(const client::Shape& shape, float mean, float deviation,
                                            std::mt19937& random);

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_PROFILE_RANDOM_TENSOR_H_
