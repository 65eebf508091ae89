// Moves bytes to and from server buffers in chunks, over all of a client's connections.

#ifndef FP8D_CLIENT_CPP_TRANSPORT_STRIPES_H_
#define FP8D_CLIENT_CPP_TRANSPORT_STRIPES_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/strings/cord.h"
#include "absl/synchronization/notification.h"
#include "client/cpp/transport/retrying_channel.h"

namespace fp8d::client::internal {

// Lends the caller's memory to gRPC, which may drop its last reference after a call has returned.
// The destructor waits for that. Thread-safe.
class Lender {
 public:
  Lender() = default;
  Lender(const Lender&) = delete;
  Lender& operator=(const Lender&) = delete;
  ~Lender();

  // Copies instead if the thread has bounds, which a stalled connection's loan would outlast.
  absl::Cord Lend(std::span<const std::byte> bytes) const;

 private:
  absl::Notification returned_;
  // Each Cord that points into the caller's memory holds a copy.
  std::shared_ptr<absl::Notification> loan_{&returned_,
                                            [](absl::Notification* done) { done->Notify(); }};
};

// Host memory and its place in a buffer.
template <typename Byte>
struct Piece {
  std::string buffer_id;
  uint64_t offset = 0;
  std::span<Byte> bytes;
};

// Neighbours share chunks. A piece that follows another at the next multiple of kRangeAlignment
// is its neighbour, and Upload() overwrites the gap.
absl::Status Upload(RetryingChannel& channel, const std::string& session_id,
                    const std::vector<Piece<const std::byte>>& pieces, const Lender& lender);
absl::Status Download(RetryingChannel& channel, const std::string& session_id,
                      const std::vector<Piece<std::byte>>& pieces);

// DATA_LOSS unless the sizes are equal.
absl::Status CopyOut(const absl::Cord& from, std::span<std::byte> to);

}  // namespace fp8d::client::internal

#endif  // FP8D_CLIENT_CPP_TRANSPORT_STRIPES_H_
