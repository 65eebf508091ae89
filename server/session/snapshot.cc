#include "server/session/snapshot.h"

#include "absl/container/flat_hash_set.h"
#include "kernels/numerics.h"
#include "server/errors.h"
#include "server/session/last_step.h"

namespace fp8d {
namespace {

absl::Status ValidateOptions(const ScalingOptions& options, const Limits& limits) {
  if (options.history_len < 1) {
    return Invalid("history_len is ", options.history_len, ", but must be at least 1");
  }
  if (options.margin < 0 || options.margin > kMaxMargin) {
    return Invalid("margin is ", options.margin, ", but must be from 0 to ", kMaxMargin);
  }
  if (options.initial_scale && !IsValidScale(*options.initial_scale)) {
    return Invalid("initial_scale is ", *options.initial_scale,
                   ", but must be between 2^-126 and 2^126");
  }
  return CheckLimit("history_len", options.history_len, limits.max_history_len, "max_history_len");
}

absl::Status ValidateSlot(const SlotSnapshot& slot, const ScalingOptions& options,
                          const Limits& limits) {
  ABSL_RETURN_IF_ERROR(ValidateName(slot.name, limits));
  if (std::ssize(slot.history) > options.history_len) {
    return Invalid("its history has ", slot.history.size(), " entries, but history_len is ",
                   options.history_len);
  }
  for (const float amax : slot.history) {
    if (!IsFinite(amax) || amax <= 0) {
      return Invalid("its history holds ", amax, ", but entries must be finite and above 0");
    }
  }
  for (const float amax : {slot.open_amax, slot.previous_amax}) {
    if (!IsFinite(amax) || amax < 0) {
      return Invalid("it has the amax ", amax, ", which must be finite and not negative");
    }
  }
  return absl::OkStatus();
}

}  // namespace

uint32_t Checksum(const Snapshot& snapshot) {
  const ScalingOptions& options = snapshot.options;
  Digest digest;
  digest.Add(snapshot.format_version, options.history_len, options.margin, options.algorithm,
             options.initial_scale.value_or(0), snapshot.step, snapshot.last_commit_digest,
             static_cast<uint32_t>(snapshot.slots.size()));
  for (const SlotSnapshot& slot : snapshot.slots) {
    digest.Add(slot.name, slot.format, slot.history, slot.open_amax, slot.previous_amax);
  }
  return digest.value();
}

absl::Status ValidateName(std::string_view name, const Limits& limits) {
  if (name.empty()) return Invalid("the name is empty");
  return CheckLimit("bytes in the name", name.size(), limits.max_name_bytes, "max_name_bytes");
}

absl::Status Validate(const Snapshot& snapshot, const Limits& limits) {
  if (snapshot.format_version != Snapshot::kFormatVersion) {
    return Invalid("the state has format version ", snapshot.format_version,
                   ", but this server reads version ", Snapshot::kFormatVersion);
  }
  if (snapshot.checksum && *snapshot.checksum != Checksum(snapshot)) {
    return Invalid("the state's checksum does not match, so it is damaged; ",
                   "if you edited it on purpose, leave the checksum out");
  }
  if (snapshot.step > kLastStep) return Invalid("step ", snapshot.step, " is over 2^62");
  ABSL_RETURN_IF_ERROR(ValidateOptions(snapshot.options, limits));
  ABSL_RETURN_IF_ERROR(CheckLimit("slots", snapshot.slots.size(), limits.max_slots, "max_slots"));
  absl::flat_hash_set<std::string_view> names;
  for (const SlotSnapshot& slot : snapshot.slots) {
    absl::Status status = ValidateSlot(slot, snapshot.options, limits);
    if (!names.insert(slot.name).second) status = Invalid("it appears twice");
    if (!status.ok()) return In(status, "slot " + Quote(slot.name));
  }
  return absl::OkStatus();
}

}  // namespace fp8d
