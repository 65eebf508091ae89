// The driver's calls for what the runtime lacks: shareable memory, tensor maps, and a thread's
// current context. Linking the driver would need it at start-up.

#ifndef FP8D_KERNELS_CUDA_DRIVER_H_
#define FP8D_KERNELS_CUDA_DRIVER_H_

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace fp8d::cuda {

struct Driver {
  void* Find(const char* name) {
    void* function = nullptr;
    cudaGetDriverEntryPointByVersion(name, &function, CUDA_VERSION, cudaEnableDefault);
    complete = complete && function != nullptr;
    return function;
  }

  bool complete = true;
#define FP8D_SYMBOL(NAME) \
  decltype(&::NAME) NAME = reinterpret_cast<decltype(&::NAME)>(Find(#NAME))  // NOLINT(bugprone-*)
  FP8D_SYMBOL(cuCtxGetCurrent);
  FP8D_SYMBOL(cuCtxSetCurrent);
  FP8D_SYMBOL(cuGetErrorName);
  FP8D_SYMBOL(cuMemAddressFree);
  FP8D_SYMBOL(cuMemAddressReserve);
  FP8D_SYMBOL(cuMemCreate);
  FP8D_SYMBOL(cuMemExportToShareableHandle);
  FP8D_SYMBOL(cuMemMap);
  FP8D_SYMBOL(cuMemRelease);
  FP8D_SYMBOL(cuMemSetAccess);
  FP8D_SYMBOL(cuMemUnmap);
  FP8D_SYMBOL(cuTensorMapEncodeTiled);
#undef FP8D_SYMBOL
};

inline const Driver& Cu() {
  static const Driver driver;
  return driver;
}

// Gives the thread its context back, whatever GPU is selected meanwhile. Selecting the earlier GPU
// by number would instead make a context on GPU 0 for a thread that had none.
class DeviceGuard {
 public:
  DeviceGuard() { Cu().cuCtxGetCurrent(&context_); }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;
  ~DeviceGuard() {
    CUcontext now = nullptr;
    Cu().cuCtxGetCurrent(&now);
    if (now != context_) Cu().cuCtxSetCurrent(context_);
  }

 private:
  CUcontext context_ = nullptr;
};

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_DRIVER_H_
