#include "server/sessions/replies.h"

#include <algorithm>
#include <string>
#include <utility>

#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d {
namespace {

// About what a result holds besides its tensors.
constexpr uint64_t kResultBytes = 1 << 10;

template <typename... Kinds>
bool IsOneOf(const Operation& operation) {
  return (std::holds_alternative<Kinds>(operation) || ...);
}

// Amaxes merge by maximum, and a Forward replaces its handle. A buffer whose id nobody has heard is
// freed, so a kept id could be a dead one.
bool IsRepeatable(const Operation& operation) {
  return IsOneOf<op::Quantize, op::Dequantize, op::ComputeScales, op::Observe, op::GetWeights,
                 op::Forward, op::CreateBuffer>(operation);
}

// Enough of a call that an outcome of the same form can be encoded as its response.
std::vector<size_t> FormOf(const Call& call) {
  std::vector<size_t> form = {call.bytes};
  for (const Operation& operation : call.operations) form.push_back(operation.index());
  return form;
}

// Results point into the pools, which are for calls under way. This gives them memory of their own.
struct Detach {
  template <typename... Parts>
  void All(Parts&... parts) const {
    ((*this)(parts), ...);
  }

  void operator()(Tensor& tensor) const {
    if (auto* bytes = std::get_if<absl::Cord>(&tensor.storage)) *bytes = std::string(*bytes);
  }
  void operator()(std::optional<Tensor>& tensor) const {
    if (tensor) All(*tensor);
  }
  template <typename Part>
  void operator()(std::vector<Part>& parts) const {
    for (Part& part : parts) All(part);
  }
  template <typename... Kinds>
  void operator()(std::variant<Kinds...>& part) const {
    std::visit(*this, part);
  }
  void operator()(Parameters& p) const { All(p.weight, p.bias); }
  void operator()(GroupScales& s) const { All(s.scale, s.scale_inv, s.amax, s.e8m0); }
  void operator()(QuantizedTensor& q) const { All(q.data, q.transposed, q.scales, q.residual_sum); }
  void operator()(op::GetWeights::Result& r) const { All(r.parameters); }
  void operator()(op::Forward::Result& r) const { All(r.output, r.residual_sum); }
  void operator()(op::Backward::Result& r) const {
    All(r.grad_input, r.layer, r.norm, r.through_norm, r.parts, r.grad_router_weights);
  }
  void operator()(op::FetchGradients::Result& r) const { All(r.gradients); }
  void operator()(auto& /*without_tensors*/) const {}
};

// A pass of experts lists thousands of slots.
uint64_t RecordedBytes(const Result& result) {
  uint64_t bytes = 0;
  std::visit(
      [&](const auto& pass) {
        if constexpr (requires { pass.recorded; }) {
          for (const Observation& seen : pass.recorded) bytes += sizeof seen + seen.slot.size();
        }
      },
      result);
  return bytes;
}

// Null if there is no room.
std::shared_ptr<const Outcome> Keep(const Outcome& outcome, ReplyBudget& budget) {
  uint64_t bytes = outcome.bytes_out;
  for (const Result& result : outcome.results) bytes += kResultBytes + RecordedBytes(result);
  if (budget.used.fetch_add(bytes) + bytes > budget.limit) {
    budget.used -= bytes;
    return nullptr;
  }
  auto copy = std::make_unique<Outcome>(outcome);
  Detach()(copy->results);
  return {copy.release(), [&budget, bytes](const Outcome* kept) {
            delete kept;
            budget.used -= bytes;
          }};
}

absl::Status AlreadyApplied(std::string_view message) {
  return WithReason("ALREADY_APPLIED", absl::AbortedError(message));
}

}  // namespace

std::optional<absl::StatusOr<Outcome>> Replies::Begin(const Call& call) {
  const CallId id = call.id.value_or(CallId());
  const absl::MutexLock lock(mutex_);
  if (callers_.size() >= kMaxCallers && !callers_.contains(id.caller)) {
    callers_.erase(std::ranges::min_element(callers_, {}, [](const auto& caller) {
      return std::pair(caller.second.applied, caller.second.since);
    }));
  }
  Last& last = callers_[id.caller];
  if (id.number < last.number) {
    return AlreadyApplied("this call was not run, since its caller has made a later one");
  }
  if (id.number > last.number || !last.applied) {
    last = {.number = id.number, .since = MonotonicNow()};
    return std::nullopt;
  }
  if (last.form != FormOf(call)) return Invalid("this fp8d-call-id was given to another call");
  if (last.outcome != nullptr) return *last.outcome;
  // The session itself knows a retry of the call that committed its last step.
  if (call.ends_step()) return std::nullopt;
  return AlreadyApplied(
      "this call has taken effect, but its response is gone: it is too old, or there was no room "
      "to keep it (--max_kept_bytes)");
}

void Replies::End(const Call& call, const Outcome& outcome, ReplyBudget& budget) {
  if (!call.id || std::ranges::all_of(call.operations, IsRepeatable)) return;
  Last last{call.id->number, MonotonicNow(), true, FormOf(call), Keep(outcome, budget)};
  const absl::MutexLock lock(mutex_);
  callers_[call.id->caller] = std::move(last);
}

bool Replies::Applied(CallId id) {
  const absl::MutexLock lock(mutex_);
  const auto found = callers_.find(id.caller);
  return found != callers_.end() && found->second.number == id.number && found->second.applied;
}

void Replies::Trim(absl::Duration age) {
  const absl::Duration oldest = MonotonicNow() - age;
  const absl::MutexLock lock(mutex_);
  for (auto& [caller, last] : callers_) {
    if (last.since < oldest) last.outcome = nullptr;
  }
}

}  // namespace fp8d
