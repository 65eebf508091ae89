#include "client/cpp/tensors/cuda_driver.h"

#include <cuda.h>
#include <dlfcn.h>

#include <cstdint>
#include <map>

#include "absl/base/no_destructor.h"
#include "absl/cleanup/cleanup.h"
#include "absl/functional/function_ref.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"

namespace fp8d::client::internal::cuda {
namespace {

// Null without a driver.
void* Library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library;
}

absl::Status Failure(const char* function, CUresult result) {
  const char* text = nullptr;
  if (void* describe = dlsym(Library(), "cuGetErrorString")) {
    reinterpret_cast<decltype(&cuGetErrorString)>(describe)(result, &text);
  }
  return {result == CUDA_ERROR_OUT_OF_MEMORY ? absl::StatusCode::kResourceExhausted
                                             : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(function, ": ", text == nullptr ? "unknown error" : text, " (CUDA error ",
                       result, ")")};
}

template <typename Signature>
class Function;

template <typename... Arguments>
class Function<CUresult(Arguments...)> {
 public:
  // NOLINTNEXTLINE(google-explicit-constructor): keeps the table below readable.
  Function(const char* name)
      : name_(name), symbol_(Library() == nullptr ? nullptr : dlsym(Library(), name)) {}

  absl::Status operator()(Arguments... arguments) const {
    if (symbol_ == nullptr) {
      return absl::FailedPreconditionError(
          Library() == nullptr ? "this process has no CUDA driver (libcuda.so.1)"
                               : absl::StrCat("the CUDA driver is too old to have ", name_));
    }
    const CUresult result = reinterpret_cast<CUresult (*)(Arguments...)>(symbol_)(arguments...);
    return result == CUDA_SUCCESS ? absl::OkStatus() : Failure(name_, result);
  }

 private:
  const char* name_;
  void* symbol_;
};

// Names have their version, so that each symbol is the one whose type is taken from cuda.h.
struct Driver {
  Function<decltype(cuInit)> init = "cuInit";
  Function<decltype(cuDeviceGetCount)> device_count = "cuDeviceGetCount";
  Function<decltype(cuDeviceGet)> device = "cuDeviceGet";
  Function<decltype(cuDeviceGetUuid_v2)> uuid = "cuDeviceGetUuid_v2";
  Function<decltype(cuDevicePrimaryCtxRetain)> retain_primary_context = "cuDevicePrimaryCtxRetain";
  Function<decltype(cuCtxPushCurrent_v2)> push_context = "cuCtxPushCurrent_v2";
  Function<decltype(cuCtxPopCurrent_v2)> pop_context = "cuCtxPopCurrent_v2";
  Function<decltype(cuCtxSynchronize)> synchronize_context = "cuCtxSynchronize";
  Function<decltype(cuStreamSynchronize)> synchronize_stream = "cuStreamSynchronize";
  Function<decltype(cuMemcpyAsync)> copy = "cuMemcpyAsync";
  Function<decltype(cuMemAlloc_v2)> allocate = "cuMemAlloc_v2";
  Function<decltype(cuMemFree_v2)> free = "cuMemFree_v2";
  Function<decltype(cuMemImportFromShareableHandle)> import_memory =
      "cuMemImportFromShareableHandle";
  Function<decltype(cuMemRelease)> release = "cuMemRelease";
  Function<decltype(cuMemAddressReserve)> reserve = "cuMemAddressReserve";
  Function<decltype(cuMemAddressFree)> unreserve = "cuMemAddressFree";
  Function<decltype(cuMemMap)> map = "cuMemMap";
  Function<decltype(cuMemUnmap)> unmap = "cuMemUnmap";
  Function<decltype(cuMemSetAccess)> set_access = "cuMemSetAccess";
};

const Driver& Api() {
  static const Driver driver;
  return driver;
}

// Retained for the life of the process, since tensors may be.
absl::StatusOr<CUcontext> PrimaryContext(int ordinal) {
  static absl::NoDestructor<absl::Mutex> mutex;
  static absl::NoDestructor<std::map<int, CUcontext>> contexts;
  absl::MutexLock lock(*mutex);
  if (const auto known = contexts->find(ordinal); known != contexts->end()) return known->second;
  CUdevice device = 0;
  CUcontext context = nullptr;
  ABSL_RETURN_IF_ERROR(Api().init(0));
  ABSL_RETURN_IF_ERROR(Api().device(&device, ordinal));
  ABSL_RETURN_IF_ERROR(Api().retain_primary_context(&context, device));
  return (*contexts)[ordinal] = context;
}

// Leaves the thread's own context as it was.
absl::Status OnGpu(int ordinal, absl::FunctionRef<absl::Status()> work) {
  ABSL_ASSIGN_OR_RETURN(CUcontext context, PrimaryContext(ordinal),
                        _.SetPrepend() << "GPU " << ordinal << ": ");
  ABSL_RETURN_IF_ERROR(Api().push_context(context));
  absl::Status status = work();
  status.Update(Api().pop_context(&context));
  return status;
}

// `free` runs on the GPU's context when the last copy goes. It fails only as the process exits.
template <typename Free>
std::shared_ptr<std::byte> Own(int ordinal, CUdeviceptr address, Free free) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver's addresses are integers.
  return {reinterpret_cast<std::byte*>(address),
          [ordinal, free](std::byte*) { OnGpu(ordinal, free).IgnoreError(); }};
}

}  // namespace

absl::StatusOr<int> FindOrdinal(std::string_view uuid) {
  int count = 0;
  ABSL_RETURN_IF_ERROR(Api().init(0));
  ABSL_RETURN_IF_ERROR(Api().device_count(&count));
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    CUuuid found{};
    ABSL_RETURN_IF_ERROR(Api().device(&device, ordinal));
    ABSL_RETURN_IF_ERROR(Api().uuid(&found, device));
    if (uuid == std::string_view(found.bytes, sizeof found.bytes)) return ordinal;
  }
  return -1;
}

absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int ordinal, size_t size) {
  if (size == 0) return nullptr;
  CUdeviceptr address = 0;
  ABSL_RETURN_IF_ERROR(OnGpu(ordinal, [&] { return Api().allocate(&address, size); }));
  return Own(ordinal, address, [address] { return Api().free(address); });
}

absl::StatusOr<std::shared_ptr<std::byte>> Import(int ordinal, int descriptor, size_t size) {
  std::shared_ptr<std::byte> mapping;
  ABSL_RETURN_IF_ERROR(OnGpu(ordinal, [&]() -> absl::Status {
    CUmemGenericAllocationHandle memory = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the descriptor as a pointer.
    void* const handle = reinterpret_cast<void*>(static_cast<intptr_t>(descriptor));
    ABSL_RETURN_IF_ERROR(
        Api().import_memory(&memory, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
    // The mapping keeps the memory alive.
    const absl::Cleanup release = [&] { Api().release(memory).IgnoreError(); };
    CUdeviceptr address = 0;
    ABSL_RETURN_IF_ERROR(Api().reserve(&address, size, /*alignment=*/0, /*addr=*/0, /*flags=*/0));
    mapping = Own(ordinal, address, [address, size] {
      // Unlike cuMemFree, unmapping does not wait for the kernels that still read the memory.
      absl::Status status = Api().synchronize_context();
      status.Update(Api().unmap(address, size));
      status.Update(Api().unreserve(address, size));
      return status;
    });
    ABSL_RETURN_IF_ERROR(Api().map(address, size, /*offset=*/0, memory, /*flags=*/0));
    const CUmemAccessDesc access = {
        .location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = ordinal},
        .flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    return Api().set_access(address, size, &access, 1);
  }));
  return mapping;
}

absl::Status StartCopy(const Gpu& gpu, std::byte* to, const std::byte* from, size_t size) {
  if (size == 0) return absl::OkStatus();
  return OnGpu(gpu.ordinal, [&] {
    return Api().copy(reinterpret_cast<CUdeviceptr>(to), reinterpret_cast<CUdeviceptr>(from), size,
                      gpu.stream);
  });
}

absl::Status Synchronize(const Gpu& gpu) {
  return OnGpu(gpu.ordinal, [&] { return Api().synchronize_stream(gpu.stream); });
}

}  // namespace fp8d::client::internal::cuda
