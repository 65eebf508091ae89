#include "fp8d/dlpack.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/strided.h"

namespace fp8d::client {
namespace {

// DLPack's ABI, which is fixed within a major version. FP8 types came with 1.1.
constexpr uint32_t kDlMajor = 1;
constexpr uint32_t kDlMinor = 1;
constexpr int32_t kDlCpu = 1;
constexpr int32_t kDlCuda = 2;
constexpr int32_t kDlCudaHost = 3;

struct DlType {
  bool operator==(const DlType&) const = default;

  uint8_t code;
  uint8_t bits;
  uint16_t lanes;
};

// In the order of DType.
constexpr std::array<DlType, 6> kDlTypes = {
    {{2, 32, 1}, {4, 16, 1}, {2, 16, 1}, {10, 8, 1}, {12, 8, 1}, {14, 8, 1}}};

struct DlManaged {
  uint32_t major;
  uint32_t minor;
  void* context;
  void (*deleter)(DLManagedTensorVersioned*);
  uint64_t flags;
  void* data;
  int32_t device_type;
  int32_t device_id;
  int32_t rank;
  DlType type;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
};
static_assert(sizeof(DlManaged) == 80);

struct DlExport {
  Tensor tensor;
  Shape shape;
  std::vector<int64_t> strides;
  DlManaged managed;
};

void DeleteDlExport(DLManagedTensorVersioned* managed) {
  delete static_cast<DlExport*>(reinterpret_cast<DlManaged*>(managed)->context);
}

}  // namespace

DLManagedTensorVersioned* ToDLPack(Tensor tensor) {
  auto* owner = new DlExport{.tensor = std::move(tensor)};
  owner->shape = owner->tensor.shape();
  owner->strides.assign(owner->shape.size(), 1);
  for (size_t i = owner->shape.size(); i-- > 1;) {
    owner->strides[i - 1] = owner->strides[i] * std::max<int64_t>(owner->shape[i], 1);
  }
  const std::optional<Gpu>& gpu = owner->tensor.gpu();
  owner->managed = {.major = kDlMajor,
                    .minor = kDlMinor,
                    .context = owner,
                    .deleter = DeleteDlExport,
                    .data = owner->tensor.mutable_bytes().data(),
                    .device_type = gpu ? kDlCuda : kDlCpu,
                    .device_id = gpu ? gpu->ordinal : 0,
                    .rank = static_cast<int32_t>(owner->shape.size()),
                    .type = kDlTypes[static_cast<size_t>(owner->tensor.dtype()) - 1],
                    .shape = owner->shape.data(),
                    .strides = owner->strides.data()};
  return reinterpret_cast<DLManagedTensorVersioned*>(&owner->managed);
}

absl::StatusOr<TensorView> ViewDLPack(const DLManagedTensorVersioned& tensor, CUstream_st* stream) {
  const auto& from = reinterpret_cast<const DlManaged&>(tensor);
  if (from.major != kDlMajor) {
    return absl::InvalidArgumentError(
        absl::StrCat("the tensor is of DLPack ", from.major, ".x, but fp8d reads 1.x"));
  }
  const auto* type = std::ranges::find(kDlTypes, from.type);
  if (type == kDlTypes.end()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the DLPack type with code ", from.type.code, " and ", from.type.bits,
                     " bits is none of fp32, bf16, fp16, e4m3, e5m2 and e8m0"));
  }
  TensorView view{.dtype = static_cast<DType>(type - kDlTypes.begin() + 1),
                  .shape = Shape(from.shape, from.shape + from.rank)};
  if (from.device_type == kDlCuda) {
    view.gpu = Gpu{from.device_id, stream};
  } else if (from.device_type != kDlCpu && from.device_type != kDlCudaHost) {
    return absl::InvalidArgumentError(absl::StrCat("the DLPack device type ", from.device_type,
                                                   " is neither the host nor a CUDA GPU"));
  }
  if (from.strides != nullptr) view.strides.assign(from.strides, from.strides + from.rank);
  ABSL_RETURN_IF_ERROR(ByteSize(view.shape, ElementSize(view.dtype)).status());
  // Validate() names strides that are negative or overflow.
  view.bytes = {static_cast<const std::byte*>(from.data) + from.byte_offset,
                internal::Extent(view).value_or(0)};
  ABSL_RETURN_IF_ERROR(view.Validate());
  return view;
}

}  // namespace fp8d::client
