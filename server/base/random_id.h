#ifndef FP8D_SERVER_BASE_RANDOM_ID_H_
#define FP8D_SERVER_BASE_RANDOM_ID_H_

#include <unistd.h>

#include <cstdint>
#include <string>
#include <string_view>

#include "absl/log/check.h"
#include "absl/strings/escaping.h"

namespace fp8d {

// 128 bits from the kernel's generator, in hex. Knowing an id is what grants access.
inline std::string RandomId() {
  char bytes[16];
  PCHECK(getentropy(bytes, sizeof bytes) == 0);
  return absl::BytesToHexString({bytes, sizeof bytes});
}

// Never 0.
inline uint64_t RandomNumber() {
  uint64_t number = 0;
  while (number == 0) PCHECK(getentropy(&number, sizeof number) == 0);
  return number;
}

inline bool IsRandomId(std::string_view id) {
  return id.size() == 32 && id.find_first_not_of("0123456789abcdef") == std::string_view::npos;
}

}  // namespace fp8d

#endif  // FP8D_SERVER_BASE_RANDOM_ID_H_
