#ifndef FP8D_SERVER_OPERATIONS_LAYER_PLANNER_H_
#define FP8D_SERVER_OPERATIONS_LAYER_PLANNER_H_

#include <functional>
#include <memory>
#include <string_view>
#include <vector>

#include "core/linear.h"
#include "server/operations/planner.h"
#include "server/sessions/layer.h"

namespace fp8d {

// A weight and a bias that the client gets, or their gradients.
struct ParameterOutputs {
  static absl::StatusOr<ParameterOutputs> Of(const LayerInfo& layer, DType weight_dtype,
                                             DType bias_dtype, const Destination& weight_to,
                                             Planner& planner);

  std::optional<OutputTensor> weight;
  std::optional<OutputTensor> bias;

  Parameters Take(const Planner& planner) const {
    return {planner.Take(weight), planner.Take(bias)};
  }
};

// Plans one operation on a session's layers. The arithmetic is core/'s; this adds what the session
// keeps: slots, weights and their casts, and sums of gradients.
class LayerPlanner {
 public:
  explicit LayerPlanner(Planner& planner, bool sample_health = false)
      : planner_(planner), sample_health_(sample_health), program_(planner) {}

  Program& program() { return program_; }

  // The layer for a forward pass. It adds the weight's casts to the program, unless an earlier call
  // has made them. With no `rows` nothing is cast or recorded, but the step must be right.
  absl::StatusOr<Linear> ForForward(const Layer& layer, int64_t rows, bool record, bool keep);

  // The layer that a forward pass used. FAILED_PRECONDITION if its weight has changed since.
  absl::StatusOr<std::shared_ptr<const Layer>> ForBackward(const UsedLayer& used);
  absl::StatusOr<Scaling> GradOutputScaling(const LayerInfo& layer, int64_t rows);
  // For an operand of each expert of a stack. They have `elements` in all. With none, nothing is
  // recorded, but the step must be right.
  absl::StatusOr<ExpertScaling> StackScaling(const LayerInfo& layer, std::string_view operand,
                                             bool delayed, const TensorRules& rules,
                                             int64_t elements, bool record);
  // Where `op` has a layer's dW and db go. `index` counts the layers of its handle. If they are
  // returned, they are noted in `outputs`.
  absl::StatusOr<ParameterGradients> PlaceGradients(const Layer& layer, const op::Backward& op,
                                                    size_t index, ParameterOutputs& outputs);
  // The same for a norm's, which are always returned. A SwiGLU has none.
  absl::StatusOr<ParameterGradients> PlaceGradients(const SavedProducer& producer,
                                                    ParameterOutputs& outputs);

  // `collect` gets the totals of the program's casts, and returns the operation's result.
  PlannedOperation Finish(std::function<Result(Counts)> collect) &&;

 private:
  absl::StatusOr<Scaling> ScalingOf(const LayerInfo& layer, std::string_view operand, bool delayed,
                                    const TensorRules& rules, bool record);
  absl::StatusOr<Operands> CastsOf(const Layer& layer, const OperandRequest& request, bool record);
  // Counts one more term in the layer's sums, and returns where that term goes. For a retry, whose
  // original has added it, that is nowhere.
  absl::StatusOr<ParameterGradients> AddToSums(Layer layer);

  Planner& planner_;
  const bool sample_health_;
  Program program_;
  // They run once the results are on the host.
  std::vector<std::function<void()>> afterwards_;
  // So do these. Each records and counts what the cast of a stack's operand has found.
  std::vector<std::function<Counts()>> stack_casts_;
};

// The layer of this name, as the call has left it so far.
absl::StatusOr<std::shared_ptr<const Layer>> FindLayer(std::string_view name, Planner& planner);
void ReplaceLayer(Layer layer, Planner& planner);

// For a handle of several layers, as a block's is: checks where their dW are to go.
absl::Status CheckGradWeights(const op::Backward& op, size_t layers);

// The passes of a block and of experts. The caller has checked the options that they share with a
// layer, and has used `handle` up.
absl::StatusOr<PlannedOperation> PlanBlock(const op::Forward& op, Planner& planner);
absl::StatusOr<PlannedOperation> PlanBlock(const op::Backward& op, const Handle& handle,
                                           Planner& planner);
absl::StatusOr<PlannedOperation> PlanExperts(const op::Forward& op, Planner& planner);
absl::StatusOr<PlannedOperation> PlanExperts(const op::Backward& op, const Handle& handle,
                                             Planner& planner);

// The slot of an expert's operand, as in "moe.down_proj.17/input".
std::string ExpertSlot(std::string_view layer, int64_t expert, std::string_view operand);

// Names the layer or handle that an operation's error is about.
absl::StatusOr<PlannedOperation> About(std::string_view kind, std::string_view name,
                                       absl::StatusOr<PlannedOperation> planned);

}  // namespace fp8d

#endif  // FP8D_SERVER_OPERATIONS_LAYER_PLANNER_H_
