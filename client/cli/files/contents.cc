#include "client/cli/files/contents.h"

#include <algorithm>
#include <iterator>

#include "absl/strings/str_cat.h"

namespace fp8d::cli {
namespace {

constexpr ElementType kElementTypes[] = {
    {"fp64", "F64", "f8", 8, client::DType::kFp32},
    {"fp32", "F32", "f4", 4, client::DType::kFp32},
    {"bf16", "BF16", "", 2, client::DType::kBf16},
    {"fp16", "F16", "f2", 2, client::DType::kFp16},
    {"e4m3", "F8_E4M3", "", 1, client::DType::kE4M3},
    {"e5m2", "F8_E5M2", "", 1, client::DType::kE5M2},
    {"e8m0", "F8_E8M0", "", 1, client::DType::kE8M0},
    {"e4m3fnuz", "F8_E4M3FNUZ", "", 1},
    {"e5m2fnuz", "F8_E5M2FNUZ", "", 1},
    {"complex64", "C64", "", 8},
    {"bool", "BOOL", "b1", 1},
    {"int8", "I8", "i1", 1},
    {"int16", "I16", "i2", 2},
    {"int32", "I32", "i4", 4},
    {"int64", "I64", "i8", 8},
    {"uint8", "U8", "u1", 1},
    {"uint16", "U16", "u2", 2},
    {"uint32", "U32", "u4", 4},
    {"uint64", "U64", "u8", 8},
};

const ElementType* FindType(std::string_view ElementType::* field, std::string_view value) {
  const ElementType* type = std::ranges::find(kElementTypes, value, field);
  return value.empty() || type == std::end(kElementTypes) ? nullptr : type;
}

}  // namespace

const ElementType* ElementType::FromSafetensors(std::string_view code) {
  return FindType(&ElementType::safetensors, code);
}

const ElementType* ElementType::FromNpy(std::string_view code) {
  return FindType(&ElementType::npy, code);
}

const ElementType* ElementType::FromName(std::string_view name) {
  return FindType(&ElementType::name, name);
}

std::string Describe(const Entry& entry) {
  return absl::StrCat(entry.type->name, " ", client::ToString(entry.shape));
}

}  // namespace fp8d::cli
