#ifndef FP8D_SERVER_ENGINE_LAYERS_PROGRAM_H_
#define FP8D_SERVER_ENGINE_LAYERS_PROGRAM_H_

#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

#include "server/engine/cast_plan.h"
#include "server/engine/layers/layer.h"
#include "server/engine/planner.h"

namespace fp8d {

// a * b^T + bias.
struct Product {
  Operand a;
  Operand b;
  Input bias;
  bool fast_accumulation = false;
};

// The steps of one layer operation, in order. They are written down while the call is planned, and
// run once its memory has addresses.
class Program {
 public:
  explicit Program(Planner& planner) : planner_(planner) {}

  Planner& planner() const { return planner_; }

  void Zero(Place place, size_t bytes);
  // to = from * factor + bias, rounded to `dtype`. Strides of 0 repeat an element.
  void Convert(const Input& from, PlacedRows to, DType dtype, const Input& bias = {},
               Place factor = {});
  void Convert(const Input& from, const Output& to) {
    Convert(from, {to.place, from.cols}, to.dtype);
  }
  void Cast(const CastPlan& cast);
  // Writes the product's rows and columns, without the operands' padding.
  void Multiply(Product product, const Output& to);
  // Writes or adds to an fp32 matrix that has the operands' padding.
  void MultiplyInto(Product product, Place sums, bool accumulate);

  // `input` itself if its rows are contiguous and of type `dtype`, and otherwise such a copy.
  Input AsRows(const Input& input, DType dtype);
  // A copy with contiguous rows that outlives the call, or `input` itself where that is as good.
  absl::StatusOr<Input> Keep(const Input& input);

  // Runs once the results are on the host, after all that was added before it.
  void Afterwards(std::function<void()> step) { afterwards_.push_back(std::move(step)); }

  // `collect` gets the totals of the program's casts, and returns the operation's result.
  PlannedOperation Finish(std::function<Result(Counts)> collect) &&;

 private:
  void Matmul(Product product, Place bias, PlacedRows to, DType dtype, bool accumulate);

  Planner& planner_;
  std::vector<std::function<void(Stream&)>> steps_;
  std::vector<std::function<void()>> afterwards_;
  std::shared_ptr<Counts> counts_ = std::make_shared<Counts>();
};

// The layer of this name, as the call has left it so far.
absl::StatusOr<std::shared_ptr<const Layer>> FindLayer(std::string_view name, Planner& planner);
void ReplaceLayer(Layer layer, Planner& planner);

// Names the layer or handle that an operation's error is about.
absl::StatusOr<PlannedOperation> About(std::string_view kind, std::string_view name,
                                       absl::StatusOr<PlannedOperation> planned);

}  // namespace fp8d

#endif  // FP8D_SERVER_ENGINE_LAYERS_PROGRAM_H_
