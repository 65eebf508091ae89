#include "client/engine/history.h"

#include <algorithm>

namespace fp8d::engine {
namespace {

// Records wait while a server is away. Past either limit the oldest goes, and the session is then
// caught up from the whole state. That bounds them to about 20 MB.
constexpr size_t kMaxRecords = 1024;
constexpr size_t kMaxQueuedAmaxes = 1 << 18;

}  // namespace

void CastCounts::Add(const CastCounts& more) {
  elements += more.elements;
  nonfinite += more.nonfinite;
  clipped += more.clipped;
  recasts += more.recasts;
}

void History::Load(const Snapshot& snapshot) {
  const std::scoped_lock lock(mutex_);
  state_ = std::make_unique<ScalingState>(snapshot);
  for (Row& row : rows_) row.handle = nullptr;
  FindHandles();
  records_.clear();
  queued_amaxes_ = 0;
}

Snapshot History::Export(const std::vector<ScalingChange::Amax>& open) const {
  std::unique_lock lock(mutex_);
  const Snapshot committed = state_->Export();
  lock.unlock();
  ScalingState state(committed);
  state.Apply({.amaxes = open});
  return state.Export();
}

uint64_t History::step() const {
  const std::scoped_lock lock(mutex_);
  return state_->step();
}

int History::margin() const {
  const std::scoped_lock lock(mutex_);
  return state_->options().margin;
}

bool History::HasSlot(const std::string& slot) const {
  const std::scoped_lock lock(mutex_);
  return state_->FormatOf(slot).has_value();
}

size_t History::AddRow(std::string slot, Format format) {
  const std::scoped_lock lock(mutex_);
  const ScalingState::Handle handle = state_->HandleOf(slot);
  rows_.push_back({.slot = std::move(slot), .format = format, .handle = handle});
  return rows_.size() - 1;
}

size_t History::row_count() const {
  const std::scoped_lock lock(mutex_);
  return rows_.size();
}

void History::Reset(std::span<ScalingRow> table) const {
  const std::scoped_lock lock(mutex_);
  ResetLocked(table);
}

void History::FindHandles() {
  for (Row& row : rows_) {
    if (row.handle == nullptr) row.handle = state_->HandleOf(row.slot);
  }
}

void History::ResetLocked(std::span<ScalingRow> table) const {
  for (size_t i = 0; i < table.size(); ++i) {
    table[i] = {state_->ScaleOf(rows_[i].handle, rows_[i].format)};
  }
}

std::vector<CastCounts> History::counts() const {
  const std::scoped_lock lock(mutex_);
  std::vector<CastCounts> counts(rows_.size());
  std::ranges::transform(rows_, counts.begin(), &Row::counts);
  return counts;
}

std::vector<std::optional<Quality>> History::qualities(std::span<const ScalingRow> tables) const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::optional<Quality>> found(rows_.size());
  std::ranges::transform(rows_, found.begin(), &Row::quality);
  for (size_t i = 0; i < tables.size(); ++i) {
    if (const auto open = Quality::Of(tables[i].samples)) found[i % found.size()] = open;
  }
  return found;
}

void History::ForgetQuality(size_t row) {
  const std::scoped_lock lock(mutex_);
  rows_.at(row).quality.reset();
}

std::vector<OperandHealth> History::Worst() const {
  std::vector<OperandHealth> worst;
  for (const Row& row : rows_) {
    if (!row.quality) continue;
    worst.push_back({row.slot, {row.counts.recasts, row.counts.nonfinite, row.quality}});
  }
  KeepWorst(worst, kWorstOperands);
  return worst;
}

void History::Commit(std::span<ScalingRow> tables, size_t rows, StepRecord record) {
  const std::scoped_lock lock(mutex_);
  ScalingChange& change = record.change;
  state_->Apply({.amaxes = change.amaxes});
  if (!change.amaxes.empty()) FindHandles();
  bool has_samples = false;
  for (size_t i = 0; i < tables.size(); ++i) {
    Row& row = rows_[i % rows];
    const auto& [tally, elements] = tables[i].totals;
    const CastCounts counts{elements, tally.nonfinite, tally.clipped, tally.recasts};
    row.counts.Add(counts);
    record.counts.Add(counts);
    if (tally.amax > 0) {
      if (row.handle == nullptr) row.handle = state_->Merge(row.slot, row.format, 0);
      state_->Merge(row.handle, tally.amax);
      if (keeps_records_) change.amaxes.push_back({row.slot, row.format, tally.amax});
    }
    if (const auto quality = Quality::Of(tables[i].samples)) {
      row.quality = quality;
      has_samples = true;
    }
  }
  if (has_samples && keeps_records_) record.worst = Worst();
  change.step = state_->step();
  change.commits = true;
  state_->Apply({.commits = true, .digest = change.digest});
  ResetLocked(tables.first(rows));
  if (keeps_records_) Queue(std::move(record));
}

void History::Queue(StepRecord record) {
  queued_amaxes_ += record.change.amaxes.size();
  records_.push_back(std::move(record));
  while (records_.size() > kMaxRecords ||
         (records_.size() > 1 && queued_amaxes_ > kMaxQueuedAmaxes)) {
    queued_amaxes_ -= records_.front().change.amaxes.size();
    records_.back().counts.Add(records_.front().counts);
    records_.pop_front();
  }
  changed_.notify_all();
}

void History::KeepRecords() {
  const std::scoped_lock lock(mutex_);
  keeps_records_ = true;
}

std::deque<StepRecord> History::TakeRecords(std::chrono::duration<double> timeout) {
  std::unique_lock lock(mutex_);
  changed_.wait_for(lock, timeout, [&] { return woken_ || !records_.empty(); });
  woken_ = false;
  queued_amaxes_ = 0;
  return std::exchange(records_, {});
}

void History::Wake() {
  const std::scoped_lock lock(mutex_);
  woken_ = true;
  changed_.notify_all();
}

}  // namespace fp8d::engine
