#ifndef FP8D_KERNELS_BACKEND_H_
#define FP8D_KERNELS_BACKEND_H_

#include <cstddef>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "kernels/grouped.h"
#include "kernels/jobs.h"
#include "kernels/rope.h"
#include "kernels/shared_memory.h"
#include "kernels/timeline.h"

namespace fp8d {

// An ordered queue of work on one device. Work may run after its method returns, so the memory
// that it uses must live until Finish(). The first error stops later work, and Finish() reports it.
//
// The jobs of one batch must not depend on each other. One thread may use a stream at a time.
class Stream {
 public:
  virtual ~Stream() = default;

  // Copies between device and staging memory, in any direction.
  virtual void Copy(void* to, const void* from, size_t bytes) = 0;
  virtual void Zero(void* device, size_t bytes) = 0;
  virtual void ZeroRows(Rows<uint8_t> device, int64_t rows, size_t bytes) {
    for (int64_t row = 0; row < rows; ++row) Zero(device.data + row * device.pitch, bytes);
  }

  // On a GPU, a batch takes one launch for each kind of pass in it, however many jobs it has. Only
  // jobs with a twin, wide values, column sums or a backward producer are launched one by one.
  virtual void Cast(std::span<const CastJob> jobs) = 0;
  // Up to kMaxSiblings jobs. A GPU gives alike ones the same launches, with no table of tasks, and
  // finds the gradients of SwiGLU's gate and `up`, and then any cast of its values, from one read.
  virtual void CastSiblings(std::span<const CastJob> jobs) {
    for (const CastJob& job : jobs) Cast({&job, 1});
  }
  virtual void Convert(std::span<const ConvertJob> jobs) = 0;
  virtual void Repack(const RepackJob& job) = 0;
  virtual void Matmul(const MatmulJob& job) = 0;
  virtual void Grouped(const GroupedJob& job) = 0;

  // Adds the time at which the work so far ends to the timeline's marks.
  virtual void Mark() = 0;

  // Waits for all work. UNAVAILABLE means that the device has failed for good.
  virtual absl::StatusOr<Timeline> Finish() = 0;
};

// Puts work on streams that the caller owns, and waits for none of it. A graph can capture all but
// batches of several jobs, whose tables also stay in use until Finish().
class BorrowedStream : public Stream {
 public:
  struct Loan {
    // A cudaStream_t; the CPU ignores it.
    void* stream = nullptr;
    // Backend::ProductWorkspaceBytes() bytes, if there will be products.
    void* workspace = nullptr;
    // Asks for the kernels' times. It is passed over in a graph, and while earlier times are due.
    bool timed = false;
  };

  // Every other method is called between these two, on one thread. End() gives that thread its
  // current GPU back, and reports the first launch that failed.
  virtual void Begin(Loan loan) = 0;
  virtual absl::Status End() = 0;

  virtual void Rotate(const RopeJob& job) = 0;

  // Calls `function` once the work so far has ended, and before later work starts; in a graph, at
  // every replay. It runs on any thread, and must not call CUDA or wait for a thread that does.
  virtual void Then(std::function<void()> function) = 0;

  // The times that were asked for, once all of those kernels have ended.
  virtual std::vector<KernelTime> TakeTimes() = 0;
};

enum class MemorySpace {
  kDevice,
  // Host memory that the device can copy to and from at full speed.
  kStaging,
};

// A GPU starts an urgent stream's blocks ahead of those that other kernels have yet to start.
enum class Priority { kNormal, kUrgent };

// One device. Thread-safe; it must outlive its streams and its memory.
class Backend {
 public:
  virtual ~Backend() = default;

  // "cpu" or "cuda:N".
  virtual std::string name() const = 0;
  virtual std::string description() const = 0;
  // A GPU's 16 bytes; empty for the CPU.
  virtual std::string uuid() const = 0;
  virtual size_t memory_bytes() const = 0;
  // If true, device memory is host memory and nothing needs staging.
  virtual bool is_host() const = 0;

  // Slow; callers keep a pool. The memory is aligned to 256 bytes and not zeroed.
  virtual absl::StatusOr<void*> Allocate(MemorySpace space, size_t bytes) = 0;
  virtual void Free(MemorySpace space, void* memory) = 0;
  // Slow. `bytes` is a multiple of the space's granule. Kernels can reach shared staging memory
  // too.
  virtual absl::StatusOr<std::shared_ptr<const SharedMemory>> Share(MemorySpace space,
                                                                    size_t bytes) = 0;

  // As Stream::Copy() and Finish(), on no stream.
  virtual absl::Status Copy(void* to, const void* from, size_t bytes) = 0;

  // The size of Target::scratch, which is of the order of the scales.
  virtual size_t ScratchBytes(int64_t rows, int64_t cols, Group group) const = 0;

  virtual size_t ProductWorkspaceBytes() const = 0;
  // FAILED_PRECONDITION, with the cause, unless it multiplies FP8 operands scaled by this group.
  virtual absl::Status CheckProducts(Group /*group*/) const { return absl::OkStatus(); }
  // Likewise for a GroupedMatmulJob.
  virtual absl::Status CheckGroupedProducts() const { return absl::OkStatus(); }

  virtual absl::StatusOr<std::unique_ptr<Stream>> NewStream(Priority priority) = 0;
  virtual absl::StatusOr<std::unique_ptr<BorrowedStream>> NewBorrowedStream() = 0;
};

}  // namespace fp8d

#endif  // FP8D_KERNELS_BACKEND_H_
