#include "client/cpp/tensors/host_memory.h"

#include <sys/mman.h>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <atomic>
#include <cstring>
#include <list>
#include <new>
#include <thread>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/synchronization/mutex.h"
#include "client/cpp/threads/threads.h"

namespace fp8d::client::internal {
namespace {

class BlockCache {
 public:
  // `size` is a multiple of the huge page's.
  std::byte* Take(size_t size) {
    {
      absl::MutexLock lock(mutex_);
      const auto found = std::ranges::find(blocks_, size, &std::span<std::byte>::size);
      if (found != blocks_.end()) {
        std::byte* const block = found->data();
        blocks_.erase(found);
        bytes_ -= size;
        return block;
      }
    }
    void* block = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (block == MAP_FAILED) return nullptr;
    madvise(block, size, MADV_HUGEPAGE);
    return static_cast<std::byte*>(block);
  }

  void Give(std::span<std::byte> block) {
    std::vector<std::span<std::byte>> evicted;
    if (block.size() > kCapacity) {
      evicted.push_back(block);
    } else {
      absl::MutexLock lock(mutex_);
      blocks_.push_front(block);
      for (bytes_ += block.size(); bytes_ > kCapacity; blocks_.pop_back()) {
        bytes_ -= evicted.emplace_back(blocks_.back()).size();
      }
    }
    for (const std::span<std::byte> old : evicted) munmap(old.data(), old.size());
  }

 private:
  static constexpr size_t kCapacity = size_t{256} << 20;

  absl::Mutex mutex_;
  // Newest first.
  std::list<std::span<std::byte>> blocks_ ABSL_GUARDED_BY(mutex_);
  size_t bytes_ ABSL_GUARDED_BY(mutex_) = 0;
};

// With stores that bypass the caches, since this process will not read the copy. The hardware does
// not prefetch into the next page, so this does. Together they take a third off memcpy's time.
void Stream(std::byte* to, std::span<const std::byte> from) {
  size_t done = 0;
#ifdef __SSE2__
  constexpr size_t kPage = 4096;
  constexpr size_t kLine = 64;
  const bool aligned = reinterpret_cast<uintptr_t>(to) % kLine == 0;
  for (; aligned && done + kPage < from.size(); done += kLine) {
    _mm_prefetch(&from[done + kPage], _MM_HINT_T1);
    for (size_t at = done; at < done + kLine; at += sizeof(__m128i)) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(to + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(&from[at])));
    }
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from.data() + done, from.size() - done);
}

}  // namespace

std::shared_ptr<std::byte> AllocateHost(size_t size) {
  if (size < kHugePageBytes) {
    return {new (std::nothrow) std::byte[size], std::default_delete<std::byte[]>()};
  }
  static absl::NoDestructor<BlockCache> cache;
  size = RoundUp(size, kHugePageBytes);
  std::byte* const block = cache->Take(size);
  if (block == nullptr) return nullptr;
  return {block, [size](std::byte* freed) { cache->Give({freed, size}); }};
}

void CopyAll(std::span<const HostCopy> copies, uint64_t* progress) {
  if (copies.empty()) return;
  // More threads than this only share the same memory bandwidth.
  static const size_t max_lanes = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
  constexpr size_t kPieceBytes = 1 << 20;
  std::vector<HostCopy> pieces;
  size_t total = 0;
  for (const auto& [to, from] : copies) {
    total += from.size();
    for (size_t done = 0; done < from.size(); done += kPieceBytes) {
      pieces.push_back({to + done, from.subspan(done, std::min(kPieceBytes, from.size() - done))});
    }
  }
  absl::Mutex mutex;
  std::vector<bool> copied(pieces.size());
  size_t leading = 0;
  ParallelFor(pieces.size(), std::min(max_lanes, total / kHugePageBytes), [&](size_t i, size_t) {
    Stream(pieces[i].to, pieces[i].from);
    if (progress == nullptr) return absl::OkStatus();
    absl::MutexLock lock(mutex);
    for (copied[i] = true; leading < pieces.size() && copied[leading]; ++leading) {
      std::atomic_ref(*progress) += pieces[leading].from.size();
    }
    return absl::OkStatus();
  }).IgnoreError();
}

BackgroundCopy::BackgroundCopy(HostCopy copy, uint64_t& progress) {
  progress = 0;
  Spawn([this, copy, &progress] {
    CopyAll({&copy, 1}, &progress);
    ended_.Notify();
  });
}

}  // namespace fp8d::client::internal
