// One holder of a session, for tests/python/test_model.py. It reads a command a line from stdin,
// and answers each with "ok" and its results, or with the status's code and message.
//
//   session_driver ADDRESSES [TOKEN_FILE CA_FILE CERT_FILE KEY_FILE]

#include <cstdint>
#include <iostream>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "absl/strings/escaping.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "client/cpp/calls/layers.h"
#include "fp8d/client.h"

namespace fp8d::client {
namespace {

// Every weight is square, and every input one row.
constexpr int64_t kWidth = 16;

// All of its elements are equal.
class Filled {
 public:
  Filled(float value, Shape shape)
      : values_(shape.front() * (shape.size() == 2 ? kWidth : 1), value),
        shape_(std::move(shape)) {}
  TensorView view() const { return TensorView::Of(values_, shape_); }

 private:
  std::vector<float> values_;
  Shape shape_;
};

std::string FirstOf(const Tensor& tensor) { return absl::StrFormat("%.9g ", tensor.floats()[0]); }

class Driver {
 public:
  explicit Driver(Client client) : client_(std::move(client)) {}

  absl::StatusOr<std::string> Do(const std::string& line) {
    std::istringstream words(line);
    std::string verb;
    words >> verb >> name_;
    first_ = second_ = 0;
    words >> first_ >> second_;
    if (verb == "open" || verb == "attach") {
      layers_.clear();
      ABSL_ASSIGN_OR_RETURN(
          session_, verb == "open" ? client_.CreateSession({}, {.lease = absl::Seconds(first_)})
                                   : client_.AttachSession(name_));
      return session_->id();
    }
    if (!session_) return absl::FailedPreconditionError("open or attach first");
    return OnSession(*session_, verb);
  }

 private:
  absl::StatusOr<std::string> OnSession(Session& session, const std::string& verb) {
    if (verb == "restart") {
      ABSL_RETURN_IF_ERROR(session.RestartStep());
      return "";
    }
    if (verb == "step" || verb == "refresh") {
      ABSL_RETURN_IF_ERROR(verb == "step" ? session.Step() : session.Refresh());
      return absl::StrCat(session.step());
    }
    if (verb == "cast") {
      const Filled x(first_, {1, kWidth});
      ABSL_ASSIGN_OR_RETURN(const QuantizedTensor cast,
                            session.Quantize(x.view(), {.scaling = Delayed{.slot = name_}}));
      return FirstOf(cast.scale);
    }
    if (verb == "make") {
      const Filled weight(first_, {kWidth, kWidth});
      const Filled bias(second_, {kWidth});
      ABSL_ASSIGN_OR_RETURN(Linear layer,
                            session.CreateLinear(name_, weight.view(),
                                                 {.bias = bias.view(), .recipe = Recipe::kBf16}));
      layers_.insert_or_assign(name_, std::move(layer));
      return "";
    }
    if (!layers_.contains(name_)) {
      ABSL_ASSIGN_OR_RETURN(Linear layer, session.GetLinear(name_));
      layers_.emplace(name_, std::move(layer));
    }
    return OnLayer(Linear(layers_.at(name_)), verb);
  }

  absl::StatusOr<std::string> OnLayer(const Linear& layer, const std::string& verb) {
    if (verb == "set") {
      const Filled weight(first_, {kWidth, kWidth});
      const Filled bias(second_, {kWidth});
      Weights weights;
      if (first_ != 0) weights.weight = weight.view();
      if (second_ != 0) weights.bias = bias.view();
      ABSL_RETURN_IF_ERROR(layer.SetWeights(weights).status());
      return "";
    }
    if (verb == "get") {
      ABSL_ASSIGN_OR_RETURN(const StoredWeights stored, layer.GetWeights());
      return FirstOf(stored.weight) + FirstOf(stored.bias);
    }
    if (verb == "accumulate") {
      const Filled x(1, {1, kWidth});
      const Filled gradient(first_, {1, kWidth});
      ABSL_ASSIGN_OR_RETURN(ForwardResult pass, layer.Forward(x.view(), {.keep = true}));
      ABSL_RETURN_IF_ERROR(layer
                               .Backward(pass.handle, gradient.view(),
                                         {.weight_gradient = WeightGradient::kAccumulate})
                               .status());
      return FirstOf(pass.output);
    }
    if (verb == "fetch") {
      ABSL_ASSIGN_OR_RETURN(const AccumulatedGradients sums, layer.FetchGradients());
      return FirstOf(sums.weight) + FirstOf(sums.bias);
    }
    if (verb != "delete") return absl::InvalidArgumentError(absl::StrCat("no command ", verb));
    ABSL_RETURN_IF_ERROR(layer.Delete());
    layers_.erase(name_);
    return "";
  }

  const Client client_;
  std::optional<Session> session_;
  std::map<std::string, Linear> layers_;
  // The command's arguments.
  std::string name_;
  float first_ = 0;
  float second_ = 0;
};

absl::Status Serve(const std::vector<std::string>& arguments) {
  if (arguments.empty()) return absl::InvalidArgumentError("give the servers' addresses");
  internal::Layers::other_holder_wait = absl::Milliseconds(20);
  ClientOptions options = {.reconnect = absl::Seconds(30)};
  if (arguments.size() == 5) {
    options.token_file = arguments[1];
    options.tls = TlsOptions{arguments[2], arguments[3], arguments[4]};
  }
  ABSL_ASSIGN_OR_RETURN(Client client, Client::Connect(arguments[0], options));
  Driver driver(std::move(client));
  for (std::string line; std::getline(std::cin, line);) {
    const absl::StatusOr<std::string> answer = driver.Do(line);
    const absl::Status& status = answer.status();
    if (answer.ok()) {
      std::cout << "ok " << *answer;
    } else {
      std::cout << (NeedsRestartStep(status) ? "STEP_LOST"
                                             : absl::StatusCodeToString(status.code()))
                << " " << absl::CEscape(status.message());
    }
    std::cout << '\n' << std::flush;
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace fp8d::client

int main(int argc, char** argv) {
  const absl::Status status = fp8d::client::Serve({argv + 1, argv + argc});
  if (!status.ok()) std::cerr << status << '\n';
  return status.ok() ? 0 : 1;
}
