// What a file of tensors holds, whatever its format.

#ifndef FP8D_CLIENT_CLI_FILES_CONTENTS_H_
#define FP8D_CLIENT_CLI_FILES_CONTENTS_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "fp8d/tensor.h"

namespace fp8d::cli {

// There is one object for each type, so their addresses can be compared.
struct ElementType {
  // All return null for a type that is not known.
  static const ElementType* FromSafetensors(std::string_view code);
  static const ElementType* FromNpy(std::string_view code);
  static const ElementType* FromName(std::string_view name);
  static const ElementType* Of(client::DType dtype) { return FromName(client::Name(dtype)); }

  // A float of 16 bits or more.
  bool is_wide_float() const { return dtype && size > 1; }
  bool is_float64() const { return dtype && size == 8; }
  // fp32, bf16 or fp16, whose bytes are cast as they are.
  bool is_castable() const { return is_wide_float() && !is_float64(); }
  bool is_fp8() const { return safetensors.starts_with("F8_"); }

  // As in "bf16", "BF16" and, without the byte order, "f2". NumPy lacks some types.
  std::string_view name;
  std::string_view safetensors;
  std::string_view npy;
  size_t size;
  // The type that the server takes it as: fp32 for fp64.
  std::optional<client::DType> dtype;
};

struct Entry {
  // client::ByteSize() must accept the shape, as it does for every entry of a file that has opened.
  uint64_t size() const { return client::ByteSize(shape, type->size).value(); }

  std::string name;
  const ElementType* type = nullptr;
  client::Shape shape;
  // From the start of the file.
  uint64_t offset = 0;
  // Only in .npy files that are read.
  bool big_endian = false;
  bool column_major = false;
};

// As in "bf16 [4, 4]".
std::string Describe(const Entry& entry);

using Metadata = std::map<std::string, std::string>;

struct Contents {
  std::vector<Entry> entries;
  Metadata metadata;
};

}  // namespace fp8d::cli

#endif  // FP8D_CLIENT_CLI_FILES_CONTENTS_H_
