#include "client/cli/checkpoint/scales.h"

#include <re2/re2.h>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/names.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

client::Shape TableShape(const client::Shape& weight, const ScaleGrid& grid) {
  client::Shape shape(weight.begin(), weight.end() - 2);
  shape.insert(shape.end(), {grid.down(), grid.across()});
  return shape;
}

// Tools differ in whether they keep the last dimensions where those are 1.
client::Shape Squeezed(client::Shape shape) {
  while (!shape.empty() && shape.back() == 1) shape.pop_back();
  return shape;
}

}  // namespace

ScaleGrid::ScaleGrid(const client::Shape& weight, Grouping grouping)
    : rows_(weight.size() < 2 ? 1 : weight[weight.size() - 2]), group_(grouping) {
  const int64_t cols = weight.empty() ? 1 : weight.back();
  if (group_.rows == 0) group_.rows = rows_;
  if (group_.cols == 0) group_.cols = cols;
  down_ = (rows_ + group_.rows - 1) / group_.rows;
  across_ = (cols + group_.cols - 1) / group_.cols;
}

int64_t ScaleGrid::IndexOf(int64_t row) const {
  return (row / rows_ * down_ + row % rows_ / group_.rows) * across_;
}

Scaled ScaleGrid::Apply(Values values, int64_t row, const std::vector<float>& table,
                        int64_t first_row) const {
  return {values, &table[IndexOf(row) - IndexOf(first_row)], group_.cols};
}

absl::StatusOr<StoredScales> StoredScales::Find(const Checkpoint& checkpoint,
                                                const Declared& declared, const Stored& weight) {
  const auto fault = [&](const auto&... words) {
    return Invalid("tensor ", Quote(weight.name), " is ", Describe(weight), ", ", words...);
  };
  const auto dtype = weight.type->dtype;
  if ((dtype != client::DType::kE4M3 && dtype != client::DType::kE5M2) || weight.shape.size() < 2 ||
      weight.size() == 0) {
    return fault("but only matrices of e4m3 or e5m2 can be read as FP8");
  }
  const Stored* scales = nullptr;
  for (const std::string_view suffix : declared.suffixes) {
    if (scales == nullptr) scales = checkpoint.Find(absl::StrCat(weight.name, suffix));
  }
  for (const char* other : {".scale", ".scale_weight"}) {
    if (scales == nullptr && weight.name.ends_with(".weight")) {
      scales = checkpoint.Find(absl::StrCat(ModuleOf(weight.name), other));
    }
  }
  if (scales == nullptr) scales = checkpoint.Find(weight.name + ".weight_scale");
  if (scales == nullptr) {
    return fault("but its scale ", Quote(absl::StrCat(weight.name, declared.suffixes[0])),
                 " is missing");
  }
  const ElementType& type = *scales->type;
  if (!type.is_castable() && type.name != "e8m0" && type.name != "uint8") {
    return fault("but its scale ", Quote(scales->name), " is ", type.name,
                 ", not fp32, bf16, fp16 or e8m0");
  }
  client::Shape shape = scales->shape;
  // ModelOpt keeps each block's own two dimensions.
  if (weight.shape.size() == 2 && shape.size() == 4 && shape[1] == 1)
    shape.erase(shape.begin() + 1);
  for (const Grouping grouping : declared.groupings) {
    const bool stack = weight.shape.size() > 2;
    // A stack may be transposed, and all of its matrices may share one scale.
    for (const Grouping way :
         {grouping, stack ? Grouping{grouping.cols, grouping.rows} : grouping}) {
      const ScaleGrid grid(weight.shape, way);
      if (Squeezed(shape) == Squeezed(TableShape(weight.shape, grid)))
        return StoredScales{scales, grid};
    }
    if (grouping.rows == 0 && grouping.cols == 0 && Squeezed(shape).empty()) {
      return StoredScales{scales, ScaleGrid({weight.rows(), weight.cols()}, grouping)};
    }
  }
  const ScaleGrid expected(weight.shape, declared.groupings[0]);
  return fault("so its scale ", Quote(scales->name), " should have the shape ",
               client::ToString(TableShape(weight.shape, expected)), ", but has ",
               client::ToString(scales->shape));
}

absl::StatusOr<std::vector<float>> StoredScales::Read(Range rows) const {
  const int64_t first = grid.IndexOf(rows.begin);
  const int64_t count = grid.IndexOf(rows.end - 1) + grid.across() - first;
  const auto size = static_cast<int64_t>(tensor->type->size);
  ABSL_ASSIGN_OR_RETURN(const auto stored,
                        tensor->ReadBytes({first * size, (first + count) * size}));
  std::vector<float> table(count);
  ToFloats({tensor->type->dtype.value_or(client::DType::kE8M0), stored.bytes().data(), count},
           table.data());
  return table;
}

bool IsQuantizerState(std::string_view name) {
  static const LazyRE2 pattern = {
      R"((\w+_proj_)?(input|activation)_scale(_ub)?|(output|kv|q|k|v|prob)_scale|scale_input)"
      R"(|(input|weight)_zero_point|scaled_fp8|comfy_quant)"};
  return RE2::FullMatch(LastPart(name), *pattern);
}

bool MayBeParameter(const Entry& tensor) {
  static const LazyRE2 pattern = {R"((output|kv|q|k|v|prob)_scale)"};
  return tensor.size() > tensor.type->size && RE2::FullMatch(LastPart(tensor.name), *pattern);
}

}  // namespace fp8d::cli
