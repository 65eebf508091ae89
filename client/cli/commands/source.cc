#include "client/cli/commands/source.h"

#include <algorithm>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cli/files/fp8_file.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {

absl::StatusOr<Source> Source::Open(const std::string& path) {
  ABSL_ASSIGN_OR_RETURN(TensorReader reader, TensorReader::Open(path));
  ABSL_RETURN_IF_ERROR(CheckNotQuantized(reader.contents())).SetPrepend() << path << ": ";
  Source source{.reader = std::move(reader)};
  for (const Entry& entry : source.reader.contents().entries) {
    (IsQuantizable(entry) ? source.to_cast : source.to_copy).push_back(entry);
  }
  const auto wide =
      std::ranges::count_if(source.to_cast, [](const Entry& e) { return e.type->is_float64(); });
  if (wide > 0) {
    PrintNote(
        absl::StrCat("fp64 is rounded to fp32 before the cast (", Count(wide, "tensor"), ")"));
  }
  if (source.to_cast.empty()) PrintNote(path + " has no float values to quantize");
  return source;
}

absl::StatusOr<std::vector<client::QuantizeItem>> Source::Load(
    std::span<const Entry> entries, const client::QuantizeOptions& options,
    std::vector<Bytes>& storage) const {
  storage.assign(entries.size(), {});
  std::vector<client::QuantizeItem> items(entries.size(), {.options = options});
  for (size_t i = 0; i < entries.size(); ++i) {
    items[i].name = entries[i].name;
    ABSL_ASSIGN_OR_RETURN(items[i].input, reader.ReadView(entries[i], storage[i]));
  }
  return items;
}

}  // namespace fp8d::cli
