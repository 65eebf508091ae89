#include "kernels/cuda/stream.h"

#include <nvtx3/nvtx3.hpp>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <functional>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status_macros.h"
#include "kernels/cuda/driver.h"
#include "kernels/cuda/grouped.h"
#include "kernels/cuda/handles.h"
#include "kernels/cuda/launches.h"
#include "kernels/cuda/matmul.h"

namespace fp8d::cuda {
namespace {

// The most host time that a kernel's measure may take in on an idle GPU.
constexpr std::chrono::microseconds kFreshEvent{10};

// Pinned and device memory in pairs, through which batches' tasks reach the GPU. It grows to what
// the largest call has needed, and is then reused.
class TaskMemory {
 public:
  struct Pair {
    std::byte* host;
    std::byte* device;
  };

  absl::StatusOr<Pair> Take(size_t bytes) {
    bytes = RoundUp(static_cast<int64_t>(bytes), 256);
    while (current_ < chunks_.size() && used_ + bytes > chunks_[current_].size) {
      ++current_;
      used_ = 0;
    }
    if (current_ == chunks_.size()) {
      Chunk chunk{.size = std::max<size_t>(bytes, 4 << 20)};
      void* memory = nullptr;
      ABSL_RETURN_IF_ERROR(Check(cudaMallocHost(&memory, chunk.size), "pinning a task table"));
      chunk.host.reset(memory);
      ABSL_RETURN_IF_ERROR(Check(cudaMalloc(&memory, chunk.size), "allocating a task table"));
      chunk.device.reset(memory);
      chunks_.push_back(std::move(chunk));
    }
    const Chunk& chunk = chunks_[current_];
    const size_t offset = std::exchange(used_, used_ + bytes);
    return Pair{static_cast<std::byte*>(chunk.host.get()) + offset,
                static_cast<std::byte*>(chunk.device.get()) + offset};
  }

  void Reset() { current_ = used_ = 0; }

 private:
  struct Chunk {
    size_t size;
    PinnedMemory host;
    DeviceMemory device;
  };

  std::vector<Chunk> chunks_;
  size_t current_ = 0;
  size_t used_ = 0;
};

// A function that a stream calls. Outside a graph it is called once, and then deleted.
struct HostCall {
  static void Run(void* call) { static_cast<HostCall*>(call)->function(); }
  static void Delete(void* call) { delete static_cast<HostCall*>(call); }
  static void RunAndDelete(void* call) {
    Run(call);
    Delete(call);
  }

  std::function<void()> function;
};

class CudaStream final : public BorrowedStream {
 public:
  // With an `owned` stream, it needs no loan, and every launch is timed.
  CudaStream(int device, std::unique_ptr<Multiplier> multiplier, OwnedStream owned = nullptr)
      : device_(device),
        owned_(std::move(owned)),
        stream_(owned_.get()),
        timed_(owned_ != nullptr),
        multiplier_(std::move(multiplier)) {}

  void Begin(Loan loan) override {
    guard_.emplace();
    status_ = Check(cudaSetDevice(device_), "selecting the GPU");
    stream_ = static_cast<cudaStream_t>(loan.stream);
    workspace_ = loan.workspace;
    timed_ = loan.timed && events_used_ == 0 && CapturingGraph() == nullptr;
    recorded_at_.reset();
  }

  absl::Status End() override {
    guard_.reset();
    return std::exchange(status_, absl::OkStatus());
  }

  void Then(std::function<void()> function) override {
    Do([&]() -> absl::Status {
      auto call = std::make_unique<HostCall>(std::move(function));
      cudaGraph_t graph = CapturingGraph();
      ABSL_RETURN_IF_ERROR(
          Check(cudaLaunchHostFunc(
                    stream_, graph != nullptr ? HostCall::Run : HostCall::RunAndDelete, call.get()),
                "queueing a host function"));
      void* queued = call.release();
      if (graph == nullptr) return absl::OkStatus();
      cudaUserObject_t owner = nullptr;
      ABSL_RETURN_IF_ERROR(Check(
          cudaUserObjectCreate(&owner, queued, HostCall::Delete, 1, cudaUserObjectNoDestructorSync),
          "handing a host function to its graph"));
      return Check(cudaGraphRetainUserObject(graph, owner, 1, cudaGraphUserObjectMove),
                   "handing a host function to its graph");
    });
  }

  std::vector<KernelTime> TakeTimes() override {
    // Asking after an event would break a capture.
    if (events_used_ == 0 || CapturingGraph() != nullptr ||
        cudaEventQuery(events_[events_used_ - 1].get()) != cudaSuccess) {
      return {};
    }
    return TakeTimeline().kernels;
  }

  void Copy(void* to, const void* from, size_t bytes) override {
    recorded_at_.reset();
    Do([&] {
      return Check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream_), "a copy");
    });
  }

  void Zero(void* device, size_t bytes) override {
    recorded_at_.reset();
    Do([&] { return Check(cudaMemsetAsync(device, 0, bytes, stream_), "zeroing memory"); });
  }

  void ZeroRows(Rows<uint8_t> device, int64_t rows, size_t bytes) override {
    recorded_at_.reset();
    Do([&] {
      return Check(cudaMemset2DAsync(device.data, device.pitch, 0, bytes, rows, stream_),
                   "zeroing memory");
    });
  }

  void Cast(std::span<const CastJob> jobs) override {
    const CastLaunches launches = PlanLaunches(jobs);
    LaunchAll(launches.flat);
    LaunchAll(launches.others);
  }
  void CastSiblings(std::span<const CastJob> jobs) override {
    const std::vector<Launch<SiblingTask>> shared = PlanSiblingLaunches(jobs);
    shared.empty() ? Stream::CastSiblings(jobs) : LaunchAll(shared);
  }
  void Rotate(const RopeJob& job) override { LaunchAll(PlanLaunches(job)); }
  void Convert(std::span<const ConvertJob> jobs) override { LaunchAll(PlanLaunches(jobs)); }

  void Repack(const RepackJob& job) override {
    Do([&] { return LaunchOne(PlanLaunch(job)); });
  }

  void Matmul(const MatmulJob& job) override {
    Do([&]() -> absl::Status {
      if (owned_ != nullptr && workspace_ == nullptr) {
        ABSL_RETURN_IF_ERROR(
            Check(cudaMalloc(&workspace_, Multiplier::kWorkspaceBytes), "cuBLASLt's workspace"));
        owned_workspace_.reset(workspace_);
      }
      ABSL_ASSIGN_OR_RETURN(Multiplier::Product product, multiplier_->Prepare(job));
      return Timed(Kernel::kMatmul, WorkOf(job), [&] { return product(stream_, workspace_); });
    });
  }

  void Grouped(const GroupedJob& job) override {
    const Kernel label = KernelOf(job);
    const auto launch = [&] {
      return Check(std::visit([&](const auto& each) { return LaunchGrouped(each, stream_); }, job),
                   Name(label));
    };
    Do([&] { return Timed(label, WorkOf(job), launch); });
  }

  void Mark() override {
    if (!timed_) return;
    Do([&] { return Record(); });
    marks_.push_back(events_used_ - 1);
  }

  absl::StatusOr<Timeline> Finish() override {
    const absl::Status launched = std::exchange(status_, absl::OkStatus());
    absl::Status status = Wait(device_, stream_);
    status.Update(launched);
    tasks_.Reset();
    if (status.ok()) return TakeTimeline();
    ForgetEvents();
    return status;
  }

 private:
  cudaGraph_t CapturingGraph() const {
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    cudaGraph_t graph = nullptr;
    cudaStreamGetCaptureInfo(stream_, &status, nullptr, &graph);
    return status == cudaStreamCaptureStatusActive ? graph : nullptr;
  }

  // Once all of the events have happened.
  Timeline TakeTimeline() {
    std::vector<double> times(events_used_);
    for (size_t i = 1; i < events_used_; ++i) {
      float milliseconds = 0;
      cudaEventElapsedTime(&milliseconds, events_.front().get(), events_[i].get());
      times[i] = milliseconds * 1e-3;
    }
    Timeline timeline;
    for (const size_t event : marks_) timeline.marks.push_back(times[event]);
    for (const auto& [kernel, work, event] : launches_) {
      timeline.kernels.push_back({kernel, times[event], times[event + 1] - times[event], work});
    }
    ForgetEvents();
    return timeline;
  }

  void ForgetEvents() {
    marks_.clear();
    launches_.clear();
    events_used_ = 0;
    recorded_at_.reset();
  }

  // Runs a step unless an earlier one has failed.
  template <typename Step>
  void Do(Step step) {
    if (status_.ok() && !guard_) status_ = Check(cudaSetDevice(device_), "selecting the GPU");
    if (status_.ok()) status_ = step();
  }

  // Events cost time on both sides, so the last one serves again if it is fresh and nothing has
  // been queued since.
  absl::Status Record() {
    const auto now = std::chrono::steady_clock::now();
    if (recorded_at_ && now - *recorded_at_ < kFreshEvent) return absl::OkStatus();
    recorded_at_ = now;
    if (events_used_ == events_.size()) {
      cudaEvent_t event = nullptr;
      ABSL_RETURN_IF_ERROR(Check(cudaEventCreate(&event), "making an event"));
      events_.emplace_back(event);
    }
    return Check(cudaEventRecord(events_[events_used_++].get(), stream_), "recording an event");
  }

  template <typename Step>
  absl::Status Timed(Kernel kernel, Work work, Step launch) {
    const nvtx3::scoped_range range(Name(kernel).data());  // The names are literals.
    if (!timed_) return launch();
    ABSL_RETURN_IF_ERROR(Record());
    const size_t start = events_used_ - 1;
    recorded_at_.reset();
    ABSL_RETURN_IF_ERROR(launch());
    ABSL_RETURN_IF_ERROR(Record());
    launches_.emplace_back(kernel, work, start);
    return absl::OkStatus();
  }

  template <typename Task>
  void LaunchAll(const std::vector<Launch<Task>>& launches) {
    for (const Launch<Task>& launch : launches) Do([&] { return LaunchOne(launch); });
  }

  template <typename Task>
  absl::Status LaunchOne(const Launch<Task>& launch) {
    const std::vector<Task>& tasks = launch.tasks;
    Batch<Task> batch{.count = static_cast<int>(tasks.size()), .lone = tasks.front()};
    uint64_t blocks = tasks.front().blocks;
    if (tasks.size() > 1) {
      const size_t task_bytes = tasks.size() * sizeof(Task);
      const size_t bytes = task_bytes + tasks.size() * sizeof(uint32_t);
      ABSL_ASSIGN_OR_RETURN(const TaskMemory::Pair memory, tasks_.Take(bytes));
      std::memcpy(memory.host, tasks.data(), task_bytes);
      auto* ends = reinterpret_cast<uint32_t*>(memory.host + task_bytes);
      blocks = 0;
      for (const Task& task : tasks) *ends++ = static_cast<uint32_t>(blocks += task.blocks);
      ABSL_RETURN_IF_ERROR(
          Check(cudaMemcpyAsync(memory.device, memory.host, bytes, cudaMemcpyHostToDevice, stream_),
                "copying a task table"));
      recorded_at_.reset();
      batch.tasks = reinterpret_cast<const Task*>(memory.device);
      batch.ends = reinterpret_cast<const uint32_t*>(memory.device + task_bytes);
    }
    if (blocks > std::numeric_limits<int32_t>::max()) {
      return absl::ResourceExhaustedError("the batch is too large for one launch; split it");
    }
    if (tasks.size() == 1 && launch.functions.max_blocks != 0) {
      blocks = std::min<uint64_t>(blocks, launch.functions.max_blocks);
    }
    void* arguments[] = {&batch};
    return Timed(launch.label, launch.work, [&] {
      return Check(
          cudaLaunchKernel(tasks.size() == 1 ? launch.functions.lone : launch.functions.batch,
                           static_cast<uint32_t>(blocks), launch.threads, arguments, 0, stream_),
          Name(launch.label));
    });
  }

  const int device_;
  const OwnedStream owned_;
  // From the first product on.
  DeviceMemory owned_workspace_;
  // Set during a loan.
  std::optional<DeviceGuard> guard_;
  cudaStream_t stream_;
  void* workspace_ = nullptr;
  bool timed_;
  std::unique_ptr<Multiplier> multiplier_;
  TaskMemory tasks_;
  absl::Status status_;
  std::vector<OwnedEvent> events_;
  size_t events_used_ = 0;
  // When the last event was recorded, unless work has been queued since.
  std::optional<std::chrono::steady_clock::time_point> recorded_at_;
  // Indices into `events_`. A launch's second event follows its first.
  std::vector<size_t> marks_;
  std::vector<std::tuple<Kernel, Work, size_t>> launches_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Stream>> NewStream(int device, Priority priority) {
  ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(device), "selecting the GPU"));
  ABSL_ASSIGN_OR_RETURN(auto multiplier, Multiplier::Create());
  cudaStream_t stream = nullptr;
  ABSL_RETURN_IF_ERROR(Check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking,
                                                          priority == Priority::kUrgent ? -1 : 0),
                             "making a stream"));
  return std::make_unique<CudaStream>(device, std::move(multiplier), OwnedStream(stream));
}

absl::StatusOr<std::unique_ptr<BorrowedStream>> NewBorrowedStream(int device) {
  const DeviceGuard guard;
  ABSL_RETURN_IF_ERROR(Check(cudaSetDevice(device), "selecting the GPU"));
  ABSL_ASSIGN_OR_RETURN(auto multiplier, Multiplier::Create());
  return std::make_unique<CudaStream>(device, std::move(multiplier));
}

}  // namespace fp8d::cuda
