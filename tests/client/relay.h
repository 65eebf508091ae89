#ifndef FP8D_TESTS_CLIENT_RELAY_H_
#define FP8D_TESTS_CLIENT_RELAY_H_

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "tests/client/fixture.h"

namespace fp8d::client {

// A Unix socket in front of a server's, which can hold requests back as a stalled network would.
// Clients must go before it does.
class Relay {
 public:
  Relay(const Server& server, bool with_handover)
      : target_(server.addresses().front().substr(std::string_view("unix:").size())) {
    if (with_handover) std::filesystem::create_symlink(target_ + ".fd", path_ + ".fd");
    EXPECT_EQ(AtPath(path_, listener_, bind), 0);
    EXPECT_EQ(listen(listener_, SOMAXCONN), 0);
    acceptor_ = std::jthread([this] { Accept(); });
  }

  ~Relay() {
    Stall(false);
    shutdown(listener_, SHUT_RDWR);
    acceptor_.join();
    close(listener_);
    std::filesystem::remove(path_);
    std::filesystem::remove(path_ + ".fd");
  }

  std::string address() const { return "unix:" + path_; }

  void Stall(bool stalled) {
    absl::MutexLock lock(mutex_);
    stalled_ = stalled;
    held_ = false;
  }

  // Returns once a request is being held back.
  void AwaitRequest() { absl::MutexLock lock(mutex_, absl::Condition(&held_)); }

 private:
  void Accept() {
    std::vector<int> sockets;
    std::vector<std::jthread> pumps;
    for (int client; (client = accept(listener_, nullptr, nullptr)) >= 0;) {
      const int server = socket(AF_UNIX, SOCK_STREAM, 0);
      EXPECT_EQ(AtPath(target_, server, connect), 0);
      sockets.insert(sockets.end(), {client, server});
      pumps.emplace_back([=, this] { Pump(client, server, /*requests=*/true); });
      pumps.emplace_back([=, this] { Pump(server, client, /*requests=*/false); });
    }
    for (const int socket : sockets) shutdown(socket, SHUT_RDWR);
    pumps.clear();
    for (const int socket : sockets) close(socket);
  }

  void Pump(int from, int to, bool requests) {
    // Anything shorter is HTTP/2's own, such as a ping.
    constexpr ssize_t kSmallestRequest = 100;
    std::array<char, 65536> bytes;
    for (ssize_t size; (size = read(from, bytes.data(), bytes.size())) > 0;) {
      if (requests && size >= kSmallestRequest) {
        absl::MutexLock lock(mutex_);
        held_ = stalled_;
        const auto flows = [this] { return !stalled_; };
        mutex_.Await(absl::Condition(&flows));
      }
      if (send(to, bytes.data(), size, MSG_NOSIGNAL) != size) return;
    }
  }

  const std::string target_;
  const std::string path_ = NewSocketPath();
  const int listener_ = socket(AF_UNIX, SOCK_STREAM, 0);
  absl::Mutex mutex_;
  bool stalled_ = false;
  bool held_ = false;
  std::jthread acceptor_;
};

}  // namespace fp8d::client

#endif  // FP8D_TESTS_CLIENT_RELAY_H_
