#include "client/cli/checkpoint/weight.h"

#include <algorithm>
#include <set>

#include "absl/status/status_macros.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/checkpoint/names.h"
#include "client/cli/files/fp8_file.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// The stored rows that are transposed together. Their tile stays in the L2 cache.
constexpr int64_t kBandRows = 64;

bool IsAsStored(const Window& window, client::DType dtype) {
  return !window.scales && window.stored->type->dtype == dtype;
}

absl::Status ReadTile(const Window& window, Range rows, Range cols, client::DType dtype,
                      std::span<std::byte> to) {
  ABSL_ASSIGN_OR_RETURN(const client::Tensor payload, window.stored->ReadTile(rows, cols));
  if (!window.scales) {
    Widen(Unscaled(ValuesOf(payload)), dtype, to.data());
    return absl::OkStatus();
  }
  ABSL_ASSIGN_OR_RETURN(const std::vector<float> table, window.scales->Read(rows));
  for (int64_t row = 0; row < rows.size(); ++row) {
    Scaled scaled =
        window.scales->grid.Apply(RowOf(payload, row), rows.begin + row, table, rows.begin);
    scaled.skipped = cols.begin;
    Widen(scaled, dtype, to.data() + row * cols.size() * client::ElementSize(dtype));
  }
  return absl::OkStatus();
}

// `cols` are the stored columns that become the rows of `to`.
absl::Status ReadTransposed(const Window& window, Range cols, client::DType dtype, std::byte* to,
                            int64_t pitch) {
  for (int64_t first = window.rows.begin; first < window.rows.end; first += kBandRows) {
    const Range band = {first, std::min(window.rows.end, first + kBandRows)};
    ABSL_ASSIGN_OR_RETURN(client::Tensor tile,
                          IsAsStored(window, dtype)
                              ? window.stored->ReadTile(band, cols)
                              : client::Tensor::Allocate(dtype, {band.size(), cols.size()}));
    if (!IsAsStored(window, dtype)) {
      ABSL_RETURN_IF_ERROR(ReadTile(window, band, cols, dtype, tile.mutable_bytes()));
    }
    Transpose(ValuesOf(tile), cols.size(),
              to + (first - window.rows.begin) * client::ElementSize(dtype), pitch);
  }
  return absl::OkStatus();
}

absl::Status CheckNoAdapter(const Checkpoint& source) {
  for (const auto& [name, tensor] : source.tensors) {
    if (!name.starts_with("base_model.") && !name.ends_with(".base_layer.weight") &&
        source.PathOf("adapter_model.safetensors") != tensor.path) {
      continue;
    }
    return Invalid(source.directory, ": holds a PEFT adapter, as tensor ", Quote(name),
                   " shows; convert its base model, or save the result of merge_and_unload() and "
                   "convert that");
  }
  return absl::OkStatus();
}

absl::Status NotFp8(const Checkpoint& source, const Entry& tensor) {
  return Invalid(source.directory, ": tensor ", Quote(tensor.name),
                 " belongs to a layer that is quantized, but not to FP8; start from the original");
}

// Old checkpoints hold attention's mask as a "bias" of bytes.
bool IsPacked(const Entry& tensor) {
  return tensor.shape.size() >= 2 &&
         (tensor.type->name == "uint8" || tensor.type->name == "int8") &&
         !tensor.name.ends_with("bias");
}

}  // namespace

Weight Weight::Of(const Stored& stored, size_t shard) {
  const Range rows = {0, stored.size() == 0 ? 0 : stored.rows()};
  return {stored, {{.stored = &stored, .rows = rows, .cols = {0, stored.cols()}}}, shard};
}

const Stored* Weight::plain() const {
  const Window& window = windows[0];
  const Stored* stored = window.stored;
  return type == stored->type && !window.transposed && shape == stored->shape ? stored : nullptr;
}

absl::Status Weight::Read(Range rows, std::span<std::byte> to) const {
  for (const Window& window : windows) {
    const Range along = window.transposed ? window.cols : window.rows;
    const int64_t begin = std::max(rows.begin, window.row);
    const int64_t count = std::min(rows.end, window.row + along.size()) - begin;
    if (count <= 0) continue;
    const Range wanted = {along.begin + begin - window.row,
                          along.begin + begin - window.row + count};
    const std::span<std::byte> place =
        to.subspan((begin - rows.begin) * row_bytes(), count * row_bytes());
    if (window.transposed) {
      ABSL_RETURN_IF_ERROR(ReadTransposed(window, wanted, *type->dtype,
                                          place.data() + window.col * type->size, cols()));
    } else if (type != window.stored->type) {
      ABSL_RETURN_IF_ERROR(ReadTile(window, wanted, window.cols, *type->dtype, place));
    } else {
      ABSL_RETURN_IF_ERROR(window.stored->Read(wanted.begin * row_bytes(), place));
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<client::Tensor> Weight::ReadRows(Range rows) const {
  ABSL_ASSIGN_OR_RETURN(auto tensor, client::Tensor::Allocate(*type->dtype, {rows.size(), cols()}));
  ABSL_RETURN_IF_ERROR(Read(rows, tensor.mutable_bytes()));
  return tensor;
}

absl::StatusOr<std::vector<Weight>> WideWeights(const Checkpoint& source, client::DType wide) {
  ABSL_RETURN_IF_ERROR(CheckNoAdapter(source));
  const Declared declared = Declared::Of(source.config);
  const bool has_fp8 = source.HasFp8();
  if (!has_fp8 && declared.method) {
    return Invalid(source.directory, ": already quantized, by the method ", Quote(*declared.method),
                   "; start from the original");
  }
  std::vector<Weight> weights;
  std::set<const Stored*> tables;
  for (size_t shard = 0; shard < source.shards.size(); ++shard) {
    ABSL_RETURN_IF_ERROR(CheckNotQuantized({.metadata = source.shards[shard].metadata}))
            .SetPrepend()
        << source.PathOf(source.shards[shard].name) << ": ";
    for (const Stored* tensor : source.shards[shard].tensors) {
      if (has_fp8 && IsQuantizerState(tensor->name) && !MayBeParameter(*tensor)) continue;
      Weight& weight = weights.emplace_back(Weight::Of(*tensor, shard));
      if (!IsPayload(*tensor)) continue;
      // NVFP4 has its scales in FP8.
      if (LastPart(tensor->name).starts_with("weight_scale")) return NotFp8(source, *tensor);
      ABSL_ASSIGN_OR_RETURN(const auto scales, StoredScales::Find(source, declared, *tensor),
                            _.SetPrepend() << source.directory << ": ");
      weight.type = ElementType::Of(wide);
      weight.windows[0].scales = scales;
      tables.insert(scales.tensor);
    }
  }
  std::erase_if(weights, [&](const Weight& weight) { return tables.contains(weight.plain()); });
  for (const Weight& weight : weights) {
    if (LastPart(weight.name).starts_with("weight_scale") || !CheckNotQuantized({{weight}}).ok() ||
        (has_fp8 && IsPacked(weight))) {
      return NotFp8(source, weight);
    }
  }
  return weights;
}

}  // namespace fp8d::cli
