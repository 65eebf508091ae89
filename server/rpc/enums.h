// The proto's enums beside the dispatcher's. Encoding takes the last entry for a value, so each
// table lists UNSPECIFIED's meaning first.

#ifndef FP8D_SERVER_RPC_ENUMS_H_
#define FP8D_SERVER_RPC_ENUMS_H_

#include <initializer_list>
#include <ranges>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "core/snapshot.h"
#include "fp8d/v1/buffer.pb.h"
#include "fp8d/v1/run.pb.h"
#include "server/base/errors.h"
#include "server/messages/operations.h"

namespace fp8d::rpc {

template <typename Wire, typename Plain>
struct EnumTable {
  std::string_view name;
  std::initializer_list<std::pair<Wire, Plain>> entries;

  absl::StatusOr<Plain> Decode(Wire value) const {
    for (const auto& [wire, plain] : entries) {
      if (wire == value) return plain;
    }
    if (value == 0) return Invalid("the ", name, " is unspecified");
    return Invalid("unknown ", name, " ", static_cast<int>(value));
  }

  Wire Encode(Plain value) const {
    for (const auto& [wire, plain] : entries | std::views::reverse) {
      if (plain == value) return wire;
    }
    return {};
  }
};

inline constexpr EnumTable<v1::DataType, DType> kDTypes = {"dtype",
                                                           {{v1::DATA_TYPE_FP32, DType::kFp32},
                                                            {v1::DATA_TYPE_BF16, DType::kBf16},
                                                            {v1::DATA_TYPE_FP16, DType::kFp16},
                                                            {v1::DATA_TYPE_E4M3, DType::kE4M3},
                                                            {v1::DATA_TYPE_E5M2, DType::kE5M2},
                                                            {v1::DATA_TYPE_E8M0, DType::kE8M0}}};

inline constexpr EnumTable<v1::BufferKind, BufferKind> kBufferKinds = {
    "buffer kind",
    {{v1::BUFFER_KIND_UNSPECIFIED, BufferKind::kPrivate},
     {v1::BUFFER_KIND_PRIVATE, BufferKind::kPrivate},
     {v1::BUFFER_KIND_SHARED_HOST, BufferKind::kSharedHost},
     {v1::BUFFER_KIND_SHARED_CUDA, BufferKind::kSharedCuda}}};

inline constexpr EnumTable<v1::Format, Format> kFormats = {"format",
                                                           {{v1::FORMAT_UNSPECIFIED, Format::kE4M3},
                                                            {v1::FORMAT_E4M3, Format::kE4M3},
                                                            {v1::FORMAT_E5M2, Format::kE5M2}}};

inline constexpr EnumTable<v1::Granularity, Group> kGranularities = {
    "granularity",
    {{v1::GRANULARITY_UNSPECIFIED, kTensorGroup},
     {v1::GRANULARITY_TENSOR, kTensorGroup},
     {v1::GRANULARITY_ROW, kRowGroup},
     {v1::GRANULARITY_COLUMN, kColumnGroup},
     {v1::GRANULARITY_BLOCK_1X128, k1x128Group},
     {v1::GRANULARITY_BLOCK_128X1, k128x1Group},
     {v1::GRANULARITY_BLOCK_128X128, k128x128Group},
     {v1::GRANULARITY_MX, kMxGroup}}};

// Whether a layout has the row-major payload, and the transposed one.
inline constexpr EnumTable<v1::Layout, std::pair<bool, bool>> kLayouts = {
    "layout",
    {{v1::LAYOUT_UNSPECIFIED, {true, false}},
     {v1::LAYOUT_ROW_MAJOR, {true, false}},
     {v1::LAYOUT_TRANSPOSED, {false, true}},
     {v1::LAYOUT_BOTH, {true, true}}}};

inline constexpr EnumTable<v1::NormKind, Producer> kNormKinds = {
    "norm kind",
    {{v1::NORM_KIND_LAYER, Producer::kLayerNorm}, {v1::NORM_KIND_RMS, Producer::kRmsNorm}}};

inline constexpr EnumTable<v1::Activation, Activation> kActivations = {
    "activation",
    {{v1::ACTIVATION_UNSPECIFIED, Activation::kSilu},
     {v1::ACTIVATION_SILU, Activation::kSilu},
     {v1::ACTIVATION_GELU, Activation::kGelu},
     {v1::ACTIVATION_GELU_TANH, Activation::kGeluTanh}}};

inline constexpr EnumTable<v1::AmaxAlgorithm, AmaxAlgorithm> kAlgorithms = {
    "algorithm",
    {{v1::AMAX_ALGORITHM_UNSPECIFIED, AmaxAlgorithm::kMax},
     {v1::AMAX_ALGORITHM_MAX, AmaxAlgorithm::kMax},
     {v1::AMAX_ALGORITHM_MOST_RECENT, AmaxAlgorithm::kMostRecent}}};

inline constexpr EnumTable<v1::Recipe, Recipe> kRecipes = {
    "recipe",
    {{v1::RECIPE_UNSPECIFIED, Recipe::kDelayed},
     {v1::RECIPE_DELAYED, Recipe::kDelayed},
     {v1::RECIPE_TENSORWISE, Recipe::kTensorwise},
     {v1::RECIPE_ROWWISE, Recipe::kRowwise},
     {v1::RECIPE_ROWWISE_WITH_GW_HP, Recipe::kRowwiseWithGwHp},
     {v1::RECIPE_BLOCKWISE, Recipe::kBlockwise},
     {v1::RECIPE_BF16, Recipe::kBf16}}};

// Whether scaling is delayed; empty leaves it to the recipe.
inline constexpr EnumTable<v1::Scaling, std::optional<bool>> kScalings = {
    "scaling",
    {{v1::SCALING_UNSPECIFIED, std::nullopt},
     {v1::SCALING_DELAYED, true},
     {v1::SCALING_DYNAMIC, false}}};

inline constexpr EnumTable<v1::DeviceKind, TrainerDevice> kDeviceKinds = {
    "device kind",
    {{v1::DEVICE_KIND_CPU, TrainerDevice::kCpu}, {v1::DEVICE_KIND_CUDA, TrainerDevice::kCuda}}};

inline constexpr EnumTable<v1::WeightGradient, WeightGradient> kWeightGradients = {
    "weight_gradient",
    {{v1::WEIGHT_GRADIENT_UNSPECIFIED, WeightGradient::kReturn},
     {v1::WEIGHT_GRADIENT_RETURN, WeightGradient::kReturn},
     {v1::WEIGHT_GRADIENT_ACCUMULATE, WeightGradient::kAccumulate},
     {v1::WEIGHT_GRADIENT_SKIP, WeightGradient::kSkip}}};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_ENUMS_H_
