#include <initializer_list>
#include <string_view>

#include "fp8d/info.h"
#include "fp8d/quantize.h"
#include "fp8d/tensor.h"
#include "fp8d/transport.h"

namespace fp8d::client {
namespace {

// Enumerators count from 1, as on the wire. A newer server may send one that has no name here.
template <typename Enum>
std::string_view NameIn(Enum value, std::initializer_list<std::string_view> names) {
  const size_t index = static_cast<size_t>(value) - 1;
  return index < names.size() ? names.begin()[index] : "unknown";
}

}  // namespace

std::string_view Name(DType dtype) {
  return NameIn(dtype, {"fp32", "bf16", "fp16", "e4m3", "e5m2", "e8m0"});
}

std::string_view Name(Format format) { return NameIn(format, {"e4m3", "e5m2"}); }

std::string_view Name(Granularity granularity) {
  return NameIn(granularity, {"tensor", "row", "column", "1x128", "128x1", "128x128", "mx"});
}

std::string_view Name(AmaxAlgorithm algorithm) { return NameIn(algorithm, {"max", "most_recent"}); }

std::string_view Name(Recipe recipe) {
  return NameIn(recipe,
                {"delayed", "tensorwise", "rowwise", "rowwise_with_gw_hp", "blockwise", "bf16"});
}

std::string_view Name(Transport transport) {
  return NameIn(transport, {"auto", "network", "shared_memory", "cuda_ipc"});
}

std::string_view Name(Scaling scaling) { return NameIn(scaling, {"delayed", "dynamic"}); }

}  // namespace fp8d::client
