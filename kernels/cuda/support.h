// Which products each GPU can run. A capability is as in 90 for Hopper.

#ifndef FP8D_KERNELS_CUDA_SUPPORT_H_
#define FP8D_KERNELS_CUDA_SUPPORT_H_

#include <cstddef>

#include "absl/status/status.h"
#include "absl/strings/str_cat.h"
#include "kernels/types.h"

namespace fp8d::cuda {

// From the table of scaling modes in cuBLAS's manual.
inline absl::Status CheckProductScales(int capability, Group group) {
  if (group.is_tensor() || capability == 90) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("cuBLASLt multiplies with scales by ", Name(group),
                   " only on Hopper, and this GPU has ", "compute capability ", capability / 10,
                   ".", capability % 10, "; use the recipe delayed or tensorwise"));
}

// The grouped products are written for Hopper's tensor cores, whose instructions no other GPU has.
inline absl::Status CheckHasWgmma(int capability) {
  if (capability == 90) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrCat("experts run in FP8 only on Hopper, and this GPU has compute capability ",
                   capability / 10, ".", capability % 10));
}

// `version` is as in 130100. CUDA 13.2, whose cuBLAS is 13.3, fixed wrong results beside other
// streams and illegal accesses on Blackwell (NVIDIA's bugs 5807900 and 5846563).
inline absl::Status CheckLibraryVersion(int capability, size_t version) {
  if (capability < 100 || version >= 130300) return absl::OkStatus();
  return absl::FailedPreconditionError(absl::StrCat(
      "cuBLASLt ", version / 10000, ".", version / 100 % 100, ".", version % 100,
      " can give wrong FP8 products on Blackwell; install 13.3 or later, which is CUDA 13.2's"));
}

}  // namespace fp8d::cuda

#endif  // FP8D_KERNELS_CUDA_SUPPORT_H_
