#include "server/scheduling/warm_up.h"

#include <string>

#include "server/base/errors.h"
#include "server/operations/execute.h"

namespace fp8d {
namespace {

Tensor Zeros(DType dtype, int64_t rows, int64_t cols) {
  return {.dtype = dtype,
          .shape = {rows, cols},
          .storage = absl::Cord(std::string(rows * cols * SizeOf(dtype), '\0'))};
}

}  // namespace

absl::Status WarmUp(const Lane& lane, bool runs_layers) {
  Session session({.id = "warm-up"}, 0, Snapshot{}, {},
                  ScalingCharge(std::make_shared<std::atomic<uint64_t>>(0)), nullptr);
  for (const DType dtype : {DType::kFp32, DType::kBf16, DType::kFp16}) {
    op::Quantize quantize;
    for (const int64_t size : {15, 16}) {  // Unaligned and aligned rows take different kernels.
      for (const Group group : {kTensorGroup, kRowGroup, kColumnGroup, k1x128Group}) {
        for (const ProducerSpec& producer : {ProducerSpec(), ProducerSpec(Norm{}),
                                             ProducerSpec(SwiGlu{Zeros(dtype, size, size)})}) {
          quantize.items.push_back(
              {.input = Zeros(dtype, size, size), .group = group, .producer = producer});
        }
      }
    }
    const std::string layer(Name(dtype));
    const Tensor square = Zeros(dtype, 16, 16);
    Call call{.operations = {quantize,
                             op::Dequantize{{{.data = Zeros(DType::kE4M3, 16, 16),
                                              .scale_inv = Zeros(DType::kFp32, 1, 1),
                                              .dtype = dtype}}},
                             op::CreateLayer{.name = layer, .weight = square}}};
    for (const ProducerSpec& producer :
         {ProducerSpec(), ProducerSpec(Norm{}), ProducerSpec(SwiGlu{})}) {
      const int64_t width = std::holds_alternative<SwiGlu>(producer) ? 32 : 16;
      call.operations.emplace_back(op::Forward{.layer = layer,
                                               .input = Zeros(dtype, 16, width),
                                               .producer = producer,
                                               .keep_as = layer});
      call.operations.emplace_back(op::Backward{.handle = layer, .grad_output = square});
    }
    if (!runs_layers) call.operations.resize(2);
    const SessionCall batch[] = {{call, &session}};
    ABSL_RETURN_IF_ERROR(In(Execute(batch, lane, Limits{}).front().status(), "warm-up"));
  }
  return absl::OkStatus();
}

}  // namespace fp8d
