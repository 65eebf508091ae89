#ifndef FP8D_SERVER_MESSAGES_LAYER_RECORD_H_
#define FP8D_SERVER_MESSAGES_LAYER_RECORD_H_

#include <cstdint>
#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"

namespace fp8d {

// The part of a layer that outlasts its memory. It mirrors fp8d.v1.LayerRecord, which describes the
// fields.
struct LayerRecord {
  bool operator==(const LayerRecord&) const = default;

  std::string name;
  uint64_t weight_version = 0;
  uint64_t weight_id = 0;
  bool has_sums = false;
};

// By the layers' names. In a set of changes, null erases a record.
using LayerRecords = absl::flat_hash_map<std::string, std::shared_ptr<const LayerRecord>>;

}  // namespace fp8d

#endif  // FP8D_SERVER_MESSAGES_LAYER_RECORD_H_
