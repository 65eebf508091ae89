#ifndef FP8D_TENSOR_H_
#define FP8D_TENSOR_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

// cudaStream_t and CUstream point to this.
struct CUstream_st;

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

// A GPU of this process, and the work on it that calls are ordered against.
struct Gpu {
  bool operator==(const Gpu&) const = default;

  int ordinal = 0;
  // Of the GPU's primary context; null for the default stream. A call waits for the work that is
  // queued on it, and has finished its own when it returns.
  CUstream_st* stream = nullptr;
};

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
  // If present, `bytes` is device memory there, and results lie there too.
  std::optional<Gpu> gpu;
};

// A contiguous tensor that owns its elements, and outlives the session, client and server that it
// came from. Move-only and thread-compatible.
//
// Once a tensor on a GPU is destroyed, a later call may write its memory. That call waits only for
// its own tensors' streams, so finish the work that other streams do with the tensor first.
class Tensor {
 public:
  // Both give a tensor on `gpu`, or on the host if that is absent. The first is not initialized.
  static absl::StatusOr<Tensor> Allocate(DType dtype, Shape shape,
                                         const std::optional<Gpu>& gpu = std::nullopt);
  static absl::StatusOr<Tensor> CopyOf(const TensorView& view,
                                       const std::optional<Gpu>& gpu = std::nullopt);
  // Takes a share in memory that holds the elements, aligned to their size.
  static absl::StatusOr<Tensor> Adopt(DType dtype, Shape shape, std::shared_ptr<std::byte> data,
                                      const std::optional<Gpu>& gpu = std::nullopt);

  // Has the shape [0]. A result that was not asked for looks like this.
  Tensor() = default;
  Tensor(Tensor&&) = default;
  Tensor& operator=(Tensor&&) = default;

  DType dtype() const { return dtype_; }
  const Shape& shape() const;
  // Absent on the host. A result has the stream of its input.
  const std::optional<Gpu>& gpu() const { return gpu_; }
  bool empty() const { return bytes().empty(); }

  // The spans and the view stay valid when the tensor is moved. On a GPU they are device memory.
  std::span<const std::byte> bytes() const { return {data_.get(), data_ ? size_ : 0}; }
  std::span<std::byte> mutable_bytes() { return {data_.get(), data_ ? size_ : 0}; }
  // Empty unless the tensor is fp32 and on the host.
  std::span<const float> floats() const;
  TensorView view() const { return {dtype_, shape(), bytes(), {}, gpu_}; }

 private:
  Tensor(DType dtype, Shape shape, std::shared_ptr<std::byte> data, size_t size,
         const std::optional<Gpu>& gpu);

  DType dtype_ = DType::kFp32;
  // Empty without `data_` stands for [0], so that a result that was not asked for costs nothing.
  Shape shape_;
  std::shared_ptr<std::byte> data_;
  size_t size_ = 0;
  std::optional<Gpu> gpu_;
};

}  // namespace fp8d::client

#endif  // FP8D_TENSOR_H_
