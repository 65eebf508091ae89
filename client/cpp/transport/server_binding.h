#ifndef FP8D_CLIENT_CPP_TRANSPORT_SERVER_BINDING_H_
#define FP8D_CLIENT_CPP_TRANSPORT_SERVER_BINDING_H_

#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/transport/retrying_channel.h"
#include "client/cpp/transport/transfer_buffers.h"

namespace fp8d::client::internal {

// Whose calls they are, on one run of one server: a session's, or a client's. Buffers need a
// session, so a client opens a hidden one when it first needs them. Thread-safe.
class ServerBinding {
 public:
  explicit ServerBinding(std::shared_ptr<RetryingChannel> channel);
  ServerBinding(std::shared_ptr<RetryingChannel> channel, const SessionInfo& session);

  const std::shared_ptr<RetryingChannel>& channel() const { return channel_; }
  // Empty for a client.
  const std::string& session_id() const { return session_id_; }

  // Null while a client has no hidden session.
  std::shared_ptr<TransferBuffers> buffers() const;
  absl::StatusOr<std::shared_ptr<TransferBuffers>> OpenBuffers();

  // Runs `work`, and once more if it found that the server has lost the hidden session.
  absl::Status RetryIfSessionLost(absl::FunctionRef<absl::Status()> work);

  // As the methods of Client and Session.
  absl::StatusOr<TransportChoice> ChooseTransport(const std::optional<Gpu>& gpu);
  absl::StatusOr<Tensor> Empty(DType dtype, Shape shape, const std::optional<Gpu>& gpu);
  void Trim();

  // Whether calls may go on without the buffers that OpenBuffers() refused with `cause`.
  bool CanDoWithout(const absl::Status& cause) const;

 private:
  void Forget(const std::shared_ptr<TransferBuffers>& hidden);

  const std::shared_ptr<RetryingChannel> channel_;
  const std::string session_id_;
  mutable absl::Mutex mutex_;
  std::shared_ptr<TransferBuffers> buffers_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_SERVER_BINDING_H_
