// The server's limits on names and on scaling state.

#ifndef FP8D_SERVER_MESSAGES_VALIDATE_H_
#define FP8D_SERVER_MESSAGES_VALIDATE_H_

#include <string_view>

#include "core/snapshot.h"
#include "server/base/errors.h"
#include "server/base/limits.h"
#include "server/messages/layer_record.h"

namespace fp8d {

// Checks the name of a slot or a layer.
inline absl::Status ValidateName(std::string_view name, const Limits& limits) {
  if (name.empty()) return Invalid("the name is empty");
  return CheckLimit("bytes in the name", name.size(), limits.max_name_bytes, "max_name_bytes");
}

inline absl::Status Validate(const Snapshot& snapshot, const Limits& limits) {
  ABSL_RETURN_IF_ERROR(Validate(snapshot));
  ABSL_RETURN_IF_ERROR(CheckLimit("history_len", snapshot.options.history_len,
                                  limits.max_history_len, "max_history_len"));
  ABSL_RETURN_IF_ERROR(CheckLimit("slots", snapshot.slots.size(), limits.max_slots, "max_slots"));
  for (const SlotSnapshot& slot : snapshot.slots) {
    if (const absl::Status status = ValidateName(slot.name, limits); !status.ok()) {
      return In(status, "slot " + Quote(slot.name));
    }
  }
  return absl::OkStatus();
}

inline absl::Status Validate(const LayerRecord& record, const Limits& limits) {
  if (absl::Status status = ValidateName(record.name, limits); !status.ok()) return status;
  if (record.weight_id == 0) return Invalid("weight_id is 0");
  if (record.weight_version >= uint64_t{1} << 62) return Invalid("weight_version is over 2^62");
  return absl::OkStatus();
}

}  // namespace fp8d

#endif  // FP8D_SERVER_MESSAGES_VALIDATE_H_
