#ifndef FP8D_CORE_PROGRAM_H_
#define FP8D_CORE_PROGRAM_H_

#include <variant>
#include <vector>

#include "absl/functional/function_ref.h"
#include "core/cast_plan.h"
#include "core/steps.h"

namespace fp8d {

// The launches of one pass, in order. They are written down before their memory has addresses, and
// can then run any number of times.
class Program {
 public:
  // `memory` must outlive the planning.
  explicit Program(Memory& memory) : memory_(memory) {}

  Memory& memory() const { return memory_; }

  void Zero(Place place, size_t bytes) { ZeroRows({place}, 1, bytes); }
  // The first `bytes` of each row. The pitch is in bytes too.
  void ZeroRows(PlacedRows to, int64_t rows, size_t bytes);
  // to = from * factor + bias, rounded to `dtype`. Strides of 0 repeat an element.
  void Convert(const Input& from, PlacedRows to, DType dtype, const Input& bias = {},
               Place factor = {});
  void Convert(const Input& from, const Output& to) {
    Convert(from, {to.place, from.cols}, to.dtype);
  }
  void Dequantize(const Input& from, Place scale_inv, ScaleLayout layout, const Output& to);
  void Cast(const CastPlan& cast);
  // Raises a Tally's amax to that of the values.
  void MergeAmax(const Input& values, Place tally);
  // Calls `plan` with 0 to `count` - 1. Each call adds at most one cast, and no step that needs it.
  // The casts then run as siblings.
  absl::Status CastSiblings(size_t count, absl::FunctionRef<absl::Status(size_t)> plan);
  // Writes a source's values.
  void Evaluate(const SourcePlan& source, const Output& to);
  void Repack(const Input& from, PlacedRows to, bool transpose);
  // Writes the product's rows and columns, without the operands' padding. `addend` is optional, and
  // may be `to`.
  void Multiply(Product product, const Output& to, const Input& addend = {});
  // Writes or adds to an fp32 matrix that has the operands' padding.
  void MultiplyInto(Product product, Place sums, bool accumulate);
  // `matrices` are those of its matrices that may be the caller's. A GPU needs them aligned.
  void Grouped(std::vector<Place> matrices, std::function<GroupedJob(Addresses)> job);
  // The steps that `plan` adds follow the phase's others, and only in a run that samples.
  void WhenSampling(absl::FunctionRef<void()> plan);
  // Launches nothing, but counts as a use of `place`.
  void Hold(Place place);

  // `input` itself if its rows are contiguous and of type `dtype`, and otherwise such a copy.
  Input AsRows(const Input& input, DType dtype);
  // A contiguous matrix that outlives its phase.
  absl::StatusOr<Input> NewMatrix(int64_t rows, int64_t cols, DType dtype);
  // Such a copy, or `input` itself where that is as good.
  absl::StatusOr<Input> Keep(const Input& input);

  // Later steps may use the earlier ones' scratch memory again.
  void EndPhase();
  // The last phase is the open one, and may be empty.
  size_t phase_count() const { return phases_.size(); }

  void Run(size_t phase, Stream& stream, Addresses at, bool samples) const;
  // Visits each region that a phase reads or writes, once or more, with the alignment that a
  // GPU needs of it beyond that of its elements.
  void ForEachUse(size_t phase,
                  absl::FunctionRef<void(const Region&, size_t alignment)> visit) const;
  // Whether a phase needs Backend::ProductWorkspaceBytes().
  bool NeedsWorkspace(size_t phase) const;
  // Without those of sampling.
  void ForEachCast(absl::FunctionRef<void(const CastPlan&)> visit) const;

 private:
  using Step = std::variant<ZeroStep, ConvertStep, CastPlan, SiblingCasts, RepackStep, MatmulStep,
                            GroupedStep>;

  void Matmul(MatmulStep step);

  Memory& memory_;
  std::vector<std::vector<Step>> phases_{1};
  // By phase.
  std::vector<std::vector<Step>> sampling_{1};
};

}  // namespace fp8d

#endif  // FP8D_CORE_PROGRAM_H_
