#ifndef FP8D_TENSOR_H_
#define FP8D_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace fp8d::client {

enum class DType { kFp32 = 1, kBf16, kFp16, kE4M3, kE5M2, kE8M0 };
enum class Format { kE4M3 = 1, kE5M2 };

// As in "bf16" and "e4m3".
std::string_view Name(DType dtype);
std::string_view Name(Format format);
size_t ElementSize(DType dtype);

// Operations see a tensor as a matrix: the last dimension gives the columns, and all others fold
// into rows. Rank 0 is 1 x 1.
using Shape = std::vector<int64_t>;

// As in "[4, 4]".
std::string ToString(const Shape& shape);

// The bytes of a contiguous tensor. Refuses negative dimensions and sizes that overflow.
absl::StatusOr<size_t> ByteSize(const Shape& shape, size_t element_size);

// Elements in the caller's memory, at any alignment. They must stay alive and unchanged until the
// call that takes the view returns, and no longer.
struct TensorView {
  // A contiguous fp32 tensor.
  static TensorView Of(std::span<const float> values, Shape shape);

  // Whether `bytes` holds what the shape and the strides describe.
  absl::Status Validate() const;

  DType dtype = DType::kFp32;
  Shape shape;
  // Starts at the first element. With strides it may run on past the last.
  std::span<const std::byte> bytes;
  // In elements, one a dimension, none negative. Empty means contiguous and row-major.
  std::vector<int64_t> strides;
};

// A contiguous tensor that owns its elements. Move-only and thread-compatible.
class Tensor {
 public:
  // The elements are not initialized.
  static absl::StatusOr<Tensor> Allocate(DType dtype, Shape shape);
  static absl::StatusOr<Tensor> CopyOf(const TensorView& view);

  // Has the shape [0]. A result that was not asked for looks like this.
  Tensor() = default;

  DType dtype() const { return dtype_; }
  const Shape& shape() const { return shape_; }
  bool empty() const { return bytes().empty(); }

  // The spans and the view stay valid when the tensor is moved.
  std::span<const std::byte> bytes() const { return {data_.get(), data_ ? size_ : 0}; }
  std::span<std::byte> mutable_bytes() { return {data_.get(), data_ ? size_ : 0}; }
  // Empty unless the type is fp32.
  std::span<const float> floats() const;
  TensorView view() const { return {dtype_, shape_, bytes()}; }

 private:
  DType dtype_ = DType::kFp32;
  Shape shape_ = {0};
  std::unique_ptr<std::byte[]> data_;
  size_t size_ = 0;
};

}  // namespace fp8d::client

#endif  // FP8D_TENSOR_H_
