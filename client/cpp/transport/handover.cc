#include "client/cpp/transport/handover.h"

#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstring>
#include <optional>
#include <system_error>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status_macros.h"
#include "absl/strings/str_cat.h"
#include "client/cpp/tensors/cuda_driver.h"
#include "fp8d/v1/buffer.pb.h"

namespace fp8d::client::internal {
namespace {

absl::Status SystemFailure(std::string_view what, int error) {
  absl::StatusCode code = absl::StatusCode::kFailedPrecondition;
  if (error == EAGAIN) code = absl::StatusCode::kDeadlineExceeded;
  if (error == EMFILE || error == ENFILE || error == ENOMEM) {
    code = absl::StatusCode::kResourceExhausted;
  }
  return {code, absl::StrCat(what, ": ", std::generic_category().message(error))};
}

template <typename SystemCall>
auto Uninterrupted(SystemCall call) {
  while (true) {
    const auto result = call();
    if (result >= 0 || errno != EINTR) return result;
  }
}

// Sends `request` and reads the answer. `descriptor` is the caller's to close, also on failure.
absl::Status Exchange(const std::string& path, const std::string& request, absl::Duration timeout,
                      v1::HandoverResponse& response, int& descriptor) {
  const std::string what = absl::StrCat("the handover socket ", path);
  sockaddr_un address{.sun_family = AF_UNIX};
  if (path.size() >= sizeof(address.sun_path)) return SystemFailure(what, ENAMETOOLONG);
  path.copy(address.sun_path, path.size());
  const int socket = ::socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
  if (socket < 0) return SystemFailure(what, errno);
  const absl::Cleanup close_socket = [socket] { close(socket); };
  // A limit of zero would mean none.
  const timeval limit = absl::ToTimeval(std::max(timeout, absl::Milliseconds(1)));
  setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof(limit));
  setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof(limit));

  std::array<char, 4096> packet;
  iovec part{packet.data(), packet.size()};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control;
  msghdr message{.msg_iov = &part,
                 .msg_iovlen = 1,
                 .msg_control = control.data(),
                 .msg_controllen = control.size()};
  ssize_t size = Uninterrupted(
      [&] { return connect(socket, reinterpret_cast<sockaddr*>(&address), sizeof(address)); });
  if (size >= 0) {
    size =
        Uninterrupted([&] { return send(socket, request.data(), request.size(), MSG_NOSIGNAL); });
  }
  if (size >= 0) size = Uninterrupted([&] { return recvmsg(socket, &message, MSG_CMSG_CLOEXEC); });
  if (size < 0) return SystemFailure(what, errno);

  const cmsghdr* header = CMSG_FIRSTHDR(&message);
  if (header != nullptr && header->cmsg_level == SOL_SOCKET && header->cmsg_type == SCM_RIGHTS) {
    std::memcpy(&descriptor, CMSG_DATA(header), sizeof(descriptor));
  }
  if ((message.msg_flags & MSG_CTRUNC) != 0) return SystemFailure(what, EMFILE);
  if (!response.ParseFromArray(packet.data(), static_cast<int>(size)) ||
      (response.code() == 0 && descriptor < 0)) {
    return SystemFailure(what, EPROTO);
  }
  return {static_cast<absl::StatusCode>(response.code()), response.message()};
}

}  // namespace

absl::StatusOr<std::shared_ptr<std::byte>> MapSharedBuffer(const std::string& socket_path,
                                                           const v1::HandoverRequest& request,
                                                           size_t size, std::optional<int> ordinal,
                                                           absl::Duration timeout) {
  v1::HandoverResponse response;
  int descriptor = -1;
  const absl::Cleanup close_descriptor = [&] {
    if (descriptor >= 0) close(descriptor);
  };
  ABSL_RETURN_IF_ERROR(
      Exchange(socket_path, request.SerializeAsString(), timeout, response, descriptor));
  if (ordinal) return cuda::Import(*ordinal, descriptor, size);
  void* base =
      mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE, descriptor, 0);
  if (base == MAP_FAILED) return SystemFailure("mapping a shared buffer", errno);
  return std::shared_ptr<std::byte>(static_cast<std::byte*>(base),
                                    [size](std::byte* mapping) { munmap(mapping, size); });
}

}  // namespace fp8d::client::internal
