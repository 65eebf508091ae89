#include <algorithm>
#include <optional>

#include "absl/status/status_macros.h"
#include "client/cpp/chain.h"
#include "client/cpp/wire.h"

namespace fp8d::client::internal {
namespace {

// Writes one Forward operation for each link, in order.
class ForwardWriter {
 public:
  ForwardWriter(const Chain& chain, const Operand& input, PassRun& run)
      : chain_(chain), input_(input), run_(run), type_(TensorType::Of(input)) {}

  // `kept` is null to keep nothing.
  void Write(const ForwardOptions& options, const Kept* kept) {
    for (size_t i = 0; i < chain_.links.size(); ++i) {
      const Link& link = chain_.links[i];
      v1::ForwardRequest& op = *run_.Add().mutable_forward();
      op.set_read_only(!options.record);
      if (kept != nullptr) op.set_keep_as(kept->names[i]);
      if (link.layer) op.set_layer(link.layer->name());
      Read(value_, link.has_producer() ? Strides::kContiguous : Strides::kRowsOrColumns,
           *op.mutable_input());
      if (link.norm) WriteNorm(i, *op.mutable_norm());
      if (link.swiglu) op.mutable_swiglu();
      type_.shape = link.Output(type_.shape);
      if (i + 1 < chain_.links.size()) {
        value_ = run_.Temporary(type_, *op.mutable_output_to());
      } else {
        WriteOutput(options, op);
      }
    }
  }

 private:
  // A temporary, or the block's input if absent.
  using Value = std::optional<v1::Tensor>;

  void Read(const Value& value, Strides strides, v1::Tensor& to) {
    if (value) {
      to = *value;
    } else {
      run_.call().Send("input", input_, strides, to);
    }
  }

  void WriteNorm(size_t index, v1::Norm& to) {
    const NormStage& norm = *chain_.links[index].norm;
    to.set_kind(ToProto(norm.kind));
    to.set_eps(norm.eps);
    Call& call = run_.call();
    if (norm.weight)
      call.Send("norm weight", *norm.weight, Strides::kContiguous, *to.mutable_weight());
    if (norm.bias) call.Send("norm bias", *norm.bias, Strides::kContiguous, *to.mutable_bias());
    if (!norm.add_residual) {
      residual_ = value_;
      return;
    }
    Read(residual_, Strides::kContiguous, *to.mutable_residual());
    const auto later = absl::MakeConstSpan(chain_.links).subspan(index + 1);
    const auto next =
        std::ranges::find_if(later, [](const Link& link) { return link.norm.has_value(); });
    if (next != later.end() && next->adds_residual()) {
      residual_ = run_.Temporary(type_, *to.mutable_residual_sum_to());
    }
  }

  void WriteOutput(const ForwardOptions& options, v1::ForwardRequest& op) {
    type_.dtype = options.output_dtype.value_or(type_.dtype);
    op.set_output_dtype(ToProto(type_.dtype));
    if (options.output_to) {
      *op.mutable_output_to() = run_.call().ExpectIn("output_to", type_, *options.output_to);
    } else {
      run_.call().Expect(type_, [&op] { return op.mutable_output_to(); }, GpuOf(input_));
    }
  }

  const Chain& chain_;
  const Operand& input_;
  PassRun& run_;
  // The next link's input.
  TensorType type_;
  Value value_;
  // What the latest norm normalized.
  Value residual_;
};

absl::StatusOr<ForwardResult> ForwardOn(Origin& origin, const Chain& chain, const Operand& input,
                                        const ForwardOptions& options) {
  ABSL_RETURN_IF_ERROR(chain.Restore(origin));
  ForwardResult result;
  // Made first, so that a pass whose answer is lost still drops what it kept.
  if (options.keep) result.handle = Kept::NewHandle(chain, TensorType::Of(input), origin);
  PassRun run(*chain.session, origin);
  ForwardWriter(chain, input, run).Write(options, Kept::In(result.handle));
  const auto receive = [&](size_t index, const v1::OperationResult& from, Transfer& transfer) {
    result.nonfinite += from.forward().nonfinite();
    result.clipped += from.forward().clipped();
    if (index + 1 < chain.links.size() || options.output_to) return absl::OkStatus();
    return ReceiveIfAny(from.forward().output(), transfer, result.output, GpuOf(input));
  };
  ABSL_ASSIGN_OR_RETURN(result.timing, run.Make(options.timing, receive));
  return result;
}

}  // namespace

absl::StatusOr<ForwardResult> Forward(const Chain& chain, const Operand& input,
                                      const ForwardOptions& options) {
  return chain.session->Run(
      [&](Origin& origin) { return ForwardOn(origin, chain, input, options); });
}

}  // namespace fp8d::client::internal
