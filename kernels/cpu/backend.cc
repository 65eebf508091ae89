#include "kernels/cpu/backend.h"

#include <sys/mman.h>

#include <chrono>
#include <cstdlib>
#include <cstring>
#include <optional>
#include <utility>

#include "absl/functional/overload.h"
#include "absl/strings/str_cat.h"
#include "kernels/cpu/cast.h"
#include "kernels/cpu/container.h"
#include "kernels/cpu/convert.h"
#include "kernels/cpu/grouped.h"
#include "kernels/cpu/matmul.h"
#include "kernels/cpu/rope.h"

namespace fp8d::cpu {
namespace {

class CpuStream final : public BorrowedStream {
 public:
  explicit CpuStream(const Context& context) : context_(context), multiplier_(context) {}

  void Copy(void* to, const void* from, size_t bytes) override { std::memcpy(to, from, bytes); }
  void Zero(void* device, size_t bytes) override { std::memset(device, 0, bytes); }

  void Cast(std::span<const CastJob> jobs) override {
    for (const CastJob& job : jobs) {
      cpu::Cast(context_, job, [this](Kernel kernel, Work work, absl::FunctionRef<void()> pass) {
        Timed(kernel, work, pass);
      });
    }
  }

  void Convert(std::span<const ConvertJob> jobs) override {
    for (const ConvertJob& job : jobs) {
      Timed(KernelOf(job), WorkOf(job), [&] { cpu::Convert(context_, job); });
    }
  }

  void Repack(const RepackJob& job) override {
    Timed(Kernel::kRepack, WorkOf(job), [&] { cpu::Repack(context_, job); });
  }

  void Matmul(const MatmulJob& job) override {
    Timed(Kernel::kMatmul, WorkOf(job), [&] { multiplier_.Run(job); });
  }

  void Grouped(const GroupedJob& job) override {
    const auto run = absl::Overload{
        [&](const GroupedMatmulJob& product) { multiplier_.Run(product); },
        [&](const auto& other) { Run(context_, other); },
    };
    Timed(KernelOf(job), WorkOf(job), [&] { std::visit(run, job); });
  }

  void Rotate(const RopeJob& job) override {
    Timed(Kernel::kRope, WorkOf(job), [&] { cpu::Rotate(context_, job); });
  }

  void Mark() override { timeline_.marks.push_back(Now()); }

  absl::StatusOr<Timeline> Finish() override {
    origin_.reset();
    return std::exchange(timeline_, {});
  }

  void Begin(Loan loan) override { timed_ = loan.timed && timeline_.kernels.empty(); }
  absl::Status End() override { return absl::OkStatus(); }
  void Then(std::function<void()> function) override { function(); }
  std::vector<KernelTime> TakeTimes() override { return Finish()->kernels; }

 private:
  double Now() {
    const auto now = std::chrono::steady_clock::now();
    if (!origin_) origin_ = now;
    return std::chrono::duration<double>(now - *origin_).count();
  }

  void Timed(Kernel kernel, Work work, absl::FunctionRef<void()> pass) {
    if (!timed_) return pass();
    const double start = Now();
    pass();
    timeline_.kernels.push_back({kernel, start, Now() - start, work});
  }

  const Context context_;
  Multiplier multiplier_;
  bool timed_ = true;
  std::optional<std::chrono::steady_clock::time_point> origin_;
  Timeline timeline_;
};

class CpuBackend final : public Backend {
 public:
  explicit CpuBackend(const Context& context) : context_(context) {}

  std::string name() const override { return "cpu"; }
  std::string description() const override {
    return absl::StrCat(context_.threads, context_.threads == 1 ? " thread, " : " threads, ",
                        context_.loops->name);
  }
  std::string uuid() const override { return ""; }
  size_t memory_bytes() const override {
    return ReadContainerLimits().memory_bytes.value_or(MachineMemoryBytes());
  }
  bool is_host() const override { return true; }

  absl::StatusOr<void*> Allocate(MemorySpace, size_t bytes) override {
    constexpr size_t kHugePage = 2 << 20;
    const bool huge = bytes >= kHugePage;
    void* memory = nullptr;
    if (posix_memalign(&memory, huge ? kHugePage : 256, bytes) != 0) {
      return absl::ResourceExhaustedError(absl::StrCat("cpu: out of memory for ", bytes, " bytes"));
    }
    if (huge) madvise(memory, bytes, MADV_HUGEPAGE);
    return memory;
  }
  void Free(MemorySpace, void* memory) override { std::free(memory); }
  absl::StatusOr<std::shared_ptr<const SharedMemory>> Share(MemorySpace, size_t bytes) override {
    return NewSharedHostMemory(bytes);
  }

  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    std::memcpy(to, from, bytes);
    return absl::OkStatus();
  }

  size_t ScratchBytes(int64_t rows, int64_t cols, Group group) const override {
    return CastScratchBytes(rows, cols, group);
  }

  size_t ProductWorkspaceBytes() const override { return 0; }

  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Priority) override {
    return std::make_unique<CpuStream>(context_);
  }
  absl::StatusOr<std::unique_ptr<BorrowedStream>> NewBorrowedStream() override {
    return std::make_unique<CpuStream>(context_);
  }

 private:
  const Context context_;
};

}  // namespace

std::unique_ptr<Backend> NewBackend(Options options) {
  const std::span<const SpanLoops> loops = SupportedLoops();
  return std::make_unique<CpuBackend>(
      Context(options.portable ? loops.front() : loops.back(), options.threads));
}

}  // namespace fp8d::cpu
