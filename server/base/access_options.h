#ifndef FP8D_SERVER_BASE_ACCESS_OPTIONS_H_
#define FP8D_SERVER_BASE_ACCESS_OPTIONS_H_

#include <string>

namespace fp8d {

// Each is set by the flag of the same name; server/flags.cc says what they mean.
struct AccessOptions {
  std::string tls_cert_file;
  std::string tls_key_file;
  std::string tls_client_ca_file;
  std::string token_file;
  bool allow_unauthenticated = false;

  bool authenticates() const { return !tls_client_ca_file.empty() || !token_file.empty(); }
};

}  // namespace fp8d

#endif  // FP8D_SERVER_BASE_ACCESS_OPTIONS_H_
