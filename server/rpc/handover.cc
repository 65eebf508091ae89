#include "server/rpc/handover.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstring>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "fp8d/v1/buffer.pb.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "server/base/errors.h"
#include "server/rpc/screen.h"

namespace fp8d::rpc {
namespace {

// The connections that may wait without having asked. One more pushes the oldest out.
constexpr size_t kMaxWaiting = 256;
// Room for any token that gRPC would carry.
constexpr size_t kMaxPacketBytes = 20 << 10;

// A descriptor of the caller's own, so that it need not hold the buffer while it answers. The
// client may delete the buffer at once, and count on its room.
absl::StatusOr<int> Duplicate(std::string_view packet, Sessions& sessions, Access& access,
                              v1::HandoverResponse& response) {
  v1::HandoverRequest request;
  const int size = static_cast<int>(packet.size());
  google::protobuf::io::ArrayInputStream bytes(packet.data(), size);
  const absl::Status screened =
      Screen(bytes, size, *v1::HandoverRequest::descriptor(), {.max_name_bytes = kMaxPacketBytes});
  if (!screened.ok() || !request.ParseFromString(packet)) {
    return Invalid("the packet is not a HandoverRequest");
  }
  ABSL_ASSIGN_OR_RETURN(const std::string owner,
                        access.IdentifyWithoutTls(request.authorization()));
  ABSL_RETURN_IF_ERROR(sessions.CheckOwner(request.session_id(), owner));
  ABSL_ASSIGN_OR_RETURN(const auto session, sessions.Acquire(request.session_id()));
  ABSL_ASSIGN_OR_RETURN(const auto buffer, session->FindBuffer(request.buffer_id()));
  if (buffer->shared == nullptr) {
    return absl::FailedPreconditionError("the buffer is private; make one of a shared kind");
  }
  const int descriptor = fcntl(buffer->shared->descriptor, F_DUPFD_CLOEXEC, 0);
  if (descriptor < 0) return absl::ErrnoToStatus(errno, "the server cannot hand the buffer over");
  response.set_size(buffer->size);
  return descriptor;
}

ino_t InodeOf(const std::string& path) {
  struct stat file{};
  return lstat(path.c_str(), &file) == 0 ? file.st_ino : 0;
}

// `descriptor` is -1 for none. A client that has gone, or has no room, goes without.
void Send(int connection, std::string packet, int descriptor) {
  iovec data{packet.data(), packet.size()};
  msghdr message{.msg_iov = &data, .msg_iovlen = 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof descriptor)> control{};
  if (descriptor >= 0) {
    message.msg_control = control.data();
    message.msg_controllen = control.size();
    cmsghdr* header = CMSG_FIRSTHDR(&message);
    header->cmsg_len = CMSG_LEN(sizeof descriptor);
    header->cmsg_level = SOL_SOCKET;
    header->cmsg_type = SCM_RIGHTS;
    std::memcpy(CMSG_DATA(header), &descriptor, sizeof descriptor);
  }
  sendmsg(connection, &message, MSG_NOSIGNAL);
}

}  // namespace

absl::StatusOr<std::unique_ptr<Handover>> Handover::Listen(std::string path, Sessions& sessions,
                                                           Access& access) {
  const std::string failure = "cannot listen on " + Quote(path);
  sockaddr_un name{.sun_family = AF_UNIX};
  if (path.size() >= sizeof name.sun_path) return Invalid(failure, ": the path is too long");
  path.copy(name.sun_path, path.size());
  if (struct stat old{}; lstat(path.c_str(), &old) == 0 && S_ISSOCK(old.st_mode)) {
    unlink(path.c_str());
  }
  const int listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
  if (listener < 0) return absl::ErrnoToStatus(errno, failure);
  if (bind(listener, reinterpret_cast<const sockaddr*>(&name), sizeof name) != 0 ||
      listen(listener, SOMAXCONN) != 0) {
    const int error = errno;
    close(listener);
    return absl::ErrnoToStatus(error, failure);
  }
  return std::unique_ptr<Handover>(new Handover(listener, std::move(path), sessions, access));
}

Handover::Handover(int listener, std::string path, Sessions& sessions, Access& access)
    : listener_(listener),
      path_(std::move(path)),
      inode_(InodeOf(path_)),
      sessions_(sessions),
      access_(access),
      thread_([this] { Serve(); }) {}

Handover::~Handover() {
  // A successor may have taken the path while this server was draining.
  if (InodeOf(path_) == inode_) unlink(path_.c_str());
  shutdown(listener_, SHUT_RDWR);  // Serve() sees a hang-up.
  thread_.join();
  close(listener_);
}

void Handover::Serve() const {
  std::vector<pollfd> sockets = {{listener_, POLLIN | POLLRDHUP}};
  while ((sockets.front().revents & (POLLHUP | POLLRDHUP)) == 0) {
    if (poll(sockets.data(), sockets.size(), -1) < 0) continue;
    for (size_t i = sockets.size() - 1; i > 0; --i) {
      if (sockets[i].revents == 0 && (i > 1 || sockets.size() <= kMaxWaiting)) continue;
      if (sockets[i].revents & POLLIN) Answer(sockets[i].fd);
      close(sockets[i].fd);
      sockets.erase(sockets.begin() + static_cast<ptrdiff_t>(i));
    }
    if (sockets.front().revents != POLLIN) continue;
    const int connection = accept4(listener_, nullptr, nullptr, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (connection >= 0) {
      sockets.push_back({connection, POLLIN});
    } else {
      absl::SleepFor(absl::Milliseconds(10));  // Out of descriptors, which polling cannot await.
    }
  }
  for (size_t i = 1; i < sockets.size(); ++i) close(sockets[i].fd);
}

void Handover::Answer(int connection) const {
  std::array<char, kMaxPacketBytes> packet{};
  const ssize_t length = recv(connection, packet.data(), packet.size(), 0);
  if (length <= 0) return;
  v1::HandoverResponse response;
  const absl::StatusOr<int> descriptor =
      Duplicate({packet.data(), static_cast<size_t>(length)}, sessions_, access_, response);
  response.set_code(descriptor.status().raw_code());
  response.set_message(descriptor.status().message());
  Send(connection, response.SerializeAsString(), descriptor.value_or(-1));
  if (descriptor.ok()) close(*descriptor);
}

}  // namespace fp8d::rpc
