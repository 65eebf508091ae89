#include "fp8d/tensor.h"

#include <dlpack/dlpack.h>

#include <array>
#include <numeric>

#include "fp8d/dlpack.h"
#include "tests/client/fixture.h"

namespace fp8d::client {
namespace {

using enum absl::StatusCode;
using testing::ElementsAre;

TEST(TensorTest, CopiesStridedViewsInRowMajorOrder) {
  std::vector<float> values(24);
  std::iota(values.begin(), values.end(), 0.0F);
  const auto copy = [&](Shape shape, std::vector<int64_t> strides) {
    return FloatsOf(Must(Tensor::CopyOf(
        {DType::kFp32, std::move(shape), std::as_bytes(std::span(values)), std::move(strides)})));
  };
  EXPECT_THAT(copy({2, 3}, {1, 2}), ElementsAre(0, 2, 4, 1, 3, 5));
  EXPECT_THAT(copy({2, 2, 2}, {3, 12, 1}), ElementsAre(0, 1, 12, 13, 3, 4, 15, 16));
  EXPECT_THAT(copy({2, 2}, {0, 5}), ElementsAre(0, 5, 0, 5));
  EXPECT_THAT(copy({0, 2}, {100, 100}), ElementsAre());
}

TEST(TensorTest, RefusesViewsThatDoNotMatchTheirBytes) {
  const std::byte bytes[12] = {};
  const auto validate = [&](Shape shape, std::vector<int64_t> strides = {}) {
    return TensorView{DType::kBf16, std::move(shape), bytes, std::move(strides)}.Validate();
  };
  EXPECT_TRUE(validate({2, 3}).ok());
  EXPECT_TRUE(
      Fails(validate({4, 4}), kInvalidArgument, "12 bytes given, but bf16 [4, 4] needs 32"));
  EXPECT_TRUE(Fails(validate({2, 2}), kInvalidArgument, "needs 8"));
  EXPECT_TRUE(Fails(validate({2, 3}, {4, 1}), kInvalidArgument, "needs 14"));
  EXPECT_TRUE(Fails(validate({-2, -3}), kInvalidArgument, "negative"));
  EXPECT_TRUE(Fails(validate({2, 3}, {-3, 1}), kInvalidArgument, "negative"));
  EXPECT_TRUE(Fails(validate({2, 3}, {1}), kInvalidArgument, "one stride a dimension"));
  EXPECT_TRUE(Fails(validate({1LL << 32, 1LL << 32, 0}), kInvalidArgument, "overflows"));
  EXPECT_TRUE(Fails(validate({9, 3}, {1LL << 61, 1}), kInvalidArgument, "overflow"));
}

TEST(TensorTest, PassesThroughDLPackWithoutACopy) {
  const auto memory = std::make_shared<std::array<float, 6>>();
  const std::shared_ptr<std::byte> data(memory, reinterpret_cast<std::byte*>(memory->data()));
  for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kE4M3, DType::kE8M0}) {
    for (const std::optional<Gpu>& gpu : {std::optional<Gpu>(), std::optional(Gpu{3})}) {
      DLManagedTensorVersioned* managed = ToDLPack(Must(Tensor::Adopt(dtype, {2, 3}, data, gpu)));
      const TensorView view = Must(ViewDLPack(*managed));
      EXPECT_EQ(view.dtype, dtype);
      EXPECT_EQ(view.gpu, gpu);
      EXPECT_EQ(view.bytes.data(), data.get());
      EXPECT_THAT(view.shape, ElementsAre(2, 3));
      EXPECT_THAT(view.strides, ElementsAre(3, 1));
      managed->version.major = 2;
      EXPECT_TRUE(Fails(ViewDLPack(*managed), kInvalidArgument, "DLPack 2"));
      EXPECT_EQ(memory.use_count(), 3);
      managed->deleter(managed);
      EXPECT_EQ(memory.use_count(), 2);
    }
  }
}

}  // namespace
}  // namespace fp8d::client
