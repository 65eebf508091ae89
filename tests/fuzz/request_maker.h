#ifndef FP8D_TESTS_FUZZ_REQUEST_MAKER_H_
#define FP8D_TESTS_FUZZ_REQUEST_MAKER_H_

#include <array>
#include <map>
#include <optional>
#include <string>

#include "fp8d/v1/run.pb.h"
#include "tests/fuzz/choices.h"
#include "tests/fuzz/tensor_maker.h"

namespace fp8d::fuzz {

// Makes one session's requests, less its id and step. Most are valid if the earlier ones succeeded.
class RequestMaker {
 public:
  RequestMaker(Choices& choices, TensorMaker& tensors) : choices_(choices), tensors_(tensors) {}

  v1::CreateLayerRequest CreateLayer();
  // The two layers of some experts, which Run() then uses.
  std::array<v1::CreateLayerRequest, 2> CreateStacks();
  v1::RunRequest Run();
  std::string LayerName();

 private:
  // What a Backward must match.
  struct Pass {
    Dims input;
    Dims output;
    v1::DataType dtype;
    bool has_layer = false;
    bool has_producer = false;
    // Set for a block: the number of its layers.
    std::optional<int> block_layers;
    bool has_experts = false;
  };

  std::string Name() { return choices_.Among({"a", "b", "c"}); }
  // Mostly the same each time, so that one operation's result fits the next.
  int64_t Width() { return choices_.OneIn(4) ? tensors_.Dimension() : width_; }
  Dims Batch(int64_t columns);

  // Fills in the input and the producer, for values of `shape`. Returns the input's shape.
  template <typename Request>
  Dims Source(Dims shape, bool produced, Request& request);

  void Make(v1::Operation& operation);
  void Make(v1::QuantizeItem& item);
  void Make(v1::DequantizeItem& item);
  void Make(v1::SetWeightsRequest& request);
  void Make(v1::ForwardRequest& request);
  void Make(v1::BackwardRequest& request);
  void Make(v1::ReportRequest& request);
  // Fills in a norm's kind, weight and bias.
  void Make(int64_t columns, v1::Norm& norm);
  // Each fills in the input and what runs on it.
  Pass MakeStage(v1::ForwardRequest& request);
  Pass MakeBlock(v1::ForwardRequest& request);
  Pass MakeExperts(v1::ForwardRequest& request);
  void MakeBlockBackward(const Pass& pass, v1::BackwardRequest& request);

  Choices& choices_;
  TensorMaker& tensors_;
  const int64_t height_ = tensors_.Dimension();
  const int64_t width_ = tensors_.Dimension();
  // Each layer's [N, K], or a stack's [experts, N, K].
  std::map<std::string, Dims> layers_;
  std::map<std::string, Pass> passes_;
};

}  // namespace fp8d::fuzz

#endif  // FP8D_TESTS_FUZZ_REQUEST_MAKER_H_
