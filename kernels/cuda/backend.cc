#include "kernels/cuda/backend.h"

#include <string>

#include "absl/status/status_macros.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/matmul.h"
#include "kernels/cuda/shared_memory.h"
#include "kernels/cuda/stream.h"
#include "kernels/cuda/support.h"

namespace fp8d::cuda {
namespace {

class CudaBackend final : public Backend {
 public:
  CudaBackend(int device, const cudaDeviceProp& properties)
      : device_(device),
        capability_(properties.major * 10 + properties.minor),
        description_(properties.name),
        uuid_(properties.uuid.bytes, sizeof properties.uuid.bytes),
        memory_bytes_(properties.totalGlobalMem) {}

  std::string name() const override { return absl::StrCat("cuda:", device_); }
  std::string description() const override { return description_; }
  std::string uuid() const override { return uuid_; }
  size_t memory_bytes() const override { return memory_bytes_; }
  bool is_host() const override { return false; }

  absl::StatusOr<void*> Allocate(MemorySpace space, size_t bytes) override {
    ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(device_), "selecting the GPU"));
    // Kernels read whole 16-byte pieces at a tensor's ragged end.
    bytes = RoundUp(static_cast<int64_t>(bytes), 16);
    const bool pinned = space == MemorySpace::kStaging;
    void* memory = nullptr;
    ABSL_RETURN_IF_ERROR(
        Check(pinned ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes),
              absl::StrCat(name(), ": taking ", bytes, pinned ? " pinned bytes" : " bytes")));
    return memory;
  }

  void Free(MemorySpace space, void* memory) override {
    cudaSetDevice(device_);
    space == MemorySpace::kStaging ? cudaFreeHost(memory) : cudaFree(memory);
  }

  absl::StatusOr<std::shared_ptr<const SharedMemory>> Share(MemorySpace space,
                                                            size_t bytes) override {
    return (space == MemorySpace::kStaging ? ShareHostMemory : ShareDeviceMemory)(device_, bytes);
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(device_), "selecting the GPU"));
    absl::Status started =
        Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, cudaStreamPerThread), "a copy");
    ABSL_RETURN_IF_ERROR(Wait(device_, cudaStreamPerThread));
    return started;
  }

  size_t ScratchBytes(int64_t rows, int64_t cols, Group group) const override {
    return CastScratchBytes(rows, cols, group);
  }

  size_t ProductWorkspaceBytes() const override { return Multiplier::kWorkspaceBytes; }
  absl::Status CheckProducts(Group group) const override {
    return CheckProductScales(capability_, group);
  }
  absl::Status CheckGroupedProducts() const override { return CheckHasWgmma(capability_); }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Priority priority) override {
    return cuda::NewStream(device_, priority);
  }
  absl::StatusOr<std::unique_ptr<BorrowedStream>> NewBorrowedStream() override {
    return cuda::NewBorrowedStream(device_);
  }

 private:
  const int device_;
  const int capability_;
  const std::string description_;
  const std::string uuid_;
  const size_t memory_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Backend>> NewBackend(int index) {
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0) return absl::NotFoundError("no NVIDIA driver is installed");
  int count = 0;
  const cudaError_t error = cudaGetDeviceCount(&count);
  if (error != cudaErrorNoDevice && error != cudaErrorStubLibrary) {
    ABSL_RETURN_IF_ERROR(Check(error, "starting CUDA 13, which needs driver 580 or later"));
  }
  if (index >= count) {
    return absl::NotFoundError(absl::StrCat("CUDA sees ", count, count == 1 ? " GPU" : " GPUs"));
  }
  cudaDeviceProp properties{};
  ABSL_RETURN_IF_ERROR(Check(cudaGetDeviceProperties(&properties, index), "reading the GPU"));
  if (properties.major * 10 + properties.minor < 89) {
    return absl::NotFoundError(absl::StrCat(properties.name, " has compute capability ",
                                            properties.major, ".", properties.minor,
                                            ", but FP8 needs 8.9 or later"));
  }
  return std::make_unique<CudaBackend>(index, properties);
}

}  // namespace fp8d::cuda
