// The two ways in which a call passes through gRPC. Each object deletes itself.

#ifndef FP8D_SERVER_RPC_REACTORS_H_
#define FP8D_SERVER_RPC_REACTORS_H_

#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "google/protobuf/arena.h"
#include "server/clock.h"
#include "server/errors.h"
#include "server/metrics/metrics.h"
#include "server/rpc/access.h"
#include "server/rpc/backlog.h"
#include "server/rpc/intake.h"

namespace fp8d::rpc {

using Context = grpc::CallbackServerContext;

inline std::optional<std::string_view> FindMetadata(const Context& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return std::nullopt;
  return std::string_view(found->second.data(), found->second.size());
}

// Ends one call: the one place where a status is counted and turned into gRPC's.
class Reply {
 public:
  Reply(Context* context, std::string_view method, Metrics& metrics)
      : context_(context), method_(method), metrics_(metrics) {}
  Reply(const Reply&) = delete;
  Reply& operator=(const Reply&) = delete;
  virtual ~Reply() {
    if (release_) release_();
    if (undo_ && context_->IsCancelled()) undo_();
  }

  Context& context() const { return *context_; }
  const std::string& identity() const { return identity_; }

  // Ends the call, and returns false, unless its caller is known.
  bool Authenticate(Access& access) {
    absl::StatusOr<std::string> found = access.Identify(*context_);
    if (!found.ok()) {
      Send(found.status());
      return false;
    }
    identity_ = *std::move(found);
    return true;
  }

  // Counts the response against its client until gRPC has sent it.
  void Hold(Backlog& backlog, const std::string& client, uint64_t bytes) {
    if (bytes == 0) return;
    backlog.Add(client, bytes);
    release_ = [&backlog, client, bytes] { backlog.Remove(client, bytes); };
  }

  // Frees what the call made, if its client never gets the response with its id.
  void UndoIfUnheard(std::function<void()> undo) { undo_ = std::move(undo); }

  // This object, and the call's context and messages, may be gone when this returns.
  void Send(const absl::Status& status) {
    metrics_.CountCall(method_, status.code(), SecondsSince(start_));
    LOG_IF_EVERY_N_SEC(ERROR, absl::IsInternal(status), 1) << method_ << ": " << status;
    if (const auto reason = status.GetPayload(kReasonKey)) {
      context_->AddTrailingMetadata(std::string(kReasonKey), std::string(*reason));
    }
    End({static_cast<grpc::StatusCode>(status.code()), std::string(status.message())});
  }

 private:
  virtual void End(grpc::Status status) = 0;

  Context* context_;
  std::string_view method_;
  Metrics& metrics_;
  std::string identity_;
  absl::Duration start_ = MonotonicNow();
  std::function<void()> release_;
  std::function<void()> undo_;
};

// For a request that gRPC has read.
class UnaryReply final : public Reply, public grpc::ServerUnaryReactor {
 public:
  using Reply::Reply;

 private:
  void End(grpc::Status status) override { Finish(std::move(status)); }
  void OnDone() override { delete this; }
};

// For a request that may be large. On the wire a unary call is a stream of one message each way,
// and as a stream its request is read only when it is asked for.
template <typename Request, typename Response>
class MeteredReply final : public Reply, public grpc::ServerBidiReactor<Request, Response> {
 public:
  using Handler = std::function<void(Reply&, const Request&, Response&)>;

  MeteredReply(Context* context, std::string_view method, Metrics& metrics, Access& access,
               Intake& intake, Handler handler)
      : Reply(context, method, metrics), intake_(intake), handler_(std::move(handler)) {
    if (!Authenticate(access)) return;
    if (const auto size = FindMetadata(*context, kSizeKey);
        size && !absl::SimpleAtoi(*size, &place_.declared.emplace())) {
      Send(Invalid("the metadata ", kSizeKey, " must be a number of bytes"));
      return;
    }
    const absl::Status refusal = intake_.Enter(place_);
    if (!refusal.ok()) Send(refusal);
  }

 private:
  static constexpr char kSizeKey[] = "fp8d-request-bytes";

  static absl::Status Cancelled() {
    return absl::CancelledError("the call ended before its request had come");
  }

  void OnCancel() override {
    if (intake_.Withdraw(place_)) Send(Cancelled());
  }

  void OnReadDone(bool ok) override {
    intake_.Leave(place_);
    if (!ok) {
      return Send(context().IsCancelled()
                      ? Cancelled()
                      : Invalid("the request is missing, or is not a message of its type"));
    }
    handler_(*this, request_, response_);
  }

  void End(grpc::Status status) override {
    if (!status.ok()) return this->Finish(std::move(status));
    this->StartWriteAndFinish(&response_, {}, std::move(status));
  }

  void OnDone() override { delete this; }

  Intake& intake_;
  const Handler handler_;
  Intake::Request place_{.peer = context().peer(),
                         .read = [this] { this->StartRead(&request_); },
                         .abort = [this] { context().TryCancel(); }};
  // A batch's thousands of parts then cost no malloc each.
  google::protobuf::Arena arena_;
  Request& request_ = *google::protobuf::Arena::Create<Request>(&arena_);
  Response& response_ = *google::protobuf::Arena::Create<Response>(&arena_);
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_REACTORS_H_
