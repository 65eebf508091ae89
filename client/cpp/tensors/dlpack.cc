#include "fp8d/dlpack.h"

#include <dlpack/dlpack.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/strided.h"

namespace fp8d::client {
namespace {

// The first with FP8 types. The header's own would claim more than these tensors need.
constexpr DLPackVersion kDlVersion = {1, 1};

// In the order of DType.
constexpr std::array<DLDataType, 6> kDlTypes = {{{kDLFloat, 32, 1},
                                                 {kDLBfloat, 16, 1},
                                                 {kDLFloat, 16, 1},
                                                 {kDLFloat8_e4m3fn, 8, 1},
                                                 {kDLFloat8_e5m2, 8, 1},
                                                 {kDLFloat8_e8m0fnu, 8, 1}}};

struct DlExport {
  explicit DlExport(Tensor exported) : tensor(std::move(exported)) {}

  Tensor tensor;
  Shape shape;
  std::vector<int64_t> strides;
  DLManagedTensorVersioned managed;
};

}  // namespace

DLManagedTensorVersioned* ToDLPack(Tensor tensor) {
  auto* owner = new DlExport(std::move(tensor));
  owner->shape = owner->tensor.shape();
  owner->strides.assign(owner->shape.size(), 1);
  for (size_t i = owner->shape.size(); i-- > 1;) {
    owner->strides[i - 1] = owner->strides[i] * std::max<int64_t>(owner->shape[i], 1);
  }
  const std::optional<Gpu>& gpu = owner->tensor.gpu();
  owner->managed = {
      .version = kDlVersion,
      .manager_ctx = owner,
      .deleter = [](auto* managed) { delete static_cast<DlExport*>(managed->manager_ctx); },
      .dl_tensor = {.data = owner->tensor.mutable_bytes().data(),
                    .device = gpu ? DLDevice{kDLCUDA, gpu->ordinal} : DLDevice{kDLCPU, 0},
                    .ndim = static_cast<int32_t>(owner->shape.size()),
                    .dtype = kDlTypes[static_cast<size_t>(owner->tensor.dtype()) - 1],
                    .shape = owner->shape.data(),
                    .strides = owner->strides.data()}};
  return &owner->managed;
}

absl::StatusOr<TensorView> ViewDLPack(const DLManagedTensorVersioned& tensor, CUstream_st* stream) {
  if (tensor.version.major != kDlVersion.major) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor is of DLPack ", tensor.version.major, ".x, but fp8d reads 1.x"));
  }
  const DLTensor& from = tensor.dl_tensor;
  const auto* type = std::ranges::find_if(kDlTypes, [&](const DLDataType& known) {
    return known.code == from.dtype.code && known.bits == from.dtype.bits &&
           known.lanes == from.dtype.lanes;
  });
  if (type == kDlTypes.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the DLPack type with code ", from.dtype.code, " and ", from.dtype.bits,
                     " bits is none of fp32, bf16, fp16, e4m3, e5m2 and e8m0"));
  }
  TensorView view{.dtype = static_cast<DType>(type - kDlTypes.begin() + 1),
                  .shape = Shape(from.shape, from.shape + from.ndim)};
  if (from.device.device_type == kDLCUDA) {
    view.gpu = Gpu{from.device.device_id, stream};
  } else if (from.device.device_type != kDLCPU && from.device.device_type != kDLCUDAHost) {
    return absl::InvalidArgumentError(absl::StrCat(
        "the DLPack device type ", from.device.device_type, " is neither the host nor a CUDA GPU"));
  }
  if (from.strides != nullptr) view.strides.assign(from.strides, from.strides + from.ndim);
  ABSL_RETURN_IF_ERROR(ByteSize(view.shape, ElementSize(view.dtype)).status());
  // Validate() names strides that are negative or overflow.
  view.bytes = {static_cast<const std::byte*>(from.data) + from.byte_offset,
                internal::Extent(view).value_or(0)};
  ABSL_RETURN_IF_ERROR(view.Validate());
  return view;
}

}  // namespace fp8d::client
