#ifndef FP8D_SERVER_RPC_ACCESS_H_
#define FP8D_SERVER_RPC_ACCESS_H_

#include <memory>
#include <string>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "server/base/access_options.h"
#include "server/rpc/text_file.h"
#include "server/rpc/tls_files.h"

namespace grpc {
class ServerContextBase;
class ServerCredentials;
}  // namespace grpc

namespace fp8d::rpc {

// Tells who is calling. Thread-safe.
class Access {
 public:
  // Checks the options and reads their files.
  static absl::StatusOr<std::unique_ptr<Access>> Create(AccessOptions options);

  // For TCP addresses. Unix sockets have no TLS.
  std::shared_ptr<grpc::ServerCredentials> credentials() const { return credentials_; }

  // The owner of the sessions that this call may make and use. Empty without authentication.
  absl::StatusOr<std::string> Identify(const grpc::ServerContextBase& context);
  // The same for a peer that has no certificate, from its value of "authorization".
  absl::StatusOr<std::string> IdentifyWithoutTls(std::string_view authorization);

 private:
  // From each token's SHA-256 to its name, so that a lookup's time tells nothing of a token.
  using Tokens = absl::flat_hash_map<std::string, std::string>;

  explicit Access(AccessOptions options) : options_(std::move(options)) {}

  static absl::StatusOr<Tokens> ReadTokens(const std::string& path);
  absl::StatusOr<std::string> NameOf(std::string_view token);

  const AccessOptions options_;
  std::unique_ptr<TlsFiles> tls_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  absl::Mutex mutex_;
  Tokens tokens_ ABSL_GUARDED_BY(mutex_);
  absl::Duration read_at_ ABSL_GUARDED_BY(mutex_);
  ReloadLog reload_log_ ABSL_GUARDED_BY(mutex_){"tokens"};
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_ACCESS_H_
