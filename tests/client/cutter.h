#ifndef FP8D_TESTS_CLIENT_CUTTER_H_
#define FP8D_TESTS_CLIENT_CUTTER_H_

#include <sys/socket.h>
#include <unistd.h>

#include <functional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "tests/client/proxy.h"

namespace fp8d::client {

// Cuts a connection at a chosen HTTP/2 frame. Only the frames of calls count: HEADERS and DATA.
class Cutter {
 public:
  explicit Cutter(const std::string& address)
      : proxy_(address, /*with_handover=*/true, std::bind_front(&Cutter::Pump, this)) {}

  std::string address() const { return proxy_.address(); }

  // Lets that many pass, in either direction, and cuts at the next.
  void CutAfter(int frames) { Arm({frames, /*in_requests=*/true}); }
  // Cuts at the next response, whose call has run. The client learns of it after `meanwhile`.
  void CutResponse(std::function<void()> meanwhile = nullptr) {
    Arm({0, /*in_requests=*/false, std::move(meanwhile)});
  }

  int cuts() {
    absl::MutexLock lock(mutex_);
    return cuts_;
  }

  // What names the buffer in each chunk that has been uploaded in `session` since the last call.
  std::set<std::string> TakeChunkTargets(const std::string& session) {
    constexpr size_t kBufferFieldBytes = 17;  // A tag, a length and the id.
    std::set<std::string> targets;
    absl::MutexLock lock(mutex_);
    for (const std::string& head : std::exchange(large_heads_, {})) {
      const size_t at = head.find(session);
      if (at != std::string::npos)
        targets.insert(head.substr(at + session.size() + 2, kBufferFieldBytes));
    }
    return targets;
  }

 private:
  struct Plan {
    int frames = -1;
    bool in_requests = false;
    std::function<void()> meanwhile;
  };

  static constexpr size_t kHeaderBytes = 9;

  static bool Read(int from, size_t size, std::string& to) {
    for (size_t done = to.size(), end = done + size; to.resize(end), done < end;) {
      const ssize_t got = read(from, to.data() + done, end - done);
      if (got <= 0) return false;
      done += got;
    }
    return true;
  }

  static bool Write(int to, const std::string& bytes) {
    return send(to, bytes.data(), bytes.size(), MSG_NOSIGNAL) == std::ssize(bytes);
  }

  void Arm(Plan plan) {
    absl::MutexLock lock(mutex_);
    plan_ = std::move(plan);
  }

  void Pump(int from, int to, bool requests) {
    constexpr size_t kPrefaceBytes = 24;
    std::string frame;
    bool open = !requests || (Read(from, kPrefaceBytes, frame) && Write(to, frame));
    while (frame.clear(), open && Read(from, kHeaderBytes, frame)) {
      const auto byte = [&](size_t i) -> size_t { return static_cast<uint8_t>(frame[i]); };
      open = Read(from, byte(0) << 16 | byte(1) << 8 | byte(2), frame) &&
             (byte(3) > 1 || Passes(frame, requests)) && Write(to, frame);
    }
    for (const int socket : {from, to}) shutdown(socket, SHUT_RDWR);
  }

  bool Passes(const std::string& frame, bool request) {
    constexpr size_t kSmallestChunk = 2000;
    // Held through `meanwhile`, so that no other call gets by.
    absl::MutexLock lock(mutex_);
    if (request && frame.size() >= kSmallestChunk) large_heads_.push_back(frame.substr(0, 200));
    if (plan_.frames < 0 || (request && !plan_.in_requests)) return true;
    if (plan_.frames-- > 0) return true;
    ++cuts_;
    if (plan_.meanwhile) plan_.meanwhile();
    return false;
  }

  absl::Mutex mutex_;
  Plan plan_;
  int cuts_ = 0;
  std::vector<std::string> large_heads_;
  // Last, since its threads use the others.
  Proxy proxy_;
};

}  // namespace fp8d::client

#endif  // FP8D_TESTS_CLIENT_CUTTER_H_
