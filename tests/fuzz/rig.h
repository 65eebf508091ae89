#ifndef FP8D_TESTS_FUZZ_RIG_H_
#define FP8D_TESTS_FUZZ_RIG_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>

#include "absl/log/check.h"
#include "fp8d/v1/service.pb.h"
#include "server/base/errors.h"
#include "server/rpc/decode.h"
#include "server/rpc/encode.h"
#include "server/scheduling/dispatcher.h"

namespace fp8d::fuzz {

// A server less gRPC, whose thread hops would take most of a run: its decoder, dispatcher, CPU
// kernels and encoder, on the caller's thread. Its limits are small, so that inputs reach them.
class Rig {
 public:
  // With `staged`, the dispatcher copies to and from the CPU as it does for a GPU. Each call's
  // memory is new, and full of `garbage`.
  Rig(bool staged, uint8_t garbage);

  Sessions& sessions() { return dispatcher_->sessions(); }
  const Limits& limits() const { return dispatcher_->limits(); }

  template <typename Request, typename Response>
  absl::Status Send(const Request& request, Response& response, std::optional<CallId> id = {}) {
    ABSL_RETURN_IF_ERROR(Screen(request));
    auto decoded = rpc::Decode(request);
    if (!decoded.ok()) return decoded.status();
    using Decoded = typename decltype(decoded)::value_type;
    constexpr bool kIsRun = std::is_same_v<Request, v1::RunRequest>;
    Call call{.session_id = request.session_id(), .bytes = request.ByteSizeLong()};
    if constexpr (kIsRun) {
      call.step = request.step();
      call.operations = *std::move(decoded);
      call.digest = rpc::DigestOf(request);
    } else if constexpr (std::is_constructible_v<Chunk, Decoded>) {
      call.chunk = *std::move(decoded);
    } else {
      call.operations.emplace_back(*std::move(decoded));
    }
    if (!call.chunk && !call.session_id.empty()) call.id = id;
    const absl::StatusOr<Outcome> outcome = Submit(std::move(call));
    if (!outcome.ok()) return outcome.status();
    if constexpr (kIsRun) {
      rpc::Encode(request, *outcome, response);
    } else if constexpr (!std::is_same_v<typename Decoded::Result, std::monostate>) {
      rpc::Encode(outcome->results.front(), response);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<SessionSummary> Import(const v1::SessionState& state);
  // Checks that the state could be imported, or restored from a store.
  v1::SessionState Export(const std::string& id);
  // Deletes the only session, and checks that nothing is left of it.
  void Close(const std::string& id);

 private:
  absl::Status Screen(const google::protobuf::Message& request) const;
  absl::StatusOr<Outcome> Submit(Call call);

  Metrics metrics_{"fuzz", {"cpu"}};
  const Device* device_;
  std::unique_ptr<Dispatcher> dispatcher_;
};

// Checks that `status` blames the request, in words that a client can show.
void CheckIsRefusal(const absl::Status& status);

}  // namespace fp8d::fuzz

#endif  // FP8D_TESTS_FUZZ_RIG_H_
