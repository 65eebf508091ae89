#ifndef FP8D_TESTS_KERNELS_FIXTURE_H_
#define FP8D_TESTS_KERNELS_FIXTURE_H_

#include <gtest/gtest.h>

#include <algorithm>
#include <map>
#include <memory>
#include <random>
#include <string>
#include <vector>

#include "kernels/backend.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "tests/kernels/reference.h"

namespace fp8d {

using reference::Bytes;

inline constexpr DType kWideTypes[] = {DType::kFp32, DType::kBf16, DType::kFp16};
inline constexpr Format kFormats[] = {Format::kE4M3, Format::kE5M2};
inline constexpr Group kEveryGroup[] = {kTensorGroup, kRowGroup,     kColumnGroup, k1x128Group,
                                        k128x1Group,  k128x128Group, kMxGroup};

// Runs a test on each back end. Device memory starts as kPoison, so what a kernel skips or
// writes by mistake shows.
class KernelTest : public testing::TestWithParam<const char*> {
 public:
  static constexpr uint8_t kPoison = 0xA5;

  Backend& backend() const { return *device_->backend; }
  Stream& stream() const { return *device_->stream; }

  // Lasts until FreeAll(), `skew` bytes past an aligned address.
  template <typename T = uint8_t>
  T* Upload(const Bytes& bytes, size_t skew = 0) {
    uint8_t* memory = Allocate(skew + bytes.size() + kGuard);
    Bytes all(skew + bytes.size() + kGuard, kPoison);
    std::ranges::copy(bytes, all.data() + skew);
    stream().Copy(memory, all.data(), all.size());
    Finish();
    return reinterpret_cast<T*>(memory + skew);
  }
  template <typename T>
  T* Poisoned(size_t count, size_t skew = 0) {
    return Upload<T>(Bytes(count * sizeof(T), kPoison), skew);
  }
  template <typename T>
  T* Zeroed(size_t count = 1) {
    return Upload<T>(Bytes(count * sizeof(T), 0));
  }
  uint8_t* Allocate(size_t bytes) {
    allocations_.push_back(backend().Allocate(MemorySpace::kDevice, bytes).value());
    return static_cast<uint8_t*>(allocations_.back());
  }

  // Reads all of an Upload(), and checks that nothing was written past its end.
  template <typename T>
  std::vector<T> Download(const T* memory, size_t count) {
    std::vector<T> values(count);
    Bytes guard(kGuard);
    stream().Copy(values.data(), memory, count * sizeof(T));
    stream().Copy(guard.data(), memory + count, kGuard);
    Finish();
    EXPECT_EQ(guard, Bytes(kGuard, kPoison)) << "a kernel wrote past the end of its output";
    return values;
  }

  Timeline Finish() const {
    absl::StatusOr<Timeline> timeline = stream().Finish();
    EXPECT_EQ(timeline.status(), absl::OkStatus());
    return timeline.value_or(Timeline{});
  }

  void FreeAll() {
    for (void* memory : allocations_) backend().Free(MemorySpace::kDevice, memory);
    allocations_.clear();
  }

  int64_t Below(int64_t end) { return static_cast<int64_t>(random_() % end); }
  template <typename T, size_t kSize>
  T Pick(const T (&choices)[kSize]) {
    return choices[Below(kSize)];
  }
  Bytes Normal(DType dtype, int64_t count, double deviation = 1, double mean = 0) {
    Bytes bytes(count * SizeOf(dtype));
    std::normal_distribution normal(mean, deviation);
    for (int64_t i = 0; i < count; ++i) reference::Put(bytes, dtype, i, normal(random_));
    return bytes;
  }

 protected:
  void SetUp() override {
    static auto& devices = *new std::map<std::string, Device>();  // Opening a GPU takes a second.
    const std::string name = GetParam();
    device_ = &devices[name];
    if (device_->backend != nullptr) return;
    if (name == "cuda") {
      auto gpu = cuda::NewBackend(0);
      if (absl::IsNotFound(gpu.status())) GTEST_SKIP() << gpu.status().message();
      device_->backend = std::move(gpu).value();
    } else {
      device_->backend = cpu::NewBackend({.portable = name == "portable"});
    }
    device_->stream = backend().NewStream(Priority::kNormal).value();
  }
  void TearDown() override { FreeAll(); }

 private:
  static constexpr size_t kGuard = 32;

  struct Device {
    std::unique_ptr<Backend> backend;
    std::unique_ptr<Stream> stream;
  };

  Device* device_ = nullptr;
  std::vector<void*> allocations_;
  std::mt19937_64 random_{8};  // NOLINT(bugprone-random-generator-seed): tests must repeat.
};

// NOLINTBEGIN(bugprone-macro-parentheses): the argument names a class.
#define FP8D_KERNEL_SUITE(NAME)                                                       \
  class NAME : public KernelTest {};                                                  \
  INSTANTIATE_TEST_SUITE_P(Backend, NAME, testing::Values("cpu", "portable", "cuda"), \
                           [](const auto& info) { return std::string(info.param); })
// NOLINTEND(bugprone-macro-parentheses)

}  // namespace fp8d

#endif  // FP8D_TESTS_KERNELS_FIXTURE_H_
