#include "client/cli/convert/warnings.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "client/cli/checkpoint/config.h"
#include "client/cli/checkpoint/names.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {

void Warnings::Add(const Entry& tensor, const std::string& text) {
  ++found_.try_emplace(text, tensor, 0).first->second.second;
}

void Warnings::CheckSplit(const Entry& weight, const Json& config, int64_t ranks) {
  const std::string_view module = ModuleOf(weight.name);
  const auto is = [&](std::initializer_list<std::string_view> names) {
    return std::ranges::count(names, LastPart(module)) > 0;
  };
  if (is({"q_a_proj", "kv_a_proj_with_mqa"})) return;  // Every rank has all of these.
  const bool by_input = is(
      {"o_proj", "out_proj", "down_proj", "c_proj", "wo", "w2", "fc2", "dense", "dense_4h_to_h"});
  int64_t parts = is({"gate_up_proj"}) ? 2 * ranks : ranks;
  // Ranks share a head of keys and values rather than split it.
  if (const int64_t heads = ModelSize(config, "num_key_value_heads");
      heads > 0 && is({"k_proj", "v_proj", "wk", "wv"})) {
    parts = std::min(parts, heads);
  }
  const int64_t length = weight.shape[by_input ? 1 : 0];
  if (parts == 1 || length % (parts * kBlockSide) == 0) return;
  Add(weight, absl::StrCat("--tp ", ranks, " splits ", length, by_input ? " columns" : " rows",
                           " in ", parts,
                           ", which cuts through blocks and does not load; use another "
                           "--tp, or --scheme channel"));
}

std::vector<std::string> Warnings::Lines() const {
  std::vector<std::string> lines;
  lines.reserve(found_.size());
  for (const auto& [text, found] : found_) {
    const auto& [first, count] = found;
    lines.push_back(absl::StrCat(Quote(first.name), " ", client::ToString(first.shape),
                                 count > 1 ? absl::StrCat(" and ", count - 1, " more") : "", ": ",
                                 text));
  }
  return lines;
}

}  // namespace fp8d::cli
