#include "client/cpp/chain.h"

#include <utility>
#include <variant>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/layers.h"
#include "client/cpp/wire.h"

namespace fp8d::client::internal {

Shape Link::Produced(Shape input) const {
  if (swiglu && !input.empty()) input.back() /= 2;
  return input;
}

Shape Link::Output(const Shape& input) const {
  Shape shape = Produced(input);
  if (!layer) return shape;
  if (!shape.empty()) shape.pop_back();
  shape.push_back(layer->out_features());
  return shape;
}

absl::StatusOr<Chain> Chain::Of(std::shared_ptr<SessionState> session,
                                absl::Span<const Stage> stages) {
  if (stages.empty()) return absl::InvalidArgumentError("a block needs at least one stage");
  Chain chain{.session = std::move(session), .stage_count = stages.size()};
  std::vector<Link>& links = chain.links;
  bool has_norm = false;
  for (size_t i = 0; i < stages.size(); ++i) {
    const auto* layer = std::get_if<Linear>(&stages[i]);
    if (layer == nullptr || links.empty() || links.back().layer)
      links.push_back({.first_stage = i});
    if (i > 0) chain.outline += ", ";
    if (layer != nullptr) {
      links.back().layer = *layer;
      absl::StrAppend(&chain.outline, "\"", absl::Utf8SafeCEscape(layer->name()), "\"");
    } else if (const auto* norm = std::get_if<NormStage>(&stages[i])) {
      if (norm->add_residual && !has_norm) {
        return absl::InvalidArgumentError(absl::StrCat(
            "stage ", i, ": add_residual takes the input of an earlier norm, and there is none"));
      }
      has_norm = true;
      links.back().norm = *norm;
      chain.outline += norm->add_residual ? "norm with residual" : "norm";
    } else {
      links.back().swiglu = true;
      chain.outline += "swiglu";
    }
  }
  return chain;
}

absl::Status Chain::Restore(Origin& origin) const {
  Layers layers(session->ledger(), origin);
  for (const Link& link : links) {
    if (link.layer) {
      ABSL_RETURN_IF_ERROR(layers.Restore(link.layer->name()));
    }
  }
  return absl::OkStatus();
}

PassRun::PassRun(SessionState& session, Origin& origin) : ledger_(session.ledger()), call_(origin) {
  request_.set_step(session.step());
}

v1::Tensor PassRun::Temporary(const TensorType& type, v1::BufferRange& place) {
  place.set_temporary(absl::StrCat("t", temporaries_++));
  call_.ExpectDescription(type.shape);
  return type.At(place);
}

absl::StatusOr<std::optional<Timing>> PassRun::Make(
    bool timed,
    absl::FunctionRef<absl::Status(int, const v1::OperationResult&, Transfer&)> receive) {
  // Room for 32 kernels of 64 bytes each.
  constexpr uint64_t kTimingBytesPerOperation = 2048;
  const int count = request_.operations_size();
  request_.set_report_timing(timed);
  if (timed) call_.ExpectBytes(count * kTimingBytesPerOperation);
  std::optional<Timing> timing;
  ABSL_RETURN_IF_ERROR(call_.Make(
      &Stub::Run, request_,
      [&](const v1::RunResponse& response, Transfer& transfer) -> absl::Status {
        ABSL_RETURN_IF_ERROR(CheckResultCount(response.results_size(), count));
        for (int i = 0; i < count; ++i) {
          const v1::OperationResult& result = response.results(i);
          for (const v1::Observation& seen :
               result.has_forward() ? result.forward().recorded() : result.backward().recorded()) {
            ledger_.AddAmax(request_.step(), seen.slot(), static_cast<Format>(seen.format()),
                            seen.amax());
          }
          ABSL_RETURN_IF_ERROR(receive(i, result, transfer));
        }
        if (timed) timing = FromProto(response.timing());
        return absl::OkStatus();
      }));
  return timing;
}

}  // namespace fp8d::client::internal
