#ifndef FP8D_TESTS_FUZZ_TENSOR_MAKER_H_
#define FP8D_TESTS_FUZZ_TENSOR_MAKER_H_

#include <cstdint>
#include <string>
#include <vector>

#include "fp8d/v1/tensor.pb.h"
#include "tests/fuzz/choices.h"

namespace fp8d::fuzz {

using Dims = std::vector<int64_t>;

// Makes valid tensors, and places for results, in all the ways that a request can give them.
class TensorMaker {
 public:
  static constexpr int kBufferBytes = 16 << 10;

  explicit TensorMaker(Choices& choices) : choices_(choices) {}

  // Small, or at the edge of a vector, a group or a tile. Never 0.
  int64_t Dimension();
  v1::DataType WideType();

  // With any values and strides, inline or not.
  void Any(v1::DataType dtype, const Dims& shape, v1::Tensor& tensor);
  // The same with contiguous rows, as a producer needs them.
  void Rows(v1::DataType dtype, const Dims& shape, v1::Tensor& tensor);
  // Inline, contiguous and positive.
  void Scales(v1::DataType dtype, const Dims& shape, v1::Tensor& tensor);

  // Whether a result should be left on the server, at a Destination().
  bool Stays() { return choices_.OneIn(6); }
  void Destination(v1::BufferRange& range);
  void InBuffer(v1::BufferRange& range);
  // Forgets the Run's temporaries.
  void EndRun() { temporaries_ = 0; }

  void AddBuffer(const std::string& id) { buffers_.push_back(id); }
  const std::vector<std::string>& buffers() const { return buffers_; }

 private:
  void Store(v1::DataType dtype, const Dims& shape, int64_t elements, v1::Tensor& tensor);

  Choices& choices_;
  std::vector<std::string> buffers_;
  int temporaries_ = 0;
};

int64_t RowsOf(const Dims& shape);
int64_t ColumnsOf(const Dims& shape);

}  // namespace fp8d::fuzz

#endif  // FP8D_TESTS_FUZZ_TENSOR_MAKER_H_
