#include "server/operations/layer_records.h"

#include <algorithm>
#include <memory>
#include <utility>

namespace fp8d {

void UpdateRecords(SessionEdits& edits) {
  for (const auto& [name, layer] : edits.layers.changes()) {
    if (layer == nullptr) continue;  // DeleteLayer has erased its record.
    LayerRecord record{.name = name,
                       .weight_version = layer->info.weight_version,
                       .weight_id = layer->info.weight_id,
                       .has_sums = layer->sums.count > 0 || layer->sums.loss != SumsLoss::kNone};
    const std::shared_ptr<const LayerRecord> old = edits.records.Find(name);
    if (old == nullptr || *old != record) {
      edits.records.Set(name, std::make_shared<const LayerRecord>(std::move(record)));
    }
  }
}

bool MustOutlastCrash(const LayerRecords& changes, const LayerRecords& records) {
  return std::ranges::any_of(changes, [&](const auto& change) {
    const auto& [name, record] = change;
    const auto old = records.find(name);
    return record == nullptr || old == records.end() ||
           record->weight_id != old->second->weight_id ||
           (record->has_sums && !old->second->has_sums);
  });
}

}  // namespace fp8d
