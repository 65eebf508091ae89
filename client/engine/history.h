#ifndef FP8D_CLIENT_ENGINE_HISTORY_H_
#define FP8D_CLIENT_ENGINE_HISTORY_H_

#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "core/health.h"
#include "core/scaling_state.h"
#include "kernels/jobs.h"
#include "kernels/timeline.h"

namespace fp8d::engine {

// One operand's row in a table on the device: casts read its scale and add to its totals.
struct ScalingRow {
  DelayedScale scale;
  Totals totals;
  SampleSums samples;
};

struct CastCounts {
  uint64_t elements = 0;
  uint64_t nonfinite = 0;
  uint64_t clipped = 0;
  uint64_t recasts = 0;

  void Add(const CastCounts& more);
};

// What a session is told of a step.
struct StepRecord {
  ScalingChange change;
  CastCounts counts;
  bool on_gpu = false;
  std::vector<KernelTime> kernels;
  // Empty unless the step took samples.
  std::vector<OperandHealth> worst;
};

// A trainer's scaling state, and the meaning of its table's rows. Thread-safe. No method calls CUDA
// or waits for a thread that does, so a stream may call Commit().
class History {
 public:
  // `snapshot` has passed Validate(), here and in Load().
  explicit History(const Snapshot& snapshot) { Load(snapshot); }

  void Load(const Snapshot& snapshot);
  // With `open` merged into its open step.
  Snapshot Export(const std::vector<ScalingChange::Amax>& open) const;
  uint64_t step() const;
  int margin() const;
  bool HasSlot(const std::string& slot) const;

  // Returns the new row's index.
  size_t AddRow(std::string slot, Format format);
  size_t row_count() const;
  // Gives the first rows their scales, and empty totals.
  void Reset(std::span<ScalingRow> table) const;
  // By row, over the committed steps.
  std::vector<CastCounts> counts() const;
  // By row, from its latest samples, which may be those in the open step's `tables`.
  std::vector<std::optional<Quality>> qualities(std::span<const ScalingRow> tables) const;
  void ForgetQuality(size_t row);

  // Commits a step from host copies of the devices' tables, `rows` rows each, and from the amaxes
  // in `record`. It then resets the first table, for every device to take.
  void Commit(std::span<ScalingRow> tables, size_t rows, StepRecord record);

  // From now on, commits leave records.
  void KeepRecords();
  // Waits for a record until `timeout` or Wake().
  std::deque<StepRecord> TakeRecords(std::chrono::duration<double> timeout);
  void Wake();

 private:
  struct Row {
    std::string slot;
    Format format;
    CastCounts counts;
    std::optional<Quality> quality;
    // The stream stands still during a commit, and experts have thousands of rows.
    ScalingState::Handle handle = nullptr;
  };

  void FindHandles();
  void ResetLocked(std::span<ScalingRow> table) const;
  std::vector<OperandHealth> Worst() const;
  void Queue(StepRecord record);

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unique_ptr<ScalingState> state_;
  std::vector<Row> rows_;
  bool keeps_records_ = false;
  bool woken_ = false;
  std::deque<StepRecord> records_;
  size_t queued_amaxes_ = 0;
};

}  // namespace fp8d::engine

#endif  // FP8D_CLIENT_ENGINE_HISTORY_H_
