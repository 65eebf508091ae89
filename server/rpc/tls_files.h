#ifndef FP8D_SERVER_RPC_TLS_FILES_H_
#define FP8D_SERVER_RPC_TLS_FILES_H_

#include <memory>
#include <string>
#include <thread>

#include "absl/status/statusor.h"
#include "absl/synchronization/notification.h"
#include "server/base/access_options.h"

namespace grpc {
class ServerCredentials;
namespace experimental {
class InMemoryCertificateProvider;
}
}  // namespace grpc

namespace fp8d::rpc {

// Reads the TLS files once a second, and gives gRPC only contents that it has checked. gRPC's own
// watcher aborts on an empty file, and takes a key that is another certificate's.
class TlsFiles {
 public:
  // Fails unless the files are good now.
  static absl::StatusOr<std::unique_ptr<TlsFiles>> Watch(AccessOptions options);
  ~TlsFiles() { stopping_.Notify(); }

  std::shared_ptr<grpc::ServerCredentials> credentials() const { return credentials_; }

 private:
  explicit TlsFiles(AccessOptions options);

  absl::Status LoadPair();
  absl::Status LoadAuthorities();
  void Reload();

  const AccessOptions options_;
  const std::shared_ptr<grpc::experimental::InMemoryCertificateProvider> provider_;
  std::shared_ptr<grpc::ServerCredentials> credentials_;
  // What gRPC has.
  std::string chain_;
  std::string key_;
  bool key_suits_all_ = false;
  std::string authorities_;
  absl::Notification stopping_;
  std::jthread watcher_;
};

}  // namespace fp8d::rpc

#endif  // FP8D_SERVER_RPC_TLS_FILES_H_
