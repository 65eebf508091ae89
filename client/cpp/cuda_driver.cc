#include "client/cpp/cuda_driver.h"

#include <dlfcn.h>

#include <array>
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

// cuda.h's ABI, so that the library builds without a toolkit.
using Address = unsigned long long;  // CUdeviceptr
using Memory = unsigned long long;   // CUmemGenericAllocationHandle
using Flags = unsigned long long;
using Context = void*;
constexpr int kOutOfMemory = 2;
constexpr int kPosixFileDescriptor = 1;

// CUmemAccessDesc.
struct Access {
  int location_type = 1;  // CU_MEM_LOCATION_TYPE_DEVICE
  int ordinal = 0;
  int flags = 3;  // CU_MEM_ACCESS_FLAGS_PROT_READWRITE
};

// Null without a driver.
void* Library() {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW | RTLD_LOCAL);
  return library;
}

absl::Status Failure(const char* function, int result) {
  const char* text = nullptr;
  using Describe = int (*)(int, const char**);
  if (void* describe = dlsym(Library(), "cuGetErrorString")) {
    reinterpret_cast<Describe>(describe)(result, &text);
  }
  return {result == kOutOfMemory ? absl::StatusCode::kResourceExhausted
                                 : absl::StatusCode::kFailedPrecondition,
          absl::StrCat(function, ": ", text == nullptr ? "unknown error" : text, " (CUDA error ",
                       result, ")")};
}

template <typename... Arguments>
class Function {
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
    const int result = reinterpret_cast<int (*)(Arguments...)>(symbol_)(arguments...);
    return result == 0 ? absl::OkStatus() : Failure(name_, result);
  }

 private:
  const char* name_;
  void* symbol_;
};

struct Driver {
  Function<unsigned> init = "cuInit";
  Function<int*> device_count = "cuDeviceGetCount";
  Function<int*, int> device = "cuDeviceGet";
  Function<char*, int> uuid = "cuDeviceGetUuid_v2";
  Function<Context*, int> retain_primary_context = "cuDevicePrimaryCtxRetain";
  Function<Context> push_context = "cuCtxPushCurrent_v2";
  Function<Context*> pop_context = "cuCtxPopCurrent_v2";
  Function<> synchronize_context = "cuCtxSynchronize";
  Function<CUstream_st*> synchronize_stream = "cuStreamSynchronize";
  Function<Address, Address, size_t, CUstream_st*> copy = "cuMemcpyAsync";
  Function<Address*, size_t> allocate = "cuMemAlloc_v2";
  Function<Address> free = "cuMemFree_v2";
  Function<Memory*, void*, int> import_memory = "cuMemImportFromShareableHandle";
  Function<Memory> release = "cuMemRelease";
  Function<Address*, size_t, size_t, Address, Flags> reserve = "cuMemAddressReserve";
  Function<Address, size_t> unreserve = "cuMemAddressFree";
  Function<Address, size_t, size_t, Memory, Flags> map = "cuMemMap";
  Function<Address, size_t> unmap = "cuMemUnmap";
  Function<Address, size_t, const Access*, size_t> set_access = "cuMemSetAccess";
};

const Driver& Api() {
  static const Driver driver;
  return driver;
}

// Retained for the life of the process, since tensors may be.
absl::StatusOr<Context> PrimaryContext(int ordinal) {
  static absl::NoDestructor<absl::Mutex> mutex;
  static absl::NoDestructor<std::map<int, Context>> contexts;
  absl::MutexLock lock(*mutex);
  if (const auto known = contexts->find(ordinal); known != contexts->end()) return known->second;
  int device = 0;
  Context context = nullptr;
  ABSL_RETURN_IF_ERROR(Api().init(0));
  ABSL_RETURN_IF_ERROR(Api().device(&device, ordinal));
  ABSL_RETURN_IF_ERROR(Api().retain_primary_context(&context, device));
  return (*contexts)[ordinal] = context;
}

// Leaves the thread's own context as it was.
absl::Status OnGpu(int ordinal, absl::FunctionRef<absl::Status()> work) {
  ABSL_ASSIGN_OR_RETURN(Context context, PrimaryContext(ordinal),
                        _.SetPrepend() << "GPU " << ordinal << ": ");
  ABSL_RETURN_IF_ERROR(Api().push_context(context));
  absl::Status status = work();
  status.Update(Api().pop_context(&context));
  return status;
}

// `free` runs on the GPU's context when the last copy goes. It fails only as the process exits.
template <typename Free>
std::shared_ptr<std::byte> Own(int ordinal, Address address, Free free) {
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
    int device = 0;
    std::array<char, 16> found{};
    ABSL_RETURN_IF_ERROR(Api().device(&device, ordinal));
    ABSL_RETURN_IF_ERROR(Api().uuid(found.data(), device));
    if (uuid == std::string_view(found.data(), found.size())) return ordinal;
  }
  return -1;
}

absl::StatusOr<std::shared_ptr<std::byte>> Allocate(int ordinal, size_t size) {
  if (size == 0) return nullptr;
  Address address = 0;
  ABSL_RETURN_IF_ERROR(OnGpu(ordinal, [&] { return Api().allocate(&address, size); }));
  return Own(ordinal, address, [address] { return Api().free(address); });
}

absl::StatusOr<std::shared_ptr<std::byte>> Import(int ordinal, int descriptor, size_t size) {
  std::shared_ptr<std::byte> mapping;
  ABSL_RETURN_IF_ERROR(OnGpu(ordinal, [&]() -> absl::Status {
    Memory memory = 0;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the driver takes the descriptor as a pointer.
    void* const handle = reinterpret_cast<void*>(static_cast<intptr_t>(descriptor));
    ABSL_RETURN_IF_ERROR(Api().import_memory(&memory, handle, kPosixFileDescriptor));
    // The mapping keeps the memory alive.
    const absl::Cleanup release = [&] { Api().release(memory).IgnoreError(); };
    Address address = 0;
    ABSL_RETURN_IF_ERROR(Api().reserve(&address, size, /*alignment=*/0, /*addr=*/0, /*flags=*/0));
    mapping = Own(ordinal, address, [address, size] {
      // Unlike cuMemFree, unmapping does not wait for the kernels that still read the memory.
      absl::Status status = Api().synchronize_context();
      status.Update(Api().unmap(address, size));
      status.Update(Api().unreserve(address, size));
      return status;
    });
    ABSL_RETURN_IF_ERROR(Api().map(address, size, /*offset=*/0, memory, /*flags=*/0));
    const Access access{.ordinal = ordinal};
    return Api().set_access(address, size, &access, 1);
  }));
  return mapping;
}

absl::Status StartCopy(const Gpu& gpu, std::byte* to, const std::byte* from, size_t size) {
  if (size == 0) return absl::OkStatus();
  return OnGpu(gpu.ordinal, [&] {
    return Api().copy(reinterpret_cast<Address>(to), reinterpret_cast<Address>(from), size,
                      gpu.stream);
  });
}

absl::Status Copy(const Gpu& gpu, std::byte* to, const std::byte* from, size_t size) {
  if (size == 0) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(StartCopy(gpu, to, from, size));
  return Synchronize(gpu);
}

absl::Status Synchronize(const Gpu& gpu) {
  return OnGpu(gpu.ordinal, [&] { return Api().synchronize_stream(gpu.stream); });
}

}  // namespace fp8d::client::internal::cuda
