#ifndef FP8D_SERVER_MEMORY_BUFFER_H_
#define FP8D_SERVER_MEMORY_BUFFER_H_

#include <cstdint>
#include <memory>
#include <string_view>
#include <utility>

#include "absl/container/btree_map.h"
#include "absl/status/status.h"
#include "absl/synchronization/mutex.h"
#include "kernels/shared_memory.h"
#include "server/memory/region.h"
#include "server/messages/operations.h"

namespace fp8d {

// The bytes of a buffer that chunks have written. Thread-safe.
class Coverage {
 public:
  // The most stretches of written bytes, with gaps between them, that a buffer may have.
  static constexpr size_t kMaxStretches = 1 << 16;

  absl::Status CheckRoom(uint64_t begin, uint64_t end) const;
  void Add(uint64_t begin, uint64_t end);
  // FAILED_PRECONDITION, naming the first gap, unless all of the range was written.
  absl::Status Check(uint64_t begin, uint64_t end) const;

 private:
  mutable absl::Mutex mutex_;
  // From each stretch's end to its beginning. No two touch.
  absl::btree_map<uint64_t, uint64_t> stretches_ ABSL_GUARDED_BY(mutex_);
};

// Memory that a client names by its id. Calls hold it until they end.
struct Buffer : KeptRegion {
  Buffer(size_t bytes, Account account, BufferKind buffer_kind)
      : KeptRegion(bytes, std::move(account)), kind(buffer_kind) {}

  const BufferKind kind;
  // Null for a private buffer.
  std::shared_ptr<const SharedMemory> shared;
  Coverage uploaded;
};

absl::Status NoSuchBuffer(std::string_view id);

// Checks that `bytes` at `range` lie within its memory, of `size` bytes.
absl::Status CheckBounds(const BufferRange& range, uint64_t bytes, uint64_t size);

}  // namespace fp8d

#endif  // FP8D_SERVER_MEMORY_BUFFER_H_
