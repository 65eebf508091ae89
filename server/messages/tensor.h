#ifndef FP8D_SERVER_MESSAGES_TENSOR_H_
#define FP8D_SERVER_MESSAGES_TENSOR_H_

#include <cstdint>
#include <optional>
#include <string>
#include <variant>

#include "absl/container/inlined_vector.h"
#include "absl/status/statusor.h"
#include "absl/strings/cord.h"
#include "core/matrix.h"
#include "server/base/limits.h"

namespace fp8d {

using Shape = absl::InlinedVector<int64_t, 4>;

// These two mirror fp8d.v1.BufferRange and fp8d.v1.Tensor, which describe the fields.
struct BufferRange {
  std::string id;
  uint64_t offset = 0;
  std::string temporary;
  bool uploaded = false;
  std::optional<uint64_t> progress_offset;
};

struct Tensor {
  DType dtype = DType::kFp32;
  Shape shape;
  Shape strides;
  std::variant<absl::Cord, BufferRange> storage;
};

// With no more elements than this, no size in bytes can overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 40;

// Checks a tensor's shape and strides, and folds them.
absl::StatusOr<Folded> Fold(const Tensor& tensor, const Limits& limits);

// "[4, 4]" and "bf16 [4, 4]".
std::string Describe(const Shape& shape);
std::string Describe(const Tensor& tensor);

}  // namespace fp8d

#endif  // FP8D_SERVER_MESSAGES_TENSOR_H_
