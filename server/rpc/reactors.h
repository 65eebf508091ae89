// How a call passes through gRPC: its caller is authenticated, its request is received, then
// screened, and only then parsed.

#ifndef FP8D_SERVER_RPC_REACTORS_H_
#define FP8D_SERVER_RPC_REACTORS_H_

#include <grpc/grpc_security.h>
#include <grpcpp/impl/proto_utils.h>
#include <grpcpp/server_context.h>
#include <grpcpp/support/server_callback.h>

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

#include "absl/hash/hash.h"
#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "google/protobuf/arena.h"
#include "server/base/clock.h"
#include "server/base/errors.h"
#include "server/metrics/metrics.h"
#include "server/rpc/access.h"
#include "server/rpc/backlog.h"
#include "server/rpc/intake.h"
#include "server/rpc/screen.h"

namespace fp8d::rpc {

using Context = grpc::CallbackServerContext;

inline std::optional<std::string_view> FindMetadata(const Context& context, const char* key) {
  const auto found = context.client_metadata().find(key);
  if (found == context.client_metadata().end()) return std::nullopt;
  return std::string_view(found->second.data(), found->second.size());
}

// Names the call's connection. Peers on a Unix socket have no address, but gRPC makes one auth
// context for each connection, which outlives its calls.
inline std::string ConnectionOf(Context& context) {
  std::string peer = context.peer();
  if (!peer.starts_with("unix:")) return peer;
  grpc_auth_context* connection = grpc_call_auth_context(context.c_call());
  absl::StrAppend(&peer, "#", absl::HashOf(connection));
  grpc_auth_context_release(connection);
  return peer;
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

  // The same, before the response is made. It fails unless there is room.
  absl::Status Reserve(Backlog& backlog, const std::string& client, uint64_t bytes) {
    ABSL_RETURN_IF_ERROR(backlog.Reserve(client, bytes));
    release_ = [&backlog, client, bytes] { backlog.Remove(client, bytes); };
    return absl::OkStatus();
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

// On the wire a unary call is a stream of one message each way, and as a stream its request is read
// only when it is asked for. It deletes itself.
template <typename Request, typename Response>
class Reactor final : public Reply, public grpc::ServerBidiReactor<grpc::ByteBuffer, Response> {
 public:
  using Handler = std::function<void(Reply&, const Request&, Response&)>;

  // With no `intake`, the request is read at once.
  Reactor(Context* context, std::string_view method, Metrics& metrics, Access& access,
          const Limits& limits, Intake* intake, Handler handler)
      : Reply(context, method, metrics),
        limits_(limits),
        intake_(intake),
        handler_(std::move(handler)) {
    if (!Authenticate(access)) return;
    if (intake_ == nullptr) {
      this->StartRead(&bytes_);
      return;
    }
    place_.peer = ConnectionOf(*context);
    if (const auto size = FindMetadata(*context, kSizeKey);
        size && !absl::SimpleAtoi(*size, &place_.declared.emplace())) {
      Send(Invalid("the metadata ", kSizeKey, " must be a number of bytes"));
      return;
    }
    const absl::Status refusal = intake_->Enter(place_);
    if (!refusal.ok()) Send(refusal);
  }

 private:
  static constexpr char kSizeKey[] = "fp8d-request-bytes";

  static absl::Status Cancelled() {
    return absl::CancelledError("the call ended before its request had come");
  }

  void OnCancel() override {
    if (intake_ != nullptr && intake_->Withdraw(place_)) Send(Cancelled());
  }

  void OnReadDone(bool ok) override {
    if (intake_ != nullptr) intake_->Leave(place_);
    if (!ok) {
      return Send(context().IsCancelled() ? Cancelled() : Invalid("the request is missing"));
    }
    if (const absl::Status refusal = Parse(); !refusal.ok()) return Send(refusal);
    handler_(*this, request_, response_);
  }

  absl::Status Parse() {
    // Its memory does not wait for the end of the call.
    grpc::ByteBuffer bytes;
    bytes.Swap(&bytes_);
    {
      grpc::ProtoBufferReader reader(&bytes);
      ABSL_RETURN_IF_ERROR(
          Screen(reader, static_cast<int>(bytes.Length()), *Request::descriptor(), limits_));
    }
    if (grpc::SerializationTraits<Request>::Deserialize(&bytes, &request_).ok()) {
      return absl::OkStatus();
    }
    return Invalid("the request is not a message of its type");
  }

  void End(grpc::Status status) override {
    if (!status.ok()) return this->Finish(std::move(status));
    this->StartWriteAndFinish(&response_, {}, std::move(status));
  }

  void OnDone() override { delete this; }

  const Limits& limits_;
  Intake* const intake_;
  const Handler handler_;
  Intake::Request place_{.read = [this] { this->StartRead(&bytes_); },
                         .abort = [this] { context().TryCancel(); }};
  grpc::ByteBuffer bytes_;
  // A batch's thousands of parts then cost no malloc each.
  google::protobuf::Arena arena_;
  Request& request_ = *google::protobuf::Arena::Create<Request>(&arena_);
  Response& response_ = *google::protobuf::Arena::Create<Response>(&arena_);
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_REACTORS_H_
