#include "server/operations/retry.h"

#include <string_view>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/overload.h"
#include "server/base/errors.h"

namespace fp8d {

absl::Status CheckRepeatable(const Call& call) {
  absl::flat_hash_set<std::string_view> read_layers;
  absl::flat_hash_set<std::string_view> own_handles;
  absl::flat_hash_set<std::string_view> fetched;
  // Each returns what stands in the way, or nothing.
  const auto check = absl::Overload{
      [&](const op::Forward& op) -> std::string_view {
        for (const std::string_view layer : op.layers()) read_layers.insert(layer);
        own_handles.insert(op.keep_as);
        return "";
      },
      [&](const op::GetWeights& op) -> std::string_view {
        read_layers.insert(op.layer);
        return "";
      },
      [&](const op::SetWeights& op) -> std::string_view {
        return read_layers.insert(op.layer).second ? "" : "replaced weights that it had used";
      },
      [&](const op::Backward& op) -> std::string_view {
        if (!own_handles.contains(op.handle) ||
            (op.through && !own_handles.contains(op.through->handle))) {
          return "used up the handle of an earlier call";
        }
        const bool adds = op.weight_gradient == WeightGradient::kAccumulate;
        return adds && !fetched.empty() ? "added to gradients after fetching them" : "";
      },
      [&](const op::FetchGradients& op) -> std::string_view {
        return fetched.insert(op.layer).second ? "" : "fetched a layer's gradients twice";
      },
      [](const op::DropHandles&) -> std::string_view { return "dropped handles"; },
      [](const auto&) -> std::string_view { return ""; }};
  for (const Operation& operation : call.operations) {
    const std::string_view obstacle = std::visit(check, operation);
    if (obstacle.empty()) continue;
    absl::Status status = absl::AbortedError(absl::StrCat(
        "this call has already committed step ", call.step, ", and the session is at step ",
        call.step + 1, "; its results cannot be computed again, since it ", obstacle));
    status.SetPayload(kReasonKey, absl::Cord("ALREADY_COMMITTED"));
    return status;
  }
  return absl::OkStatus();
}

}  // namespace fp8d
