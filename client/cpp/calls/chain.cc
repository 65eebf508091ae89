#include "client/cpp/calls/chain.h"

#include <algorithm>
#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/wire.h"

namespace fp8d::client::internal {

absl::StatusOr<Chain> Chain::Of(std::shared_ptr<SessionFailover> session,
                                absl::Span<const Stage> stages) {
  if (stages.empty()) return absl::InvalidArgumentError("a block needs at least one stage");
  Chain chain{.session = std::move(session), .stages = {stages.begin(), stages.end()}};
  bool has_norm = false;
  for (size_t i = 0; i < stages.size(); ++i) {
    if (i > 0) chain.outline += ", ";
    if (const auto* layer = std::get_if<Linear>(&stages[i])) {
      chain.layers.push_back(*layer);
      absl::StrAppend(&chain.outline, "\"", absl::Utf8SafeCEscape(layer->name()), "\"");
    } else if (const auto* norm = std::get_if<NormStage>(&stages[i])) {
      if (norm->add_residual && !has_norm) {
        return absl::InvalidArgumentError(absl::StrCat(
            "stage ", i, ": add_residual takes the input of an earlier norm, and there is none"));
      }
      has_norm = true;
      chain.outline += norm->add_residual ? "norm with residual" : "norm";
    } else {
      chain.outline += "swiglu";
    }
  }
  return chain;
}

Strides StridesFor(const Stage& stage) {
  return std::holds_alternative<Linear>(stage) ? Strides::kRowsOrColumns : Strides::kContiguous;
}

PassRun::PassRun(SessionFailover& session, ServerBinding& binding)
    : recovery_state_(session.recovery_state()), call_(binding) {
  request_.set_step(session.step());
  request_.add_operations();
}

absl::StatusOr<std::optional<Timing>> PassRun::Make(
    const Chain& chain, bool timed,
    absl::FunctionRef<absl::Status(const v1::OperationResult&, TensorCodec&)> receive) {
  // Room for 32 kernels of 64 bytes each.
  constexpr uint64_t kTimingBytesPerStage = 2048;
  request_.set_report_timing(timed);
  if (timed) call_.ExpectBytes(chain.stages.size() * kTimingBytesPerStage);
  // A layer, or each expert of a stack, records up to two amaxes. Their slots have its name in
  // them.
  constexpr uint64_t kObservationOverhead = 32;
  for (const Linear& layer : chain.layers) {
    call_.ExpectBytes(2 * std::max<int64_t>(layer.experts(), 1) *
                      (layer.name().size() + kObservationOverhead));
  }
  std::optional<Timing> timing;
  ABSL_RETURN_IF_ERROR(call_.Make(
      &Stub::Run, request_,
      [&](const v1::RunResponse& response, TensorCodec& codec) -> absl::Status {
        ABSL_RETURN_IF_ERROR(CheckResultCount(response.results_size(), 1));
        const v1::OperationResult& result = response.results(0);
        for (const v1::Observation& seen :
             result.has_forward() ? result.forward().recorded() : result.backward().recorded()) {
          recovery_state_.AddAmax(request_.step(), seen.slot(), static_cast<Format>(seen.format()),
                                  seen.amax());
        }
        if (timed) timing = FromProto(response.timing());
        return receive(result, codec);
      }));
  return timing;
}

}  // namespace fp8d::client::internal
