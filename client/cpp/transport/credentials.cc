#include "client/cpp/transport/credentials.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <string_view>
#include <system_error>
#include <utility>

#include "absl/status/status_macros.h"
#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/strip.h"

namespace fp8d::client::internal {
namespace {

// The program may change its directory before a rotation.
void MakeAbsolute(std::string& path) {
  std::error_code error;
  const std::filesystem::path whole = std::filesystem::absolute(path, error);
  if (!path.empty() && !error) path = whole;
}

absl::StatusOr<std::string> ReadSecret(std::string_view kind, const std::string& path) {
  std::string text;
  if (std::ifstream file(path);
      !std::getline(file, text, '\0') || absl::StripAsciiWhitespace(text).empty()) {
    return absl::InvalidArgumentError(
        absl::StrCat("the ", kind, " file ", path, " is empty or cannot be read"));
  }
  return text;
}

absl::Status CheckToken(std::string_view token) {
  if (std::ranges::all_of(token, absl::ascii_isgraph)) return absl::OkStatus();
  return absl::InvalidArgumentError("the token must be printable ASCII, with no spaces");
}

}  // namespace

absl::StatusOr<std::shared_ptr<Credentials>> Credentials::Load(const ClientOptions& options) {
  if (!options.token.empty() && !options.token_file.empty()) {
    return absl::InvalidArgumentError("give token or token_file, not both");
  }
  ABSL_RETURN_IF_ERROR(CheckToken(options.token));
  auto made = std::make_shared<Credentials>();
  MakeAbsolute(made->token_file_ = options.token_file);
  if (std::optional<TlsOptions>& tls = made->tls_ = options.tls; tls) {
    if (tls->cert_file.empty() != tls->key_file.empty()) {
      return absl::InvalidArgumentError("mutual TLS needs both a certificate and its key");
    }
    for (std::string* path : {&tls->ca_file, &tls->cert_file, &tls->key_file}) MakeAbsolute(*path);
  }
  {
    const absl::MutexLock lock(made->mutex_);
    made->token_ = options.token;
    if (!options.tls) made->channel_ = grpc::InsecureChannelCredentials();
  }
  ABSL_RETURN_IF_ERROR(made->ReadToken());
  ABSL_RETURN_IF_ERROR(made->ReadTls());
  return made;
}

std::string Credentials::authorization() const {
  const absl::MutexLock lock(mutex_);
  return token_.empty() ? "" : "Bearer " + token_;
}

std::shared_ptr<grpc::ChannelCredentials> Credentials::channel() const {
  const absl::MutexLock lock(mutex_);
  return channel_;
}

bool Credentials::ReloadToken() {
  ReadToken().IgnoreError();
  return !token_file_.empty() && accepted_;
}

absl::Status Credentials::ReadToken() {
  if (token_file_.empty()) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadSecret("token", token_file_));
  const std::string_view token = absl::StripAsciiWhitespace(absl::StripPrefix(text, "\uFEFF"));
  ABSL_RETURN_IF_ERROR(CheckToken(token)).SetPrepend() << token_file_ << ": ";
  const absl::MutexLock lock(mutex_);
  token_ = token;
  return absl::OkStatus();
}

absl::Status Credentials::ReadTls() {
  if (!tls_) return absl::OkStatus();
  grpc::SslCredentialsOptions pem;
  for (const auto& [path, text] : {std::pair(&tls_->ca_file, &pem.pem_root_certs),
                                   {&tls_->cert_file, &pem.pem_cert_chain},
                                   {&tls_->key_file, &pem.pem_private_key}}) {
    if (path->empty()) continue;
    ABSL_ASSIGN_OR_RETURN(*text, ReadSecret("TLS", *path));
  }
  const absl::MutexLock lock(mutex_);
  if (channel_ == nullptr || pem.pem_root_certs != pem_.pem_root_certs ||
      pem.pem_cert_chain != pem_.pem_cert_chain || pem.pem_private_key != pem_.pem_private_key) {
    channel_ = grpc::SslCredentials(pem);
    pem_ = std::move(pem);
  }
  return absl::OkStatus();
}

}  // namespace fp8d::client::internal
