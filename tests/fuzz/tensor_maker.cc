#include "tests/fuzz/tensor_maker.h"

#include <functional>
#include <numeric>

#include "absl/strings/str_cat.h"

namespace fp8d::fuzz {
namespace {

// An element's top byte, which has its sign and most of its exponent, is (noise & mask) | base.
struct Magnitudes {
  uint8_t mask;
  uint8_t base;
};
constexpr Magnitudes kPositive{0x03, 0x3C};
constexpr Magnitudes kOrdinary{0x83, 0x3C};
constexpr Magnitudes kAnyBits{0xFF, 0};
constexpr Magnitudes kTiny{0x80, 0};
constexpr Magnitudes kHugeOrNan{0x80, 0x7F};

int ElementBytes(v1::DataType dtype) {
  if (dtype == v1::DATA_TYPE_FP32) return 4;
  return dtype == v1::DATA_TYPE_BF16 || dtype == v1::DATA_TYPE_FP16 ? 2 : 1;
}

std::string Noise(v1::DataType dtype, int64_t elements, Magnitudes magnitudes, uint32_t state) {
  const int size = ElementBytes(dtype);
  std::string bytes(elements * size, '\0');
  for (char *next = bytes.data(), *end = next + bytes.size(); next != end;) {
    state = state * 1664525 + 1013904223;
    for (int i = 1; i < size; ++i) *next++ = static_cast<char>(state >> (24 - 8 * i));
    *next++ = static_cast<char>(((state >> 24) & magnitudes.mask) | magnitudes.base);
  }
  return bytes;
}

}  // namespace

int64_t RowsOf(const Dims& shape) {
  if (shape.empty()) return 1;
  return std::accumulate(shape.begin(), shape.end() - 1, int64_t{1}, std::multiplies());
}

int64_t ColumnsOf(const Dims& shape) { return shape.empty() ? 1 : shape.back(); }

int64_t TensorMaker::Dimension() {
  if (!choices_.OneIn(6)) return 1 + choices_.Below(9);
  return choices_.Among({15, 16, 17, 31, 32, 33, 128, 129});
}

v1::DataType TensorMaker::WideType() {
  return choices_.Among({v1::DATA_TYPE_FP32, v1::DATA_TYPE_BF16, v1::DATA_TYPE_FP16});
}

void TensorMaker::Store(v1::DataType dtype, const Dims& shape, int64_t elements,
                        v1::Tensor& tensor) {
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  if (temporaries_ > 0 && choices_.OneIn(4)) {
    tensor.mutable_buffer()->set_temporary(absl::StrCat("t", choices_.Below(temporaries_)));
  } else if (!buffers_.empty() && choices_.OneIn(4)) {
    InBuffer(*tensor.mutable_buffer());
  } else if (choices_.OneIn(16)) {
    tensor.set_data(std::string(elements * ElementBytes(dtype), '\0'));
  } else {
    const Magnitudes kind = choices_.Among({kOrdinary, kOrdinary, kAnyBits, kTiny, kHugeOrNan});
    tensor.set_data(Noise(dtype, elements, kind, choices_.Any<uint8_t>()));
  }
}

void TensorMaker::Any(v1::DataType dtype, const Dims& shape, v1::Tensor& tensor) {
  if (shape.size() != 2 || shape[0] * shape[1] == 0 || !choices_.OneIn(4)) {
    return Rows(dtype, shape, tensor);
  }
  const int64_t pitch = shape[0] + choices_.Below(3);
  tensor.add_strides(1);
  tensor.add_strides(pitch);
  Store(dtype, shape, (shape[1] - 1) * pitch + shape[0], tensor);
}

void TensorMaker::Rows(v1::DataType dtype, const Dims& shape, v1::Tensor& tensor) {
  const int64_t elements = RowsOf(shape) * ColumnsOf(shape);
  if (shape.size() != 2 || elements == 0 || !choices_.OneIn(4)) {
    return Store(dtype, shape, elements, tensor);
  }
  const int64_t pitch = shape[1] + choices_.Below(3);
  tensor.add_strides(pitch);
  tensor.add_strides(1);
  Store(dtype, shape, (shape[0] - 1) * pitch + shape[1], tensor);
}

void TensorMaker::Scales(v1::DataType dtype, const Dims& shape, v1::Tensor& tensor) {
  tensor.set_dtype(dtype);
  tensor.mutable_shape()->Assign(shape.begin(), shape.end());
  tensor.set_data(Noise(dtype, RowsOf(shape) * ColumnsOf(shape), kPositive, 0));
}

void TensorMaker::Destination(v1::BufferRange& range) {
  if (!buffers_.empty() && !choices_.OneIn(3)) return InBuffer(range);
  range.set_temporary(absl::StrCat("t", temporaries_++));
}

void TensorMaker::InBuffer(v1::BufferRange& range) {
  if (!buffers_.empty()) range.set_buffer_id(choices_.Among(buffers_));
  const int offset = 4 * choices_.Below(256);
  // Near the end, so that some tensors just fit and some just do not.
  range.set_offset(choices_.OneIn(8) ? kBufferBytes - offset : 9 * offset);
  range.set_uploaded(choices_.OneIn(16));
}

}  // namespace fp8d::fuzz
