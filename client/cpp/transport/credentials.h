#ifndef FP8D_CLIENT_CPP_TRANSPORT_CREDENTIALS_H_
#define FP8D_CLIENT_CPP_TRANSPORT_CREDENTIALS_H_

#include <grpcpp/security/credentials.h>

#include <atomic>
#include <memory>
#include <optional>
#include <string>

#include "absl/base/thread_annotations.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "fp8d/client.h"

namespace fp8d::client::internal {

// A client's token and TLS files. While a file is empty or unreadable, as in mid-rotation, its last
// contents stay. Thread-safe.
class Credentials {
 public:
  static absl::StatusOr<std::shared_ptr<Credentials>> Load(const ClientOptions& options);

  // For every call; empty without a token.
  std::string authorization() const;
  // For new channels; another object after each change of the TLS files.
  std::shared_ptr<grpc::ChannelCredentials> channel() const;

  // A server has answered a call, so a later refusal may be a rotation.
  void NoteAccepted() { accepted_ = true; }
  // After a refusal. Returns whether another try may succeed.
  bool ReloadToken();
  // Again after a connection has failed.
  absl::Status ReadTls();

 private:
  absl::Status ReadToken();

  // Constant after Load().
  std::string token_file_;
  std::optional<TlsOptions> tls_;
  std::atomic<bool> accepted_ = false;
  mutable absl::Mutex mutex_;
  std::string token_ ABSL_GUARDED_BY(mutex_);
  grpc::SslCredentialsOptions pem_ ABSL_GUARDED_BY(mutex_);
  std::shared_ptr<grpc::ChannelCredentials> channel_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_CREDENTIALS_H_
