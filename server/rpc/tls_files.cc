#include "server/rpc/tls_files.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/security/tls_certificate_provider.h>
#include <grpcpp/security/tls_credentials_options.h>
#include <openssl/err.h>
#include <openssl/pem.h>
#include <openssl/ssl.h>

#include <array>
#include <utility>
#include <vector>

#include "absl/log/log.h"
#include "server/base/errors.h"
#include "server/rpc/text_file.h"

namespace fp8d::rpc {
namespace {

template <typename Object, auto kFree>
using Owned = std::unique_ptr<Object, std::integral_constant<decltype(kFree), kFree>>;
using Certificate = Owned<X509, X509_free>;

int NoPassword(char*, int, int, void*) { return 0; }

Owned<BIO, BIO_free> Open(const std::string& text) {
  ERR_clear_error();
  return Owned<BIO, BIO_free>(BIO_new_mem_buf(text.data(), static_cast<int>(text.size())));
}

std::string LastCause() {
  const char* cause = ERR_reason_error_string(ERR_peek_last_error());
  return cause != nullptr ? cause : "no cause is known";
}

// All of them, or an error: a file that ends early would otherwise pass for a shorter chain.
absl::StatusOr<std::vector<Certificate>> ParseCertificates(const std::string& text,
                                                           const std::string& file) {
  const auto bytes = Open(text);
  std::vector<Certificate> certificates;
  size_t unread = text.size();
  while (X509* next = PEM_read_bio_X509(bytes.get(), nullptr, NoPassword, nullptr)) {
    certificates.emplace_back(next);
    unread = BIO_ctrl_pending(bytes.get());
  }
  if (certificates.empty()) return Invalid(file, " holds no whole certificate in PEM");
  // The key may follow, in a file that holds both.
  const std::string_view rest = std::string_view(text).substr(text.size() - unread);
  if (ERR_GET_REASON(ERR_peek_last_error()) != PEM_R_NO_START_LINE ||
      (rest.starts_with('-') && rest.find("-----END") == std::string_view::npos)) {
    return Invalid(file, " is cut short or damaged after certificate ", certificates.size());
  }
  return certificates;
}

// gRPC's clients on BoringSSL, such as Python's, take no other signature.
bool SuitsEveryClient(const EVP_PKEY* key) {
  std::array<char, 32> curve{};
  EVP_PKEY_get_group_name(key, curve.data(), curve.size(), nullptr);
  const std::string_view name = curve.data();
  return EVP_PKEY_get_base_id(key) == EVP_PKEY_RSA || name == "prime256v1" || name == "secp384r1";
}

// Sets them up as gRPC will, so that a key which is too weak is refused too. Returns whether the
// key suits every client.
absl::StatusOr<bool> CheckPair(const std::string& chain, const std::string& chain_file,
                               const std::string& key, const std::string& key_file) {
  ABSL_ASSIGN_OR_RETURN(const auto certificates, ParseCertificates(chain, chain_file));
  const Owned<EVP_PKEY, EVP_PKEY_free> parsed(
      PEM_read_bio_PrivateKey(Open(key).get(), nullptr, NoPassword, nullptr));
  if (parsed == nullptr) return Invalid(key_file, " holds no whole, unencrypted key in PEM");
  if (X509_check_private_key(certificates[0].get(), parsed.get()) != 1) {
    return Invalid(key_file, " is not the key of the first certificate in ", chain_file);
  }
  const Owned<SSL_CTX, SSL_CTX_free> context(SSL_CTX_new(TLS_server_method()));
  bool usable = context != nullptr &&
                SSL_CTX_use_certificate(context.get(), certificates[0].get()) == 1 &&
                SSL_CTX_use_PrivateKey(context.get(), parsed.get()) == 1;
  for (size_t i = 1; usable && i < certificates.size(); ++i) {
    usable = SSL_CTX_add1_chain_cert(context.get(), certificates[i].get()) == 1;
  }
  if (!usable) return Invalid(chain_file, " cannot be used: ", LastCause());
  return SuitsEveryClient(parsed.get());
}

}  // namespace

TlsFiles::TlsFiles(AccessOptions options)
    : options_(std::move(options)),
      provider_(std::make_shared<grpc::experimental::InMemoryCertificateProvider>()) {}

absl::StatusOr<std::unique_ptr<TlsFiles>> TlsFiles::Watch(AccessOptions options) {
  std::unique_ptr<TlsFiles> files(new TlsFiles(std::move(options)));
  ABSL_RETURN_IF_ERROR(In(files->LoadPair(), "the TLS files"));
  ABSL_RETURN_IF_ERROR(In(files->LoadAuthorities(), "the TLS files"));
  ABSL_ASSIGN_OR_RETURN(auto tls,
                        grpc::experimental::TlsServerCredentialsOptions::Create(files->provider_));
  if (!files->authorities_.empty()) {
    tls.set_root_certificate_provider(files->provider_);
    tls.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  files->credentials_ = grpc::experimental::TlsServerCredentials(tls);
  files->watcher_ = std::jthread(&TlsFiles::Reload, files.get());
  return files;
}

absl::Status TlsFiles::LoadPair() {
  const std::string chain_file = "--tls_cert_file " + Quote(options_.tls_cert_file);
  const std::string key_file = "--tls_key_file " + Quote(options_.tls_key_file);
  ABSL_ASSIGN_OR_RETURN(std::string chain, ReadTextFile(options_.tls_cert_file, chain_file));
  ABSL_ASSIGN_OR_RETURN(std::string key, ReadTextFile(options_.tls_key_file, key_file));
  if (!chain_.empty() && chain == chain_ && key == key_) return absl::OkStatus();
  ABSL_ASSIGN_OR_RETURN(const bool suits_all, CheckPair(chain, chain_file, key, key_file));
  if (key_suits_all_ && !suits_all) {
    return Invalid(key_file, " is not RSA, P-256 or P-384, so it would lock out Python clients; ",
                   "restart the server to use it all the same");
  }
  ABSL_RETURN_IF_ERROR(provider_->UpdateIdentityKeyCertPair(
      std::vector<grpc::experimental::IdentityKeyOrSignerCertPair>{{key, chain}}));
  LOG_IF(INFO, !chain_.empty()) << "using the new certificate in " << chain_file;
  chain_ = std::move(chain);
  key_ = std::move(key);
  key_suits_all_ = suits_all;
  return absl::OkStatus();
}

absl::Status TlsFiles::LoadAuthorities() {
  if (options_.tls_client_ca_file.empty()) return absl::OkStatus();
  const std::string file = "--tls_client_ca_file " + Quote(options_.tls_client_ca_file);
  ABSL_ASSIGN_OR_RETURN(std::string text, ReadTextFile(options_.tls_client_ca_file, file));
  if (!authorities_.empty() && text == authorities_) return absl::OkStatus();
  ABSL_RETURN_IF_ERROR(ParseCertificates(text, file).status());
  ABSL_RETURN_IF_ERROR(provider_->UpdateRoot(text));
  LOG_IF(INFO, !authorities_.empty()) << "using the new authorities in " << file;
  authorities_ = std::move(text);
  return absl::OkStatus();
}

void TlsFiles::Reload() {
  ReloadLog pair("certificate and key");
  ReloadLog authorities("authorities");
  while (!stopping_.WaitForNotificationWithTimeout(kReloadPeriod)) {
    pair.Note(LoadPair());
    authorities.Note(LoadAuthorities());
  }
}

}  // namespace fp8d::rpc
