#include "server/rpc/access.h"

#include <grpcpp/security/server_credentials.h>
#include <grpcpp/server_context.h>
#include <openssl/sha.h>

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/match.h"
#include "absl/strings/str_split.h"
#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d::rpc {
namespace {

constexpr size_t kShortestToken = 16;

std::string Sha256(std::string_view text) {
  std::string digest(SHA256_DIGEST_LENGTH, 0);
  SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(),
         reinterpret_cast<unsigned char*>(digest.data()));
  return digest;
}

std::string_view View(const grpc::string_ref& text) { return {text.data(), text.size()}; }

}  // namespace

absl::StatusOr<std::unique_ptr<Access>> Access::Create(AccessOptions options) {
  const bool tls = !options.tls_cert_file.empty();
  if (tls == options.tls_key_file.empty() || (!tls && !options.tls_client_ca_file.empty())) {
    return Invalid("TLS needs both --tls_cert_file and --tls_key_file");
  }
  std::unique_ptr<Access> access(new Access(std::move(options)));
  access->credentials_ = grpc::InsecureServerCredentials();
  if (tls) {
    ABSL_ASSIGN_OR_RETURN(access->tls_, TlsFiles::Watch(access->options_));
    access->credentials_ = access->tls_->credentials();
  }
  if (!access->options_.token_file.empty()) {
    const absl::MutexLock lock(access->mutex_);
    ABSL_ASSIGN_OR_RETURN(access->tokens_, ReadTokens(access->options_.token_file));
    access->read_at_ = MonotonicNow();
  }
  return access;
}

// Errors give line numbers only, since any word of a line may be a secret.
absl::StatusOr<Access::Tokens> Access::ReadTokens(const std::string& path) {
  const std::string file = "--token_file " + Quote(path);
  ABSL_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, file));
  // It is probably being rewritten.
  if (absl::StripAsciiWhitespace(text).empty()) {
    return Invalid(file, " is empty; to admit nobody, leave a comment in it");
  }
  Tokens tokens;
  int number = 0;
  for (const std::string_view line : absl::StrSplit(text, '\n')) {
    ++number;
    const std::vector<std::string_view> words =
        absl::StrSplit(line, absl::ByAsciiWhitespace(), absl::SkipEmpty());
    if (words.empty() || words[0].starts_with('#')) continue;
    if (words.size() != 2 || words[1].size() < kShortestToken) {
      return Invalid(file, ", line ", number, ": it must be a name and a token of at least ",
                     kShortestToken, " characters");
    }
    if (!std::ranges::all_of(words[1], absl::ascii_isgraph)) {
      return Invalid(file, ", line ", number, ": its token has a character that is not printable ",
                     "ASCII, such as a no-break space, so no call could send it");
    }
    if (!tokens.emplace(Sha256(words[1]), words[0]).second) {
      return Invalid(file, ", line ", number, ": its token is on an earlier line too");
    }
  }
  return tokens;
}

absl::StatusOr<std::string> Access::NameOf(std::string_view token) {
  const std::string digest = Sha256(token);
  const absl::MutexLock lock(mutex_);
  if (MonotonicNow() - read_at_ > kReloadPeriod) {
    read_at_ = MonotonicNow();
    absl::StatusOr<Tokens> tokens = ReadTokens(options_.token_file);
    reload_log_.Note(tokens.status());
    if (tokens.ok()) tokens_ = *std::move(tokens);
  }
  const auto found = tokens_.find(digest);
  if (found == tokens_.end()) return absl::UnauthenticatedError("the bearer token is not known");
  return "token:" + found->second;
}

absl::StatusOr<std::string> Access::IdentifyWithoutTls(std::string_view authorization) {
  // The socket's permissions say who may connect there.
  if (options_.token_file.empty()) return options_.tls_client_ca_file.empty() ? "" : "unix";
  constexpr std::string_view kScheme = "Bearer ";
  if (!absl::StartsWithIgnoreCase(authorization, kScheme)) {
    return absl::UnauthenticatedError("this server needs a bearer token");
  }
  return NameOf(authorization.substr(kScheme.size()));
}

absl::StatusOr<std::string> Access::Identify(const grpc::ServerContextBase& context) {
  const bool by_certificate = options_.token_file.empty() && !options_.tls_client_ca_file.empty() &&
                              !context.peer().starts_with("unix:");
  if (!by_certificate) {
    const auto header = context.client_metadata().find("authorization");
    return IdentifyWithoutTls(header == context.client_metadata().end() ? ""
                                                                        : View(header->second));
  }
  const std::vector<grpc::string_ref> names = context.auth_context()->GetPeerIdentity();
  if (names.empty()) return absl::UnauthenticatedError("the client's certificate has no name");
  return absl::StrCat("certificate:", View(names.front()));
}

}  // namespace fp8d::rpc
