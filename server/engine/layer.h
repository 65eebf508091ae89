#ifndef FP8D_SERVER_ENGINE_LAYER_H_
#define FP8D_SERVER_ENGINE_LAYER_H_

#include <memory>
#include <optional>

#include "server/engine/operations.h"
#include "server/engine/region.h"

namespace fp8d {

// A contiguous copy of a tensor that a client gave.
struct Parameter {
  Kept memory;
  DType dtype = DType::kFp32;
};

// The FP8 copy of one version of a weight.
struct CastWeight {
  Kept memory;
  ScaledMatrix matrix;
  Place data;
  Place scale_inv;
  // Both are known once the call that made the copy has run; a delayed scale is known before.
  float scale = 0;
  std::optional<float> amax;
};

// Never changed once made: a call that changes a layer replaces it.
struct Layer {
  LayerInfo info;
  Parameter weight;
  Parameter bias;
  std::shared_ptr<CastWeight> cast;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_LAYER_H_
