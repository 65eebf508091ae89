#include "server/rpc/text_file.h"

#include <array>
#include <cerrno>
#include <fstream>

#include "absl/log/log.h"
#include "absl/strings/str_replace.h"
#include "server/base/clock.h"
#include "server/base/errors.h"

namespace fp8d::rpc {

absl::StatusOr<std::string> ReadTextFile(const std::string& path, std::string_view name) {
  constexpr size_t kMaxBytes = 16 << 20;
  std::ifstream file(path, std::ios::binary);
  std::string text;
  for (std::array<char, 4096> piece{}; file; text.append(piece.data(), file.gcount())) {
    if (text.size() > kMaxBytes) return Invalid(name, " is over ", kMaxBytes >> 20, " MiB");
    file.read(piece.data(), piece.size());
  }
  if (!file.eof()) {
    const int error = errno != 0 ? errno : EIO;
    return absl::ErrnoToStatus(error, absl::StrCat(name, " cannot be read"));
  }
  if (text.find('\0') != std::string::npos) {
    return Invalid(name, " has zero bytes, so it is UTF-16 or binary; save it as UTF-8 text");
  }
  return absl::StrReplaceAll(text, {{"\r\n", "\n"}, {"\r", "\n"}, {"\xEF\xBB\xBF", ""}});
}

void ReloadLog::Note(const absl::Status& reload) {
  if (!reload.ok() && (reload != last_ || MonotonicNow() - logged_at_ > absl::Minutes(1))) {
    LOG(ERROR) << "keeping the last " << contents_ << ": " << reload.message();
    logged_at_ = MonotonicNow();
  }
  last_ = reload;
}

}  // namespace fp8d::rpc
