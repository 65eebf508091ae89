#include "server/operations/execute.h"

#include <algorithm>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

#include "absl/container/flat_hash_set.h"
#include "absl/functional/overload.h"
#include "server/base/clock.h"
#include "server/base/errors.h"
#include "server/operations/dropping_stream.h"
#include "server/operations/planner.h"

namespace fp8d {
namespace {

std::optional<SessionEdits> BeginEdits(const SessionCall& input, const Limits& limits) {
  if (input.session == nullptr) return std::nullopt;
  const Call& call = input.call;
  return std::optional<SessionEdits>(std::in_place, *input.session, limits, call.step,
                                     call.ends_step() ? std::optional(call.digest) : std::nullopt);
}

void CopyAll(const std::vector<Staging::Copy>& copies, Stream& stream) {
  const Addresses at = PoolAddresses();
  for (const auto& [to, from, bytes] : copies) stream.Copy(at.Of(to), at.Of(from), bytes);
}

// For a retry: ABORTED if its original replaced or used up something that it reads, so that running
// it again would give other results.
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
    const std::string message = absl::StrCat(
        "this call has already committed step ", call.step, ", and the session is at step ",
        call.step + 1, "; its results cannot be computed again, since it ", obstacle);
    return WithReason("ALREADY_COMMITTED", absl::AbortedError(message));
  }
  return absl::OkStatus();
}

// Once the call has run: gives each layer that it has changed its new record.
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

// Whether clients would get old weights or partial sums in silence, if a crash of the machine lost
// these changes to `records`.
bool MustOutlastCrash(const LayerRecords& changes, const LayerRecords& records) {
  return std::ranges::any_of(changes, [&](const auto& change) {
    const auto& [name, record] = change;
    const auto old = records.find(name);
    return record == nullptr || old == records.end() ||
           record->weight_id != old->second->weight_id ||
           (record->has_sums && !old->second->has_sums);
  });
}

// One call's way through the stages, whose methods run in the order given.
class Execution {
 public:
  Execution(const SessionCall& input, const Lane& lane, const Limits& limits)
      : call_(input.call),
        session_(input.session),
        may_wait_(input.may_wait),
        edits_(BeginEdits(input, limits)),
        workspace_(lane.memory, lane.staging),
        planner_(lane, limits, workspace_, edits_ ? &*edits_ : nullptr) {}

  ~Execution() {
    if (charged_ > 0) session_->charge.Shrink(charged_);
  }

  absl::Status Prepare() {
    if (edits_) {
      // Before the operations, which could otherwise fail for what the step's commit has changed.
      ABSL_RETURN_IF_ERROR(call_.ends_step() ? edits_->scaling.CheckStep() : absl::OkStatus());
      ABSL_RETURN_IF_ERROR(edits_->scaling.is_retry() ? CheckRepeatable(call_) : absl::OkStatus());
    }
    const size_t count = call_.operations.size();
    operations_.reserve(count);
    for (size_t i = 0; i < count; ++i) {
      const absl::Status status = PlanOne(call_.operations[i], i + 1 == count);
      if (!status.ok()) return count == 1 ? status : In(status, absl::StrCat("operation ", i));
    }
    ABSL_RETURN_IF_ERROR(CheckLimit("bytes of results that are not left in buffers",
                                    workspace_.output_bytes(), planner_.limits().max_message_bytes,
                                    "max_message_bytes"));
    if (edits_) {
      const uint64_t bytes = edits_->scaling.new_slot_bytes() + edits_->new_record_bytes;
      ABSL_RETURN_IF_ERROR(session_->charge.Grow(bytes, planner_.limits()));
      charged_ = bytes;
    }
    return workspace_.Allocate();
  }

  void Gather() { workspace_.Gather(); }

  void Upload(Stream& stream) {
    workspace_.Upload(stream);
    if (operations_.empty()) return;
    std::vector<Staging::Copy>& copies = operations_.front().staging.before;
    if (StreamedInput* input = planner_.streamed()) {
      if (!may_wait_) input->ForbidWaiting();
      late_ = input->Copy(copies, stream);
    }
    if (late_.ok()) CopyAll(copies, stream);
  }

  // After this, a streamed input is whole, or else the call launches nothing more.
  void AddFirstCasts(std::vector<CastJob>& jobs, Stream& stream) {
    if (operations_.empty() || !late_.ok()) return;
    const size_t others = jobs.size();
    if (operations_.front().casts) operations_.front().casts(jobs);
    if (StreamedInput* input = planner_.streamed()) {
      late_ = input->Cast(jobs, stream);
      if (late_.ok()) late_ = input->AwaitWhole();
    }
    if (!late_.ok()) jobs.resize(others);
  }

  void LaunchRest(Stream& lane_stream) {
    if (!late_.ok()) return;
    DroppingStream stream(lane_stream, call_, edits_ && !edits_->summed.empty());
    for (size_t i = 0; i < operations_.size() && !dropped_; ++i) {
      PlannedOperation& operation = operations_[i];
      if (i > 0) {
        CopyAll(operations_[i - 1].staging.after, stream);
        CopyAll(operation.staging.before, stream);
        std::vector<CastJob> jobs;
        if (operation.casts) operation.casts(jobs);
        if (!jobs.empty()) stream.Cast(jobs);
      }
      if (operation.launch) operation.launch(stream);
      dropped_ = stream.dropped();
    }
  }

  void Download(Stream& stream) {
    if (dropped_ || !late_.ok()) return;
    if (!operations_.empty()) CopyAll(operations_.back().staging.after, stream);
    workspace_.Download(stream);
  }

  // Collects the results, and stores what the call will change.
  absl::StatusOr<Outcome> Collect() {
    ABSL_RETURN_IF_ERROR(late_);
    if (dropped_) return absl::CancelledError("the call was cancelled, or its deadline passed");
    Outcome outcome{.bytes_in = workspace_.input_bytes(),
                    .bytes_out = workspace_.output_bytes(),
                    .shared_bytes = planner_.shared_bytes()};
    outcome.results.reserve(operations_.size());
    for (PlannedOperation& operation : operations_) {
      outcome.results.push_back(operation.collect ? operation.collect() : Result());
      planner_.TakeRecorded();
    }
    outcome.counts = planner_.counts();
    if (!edits_) return outcome;
    outcome.is_retry = edits_->scaling.is_retry();
    ABSL_ASSIGN_OR_RETURN(change_, edits_->scaling.Finish());
    if (outcome.is_retry) return outcome;
    UpdateRecords(*edits_);
    const LayerRecords& records = edits_->records.changes();
    if (session_->store != nullptr && (!change_.empty() || !records.empty())) {
      ABSL_ASSIGN_OR_RETURN(position_, session_->store->Append(session_->id, change_, records));
    }
    return outcome;
  }

  // The store that must be synced before the call is acknowledged, if any.
  Store* StoreToSync() const {
    if (!edits_) return nullptr;
    const bool must =
        call_.ends_step() || MustOutlastCrash(edits_->records.changes(), session_->records);
    return must ? session_->store : nullptr;
  }

  void Commit() {
    if (!edits_ || edits_->scaling.is_retry()) return;
    const absl::MutexLock lock(session_->mutex);
    session_->scaling.Apply(change_);
    if (position_ != 0) {
      session_->position = position_;
      session_->journal_bytes += StoredBytes(change_);
    }
    charged_ = 0;
    for (const auto& [name, record] : edits_->records.changes()) {
      if (record == nullptr) session_->charge.Shrink(RecordBytes(name));
    }
    SessionHealth& health = session_->health;
    for (const OperandHealth& found : edits_->health) health.Add(found);
    for (const auto& [name, layer] : edits_->layers.changes()) {
      if (layer == nullptr) health.ForgetLayer(name);
    }
    if (!edits_->trainers_worst.empty()) health.SetTrainers(std::move(edits_->trainers_worst));
    edits_->records.Commit();
    edits_->layers.Commit();
    edits_->handles.Commit();
    edits_->buffers.Commit();
  }

  // Takes Commit()'s place if the call fails once its work has begun.
  void SpoilSums(const absl::Status& failure) {
    if (!edits_ || !late_.ok()) return;
    const absl::MutexLock lock(session_->mutex);
    for (const std::string& name : edits_->summed) {
      const auto found = session_->layers.find(name);
      if (found == session_->layers.end() || found->second->sums.count == 0) continue;
      auto layer = std::make_shared<Layer>(*found->second);
      layer->sums.spoiled_by = failure.message();
      found->second = std::move(layer);
    }
  }

 private:
  absl::Status PlanOne(const Operation& operation, bool last) {
    if (std::holds_alternative<op::Step>(operation) && !last) {
      // Later scales would depend on amaxes that are still on the device.
      return Invalid("Step must be the last operation of a call");
    }
    ABSL_ASSIGN_OR_RETURN(
        operations_.emplace_back(),
        std::visit([&](const auto& op) { return Plan(op, planner_); }, operation));
    ABSL_ASSIGN_OR_RETURN(operations_.back().staging, planner_.EndOperation());
    return absl::OkStatus();
  }

  const Call& call_;
  Session* const session_;
  const bool may_wait_;
  std::optional<SessionEdits> edits_;
  Workspace workspace_;
  Planner planner_;
  std::vector<PlannedOperation> operations_;
  bool dropped_ = false;
  // An error if the streamed input did not come in time.
  absl::Status late_;
  ScalingChange change_;
  int64_t position_ = 0;
  // Of the session's charge, until the call commits.
  uint64_t charged_ = 0;
};

}  // namespace

std::vector<absl::StatusOr<Outcome>> Execute(std::span<const SessionCall> calls, const Lane& lane,
                                             const Limits& limits) {
  const absl::Duration start = MonotonicNow();
  std::vector<absl::StatusOr<Outcome>> outcomes(calls.size());
  std::vector<std::pair<size_t, std::unique_ptr<Execution>>> valid;
  for (size_t i = 0; i < calls.size(); ++i) {
    auto execution = std::make_unique<Execution>(calls[i], lane, limits);
    if (absl::Status status = execution->Prepare(); status.ok()) {
      valid.emplace_back(i, std::move(execution));
    } else {
      outcomes[i] = std::move(status);
    }
  }
  if (valid.empty()) return outcomes;

  const absl::Duration gather_start = MonotonicNow();
  for (const auto& [i, execution] : valid) execution->Gather();
  const double gather_seconds = SecondsSince(gather_start);

  Stream& stream = lane.stream;
  stream.Mark();
  for (const auto& [i, execution] : valid) execution->Upload(stream);
  stream.Mark();
  std::vector<CastJob> jobs;
  for (const auto& [i, execution] : valid) execution->AddFirstCasts(jobs, stream);
  if (!jobs.empty()) stream.Cast(jobs);
  for (const auto& [i, execution] : valid) execution->LaunchRest(stream);
  stream.Mark();
  for (const auto& [i, execution] : valid) execution->Download(stream);
  stream.Mark();
  const absl::Duration wait_start = MonotonicNow();
  absl::StatusOr<Timeline> timeline = stream.Finish();
  const double wait_seconds = SecondsSince(wait_start);
  Store* store = nullptr;
  for (const auto& [i, execution] : valid) {
    outcomes[i] = timeline.ok() ? execution->Collect() : timeline.status();
    if (outcomes[i].ok() && store == nullptr) store = execution->StoreToSync();
  }
  const absl::Duration sync_start = MonotonicNow();
  const absl::Status synced = store != nullptr ? store->Sync() : absl::OkStatus();
  const double sync_seconds = SecondsSince(sync_start);
  for (const auto& [i, execution] : valid) {
    if (!synced.ok()) outcomes[i] = synced;
    outcomes[i].ok() ? execution->Commit() : execution->SpoilSums(outcomes[i].status());
  }
  if (!timeline.ok()) return outcomes;

  const std::vector<double>& marks = timeline->marks;
  for (KernelTime& kernel : timeline->kernels) kernel.start -= marks[1];
  // The CPU back end works while it is being launched, so there is nothing left to wait for.
  const double device_seconds = lane.backend.is_host() ? marks[3] - marks[0] : wait_seconds;
  const double host_seconds = SecondsSince(start) - gather_seconds - device_seconds - sync_seconds;
  for (absl::StatusOr<Outcome>& outcome : outcomes) {
    if (!outcome.ok()) continue;
    outcome->stages = {.copy_in = gather_seconds + marks[1] - marks[0],
                       .compute = marks[2] - marks[1],
                       .copy_out = marks[3] - marks[2]};
    outcome->kernels = timeline->kernels;
    outcome->host_seconds = host_seconds;
  }
  return outcomes;
}

}  // namespace fp8d
