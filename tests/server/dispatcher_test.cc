#include "server/scheduling/dispatcher.h"

#include <gmock/gmock.h>

#include <future>

#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"

namespace fp8d {
namespace {

// The CPU back end, counting its allocations and batches of casts, with streams that can be made to
// fail or to wait.
class FaultyBackend final : public Backend {
 public:
  std::atomic<int> allocations = 0;
  std::atomic<int> batches = 0;
  std::function<absl::Status()> on_finish = absl::OkStatus;

  std::string name() const override { return "faulty"; }
  std::string description() const override { return ""; }
  std::string uuid() const override { return ""; }
  size_t memory_bytes() const override { return 1 << 30; }
  // So that the dispatcher stages its copies, as it does for a GPU.
  bool is_host() const override { return false; }
  absl::StatusOr<void*> Allocate(MemorySpace space, size_t bytes) override {
    ++allocations;
    return cpu_->Allocate(space, bytes);
  }
  void Free(MemorySpace space, void* memory) override { cpu_->Free(space, memory); }
  absl::StatusOr<std::shared_ptr<const SharedMemory>> Share(MemorySpace space,
                                                            size_t bytes) override {
    return cpu_->Share(space, bytes);
  }
  absl::Status Copy(void* to, const void* from, size_t bytes) override {
    return cpu_->Copy(to, from, bytes);
  }
  size_t ScratchBytes(int64_t rows, int64_t cols, Group group) const override {
    return cpu_->ScratchBytes(rows, cols, group);
  }
  size_t ProductWorkspaceBytes() const override { return 0; }
  absl::StatusOr<std::unique_ptr<BorrowedStream>> NewBorrowedStream() override {
    return cpu_->NewBorrowedStream();
  }
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Priority) override {
    return std::make_unique<FaultyStream>(*this);
  }

 private:
  class FaultyStream final : public Stream {
   public:
    explicit FaultyStream(FaultyBackend& backend)
        : backend_(backend), cpu_(backend.cpu_->NewStream(Priority::kNormal).value()) {}
    void Copy(void* to, const void* from, size_t bytes) override { cpu_->Copy(to, from, bytes); }
    void Zero(void* device, size_t bytes) override { cpu_->Zero(device, bytes); }
    void Cast(std::span<const CastJob> jobs) override {
      ++backend_.batches;
      cpu_->Cast(jobs);
    }
    void Convert(std::span<const ConvertJob> jobs) override { cpu_->Convert(jobs); }
    void Repack(const RepackJob& job) override { cpu_->Repack(job); }
    void Matmul(const MatmulJob& job) override { cpu_->Matmul(job); }
    void Grouped(const GroupedJob& job) override { cpu_->Grouped(job); }
    void Mark() override { cpu_->Mark(); }
    absl::StatusOr<Timeline> Finish() override {
      absl::StatusOr<Timeline> timeline = cpu_->Finish();
      ABSL_RETURN_IF_ERROR(backend_.on_finish());
      return timeline;
    }

   private:
    FaultyBackend& backend_;
    std::unique_ptr<Stream> cpu_;
  };

  std::unique_ptr<Backend> cpu_ = cpu::NewBackend({.threads = 1});
};

class DispatcherTest : public testing::Test {
 protected:
  void Start(size_t device_count = 1) {
    std::vector<std::unique_ptr<Device>> devices(device_count);
    for (auto& device : devices) device = Device::Create(backend, limits).value();
    dispatcher.emplace(std::move(devices), limits, metrics,
                       [this](const absl::Status&) { ++failures; });
    session = Open();
  }

  // A delayed cast and a Step.
  Call TrainingCall(uint64_t step) const {
    const Tensor ones{DType::kBf16, {4096}, {}, absl::Cord(std::string(8192, '\x3F'))};
    return {session, step, {op::Quantize{{{.input = ones, .scaling = Delayed{"x"}}}}, op::Step{}}};
  }

  std::future<absl::Status> Submit(Call call) {
    std::promise<absl::Status> done;
    std::future<absl::Status> status = done.get_future();
    dispatcher->Submit(std::move(call),
                       [done = std::move(done)](const absl::StatusOr<Outcome>& outcome) mutable {
                         done.set_value(outcome.status());
                       });
    return status;
  }

  std::string Open() { return dispatcher->sessions().Open({}, {}).value().id; }

  Outcome Run(Call call) {
    std::promise<absl::StatusOr<Outcome>> done;
    dispatcher->Submit(std::move(call),
                       [&](const absl::StatusOr<Outcome>& outcome) { done.set_value(outcome); });
    return done.get_future().get().value();
  }

  // Keeps a lane busy with `call` until it is told to go on.
  std::future<absl::Status> Occupy(Call call, absl::Notification& until) {
    const auto started = std::make_shared<absl::Notification>();
    call.check_turn = [&until, started] {
      started->Notify();
      until.WaitForNotification();
      return absl::OkStatus();
    };
    auto status = std::async(std::launch::async, [this, call] { return Submit(call).get(); });
    started->WaitForNotification();
    return status;
  }

  static Call LargeCall(const std::string& client) {
    const Tensor ones{DType::kBf16, {1 << 21}, {}, absl::Cord(std::string(1 << 22, '\x3F'))};
    return {.operations = {op::Quantize{{{.input = ones}}}}, .client = client};
  }

  Snapshot State() { return dispatcher->sessions().Export(session).value().state; }

  Limits limits;
  std::shared_ptr<FaultyBackend> backend = std::make_shared<FaultyBackend>();
  Metrics metrics{"test", {"first", "second"}};
  std::atomic<int> failures = 0;
  absl::Notification release;
  std::optional<Dispatcher> dispatcher;
  std::string session;
};

TEST_F(DispatcherTest, ASessionsCallsRunInOrderAndWarmOnesAllocateNothing) {
  Start();
  ASSERT_EQ(Submit(TrainingCall(0)).get(), absl::OkStatus());
  const int warm = backend->allocations;
  std::vector<std::future<absl::Status>> calls;
  for (uint64_t step = 1; step <= 200; ++step) calls.push_back(Submit(TrainingCall(step)));
  for (auto& call : calls) EXPECT_EQ(call.get(), absl::OkStatus());
  EXPECT_EQ(State().step, 201);
  EXPECT_EQ(backend->allocations, warm);
}

TEST_F(DispatcherTest, AnErrorAfterTheLaunchChangesNoState) {
  Start();
  backend->on_finish = [] { return absl::InternalError("a launch was refused"); };
  EXPECT_TRUE(absl::IsInternal(Submit(TrainingCall(0)).get()));
  EXPECT_THAT(State().slots, testing::IsEmpty());
  backend->on_finish = absl::OkStatus;
  EXPECT_EQ(Submit(TrainingCall(0)).get(), absl::OkStatus());
  EXPECT_EQ(failures, 0);
}

TEST_F(DispatcherTest, AFailedDeviceIsReportedOnceAndTakesNoMoreWork) {
  Start();
  backend->on_finish = [] { return absl::UnavailableError("an illegal address"); };
  EXPECT_TRUE(absl::IsUnavailable(Submit(TrainingCall(0)).get()));
  backend->on_finish = absl::OkStatus;
  EXPECT_TRUE(absl::IsUnavailable(Submit(TrainingCall(0)).get()));
  EXPECT_EQ(failures, 1);
  EXPECT_EQ(State().step, 0);
}

TEST_F(DispatcherTest, AFullQueueRefusesAtOnceAndAnAbandonedCallIsDropped) {
  limits.max_queued_bytes = 1 << 20;
  Start();
  auto first = Occupy(TrainingCall(0), release);
  Call abandoned = TrainingCall(1);
  abandoned.check_turn = [] { return absl::CancelledError(); };
  auto second = Submit(abandoned);
  Call large = TrainingCall(1);
  large.bytes = 1 << 20;
  EXPECT_THAT(Submit(large).get().message(), testing::HasSubstr("--max_queued_bytes"));
  release.Notify();
  EXPECT_EQ(first.get(), absl::OkStatus());
  EXPECT_TRUE(absl::IsCancelled(second.get()));
  EXPECT_EQ(State().step, 1);
}

TEST_F(DispatcherTest, OneClientCannotFillTheQueue) {
  limits.max_queued_bytes = 1 << 20;
  Start();
  Call call = TrainingCall(0);
  call.bytes = 300 << 10;
  auto first = Occupy(call, release);
  EXPECT_THAT(Submit(call).get().message(), testing::HasSubstr("half of the queue"));
  call.session_id = call.client = Open();
  auto other = Submit(call);
  release.Notify();
  EXPECT_EQ(first.get(), absl::OkStatus());
  EXPECT_EQ(other.get(), absl::OkStatus());
}

TEST_F(DispatcherTest, SmallCallsThatWaitTogetherShareALaunchAndFailAlone) {
  Start();
  absl::Notification other_lanes;
  std::vector<std::future<absl::Status>> others(3);
  for (auto& other : others) other = Occupy({.operations = {op::ComputeScales{}}}, other_lanes);
  auto first = Occupy(TrainingCall(0), release);
  std::vector<std::string> sessions;
  std::vector<std::future<absl::Status>> calls;
  for (int i = 0; i < 10; ++i) {
    Call call = TrainingCall(i == 3 ? 7 : 0);
    call.session_id = call.client = sessions.emplace_back(Open());
    std::get<op::Quantize>(call.operations[0]).items[0].input = {
        DType::kBf16, {1}, {}, absl::Cord(std::string{'\0', static_cast<char>(0x40 + i)})};
    calls.push_back(Submit(call));
  }
  backend->batches = 0;
  release.Notify();
  EXPECT_EQ(first.get(), absl::OkStatus());
  for (int i = 0; i < 10; ++i) {
    EXPECT_EQ(calls[i].get().code(), i == 3 ? absl::StatusCode::kAborted : absl::StatusCode::kOk);
    const Snapshot state = dispatcher->sessions().Export(sessions[i]).value().state;
    EXPECT_EQ(state.slots.size(), i == 3 ? 0 : 1);
    if (!state.slots.empty()) {
      EXPECT_THAT(state.slots[0].history, testing::ElementsAre(2 << (2 * i)));
    }
  }
  EXPECT_EQ(backend->batches, 2);
  other_lanes.Notify();
}

TEST_F(DispatcherTest, LargeCallsTakeTurnsByClientAndHoldUpNoSmallOne) {
  Start();
  absl::Notification second_lane;
  auto first = Occupy(LargeCall("greedy"), release);
  auto second = Occupy(LargeCall("greedy"), second_lane);
  std::vector<std::string> order;
  std::vector<std::future<absl::Status>> calls;
  for (const char* client : {"greedy", "greedy", "greedy", "modest"}) {
    Call call = LargeCall(client);
    call.check_turn = [&order, client] {
      order.emplace_back(client);
      return absl::OkStatus();
    };
    calls.push_back(Submit(call));
  }
  EXPECT_EQ(Submit(TrainingCall(0)).get(), absl::OkStatus());
  release.Notify();
  for (auto& call : calls) EXPECT_EQ(call.get(), absl::OkStatus());
  second_lane.Notify();
  EXPECT_THAT(order, testing::ElementsAre("greedy", "modest", "greedy", "greedy"));
  EXPECT_EQ(first.get(), absl::OkStatus());
  EXPECT_EQ(second.get(), absl::OkStatus());
}

TEST_F(DispatcherTest, ABufferOutlivesItsSessionWhileACallUsesIt) {
  Start();
  const std::string id =
      std::get<op::CreateBuffer::Result>(
          Run({session, 0, {op::CreateBuffer{1 << 16, BufferKind::kSharedHost}}}).results[0])
          .id;
  const Tensor input{DType::kFp32, {1024}, {}, BufferRange{id}};
  auto call = Occupy(
      {session, 0, {op::Quantize{{{.input = input, .data_to = BufferRange{id, 4096}}}}}}, release);
  EXPECT_EQ(dispatcher->sessions().Delete(session), absl::OkStatus());
  EXPECT_EQ(dispatcher->gauges().devices[0].shared.used, 1 << 16);
  release.Notify();
  EXPECT_EQ(call.get(), absl::OkStatus());
  EXPECT_EQ(dispatcher->gauges().devices[0].shared.used, 0);
}

TEST_F(DispatcherTest, StagedHostBuffersCarryResultsFromOneOperationToTheNext) {
  Start();
  const std::string id =
      std::get<op::CreateBuffer::Result>(
          Run({session, 0, {op::CreateBuffer{4096, BufferKind::kSharedHost}}}).results[0])
          .id;
  const auto memory = dispatcher->sessions().Acquire(session).value()->FindBuffer(id).value();
  const std::span values(reinterpret_cast<float*>(memory->base), 1024);
  values[0] = 448;
  values[1] = -3;
  values[512] = 2;
  const auto at = [&](DType dtype, int64_t count, uint64_t offset) {
    return Tensor{dtype, {count}, {}, BufferRange{id, offset}};
  };
  Run({session,
       0,
       {op::Quantize{{{.input = at(DType::kFp32, 2, 0), .data_to = BufferRange{id, 1024}}}},
        op::Dequantize{{{.data = at(DType::kE4M3, 2, 1024),
                         .scale_inv = at(DType::kFp32, 1, 2048),
                         .output_to = BufferRange{id, 16}}}}}});
  EXPECT_THAT(values.first(7), testing::ElementsAre(448, -3, 0, 0, 896, -6, 0));
}

TEST_F(DispatcherTest, StagedHostBuffersLastThroughEveryPartOfABlock) {
  Start();
  const std::string id =
      std::get<op::CreateBuffer::Result>(
          Run({session, 0, {op::CreateBuffer{4096, BufferKind::kSharedHost}}}).results[0])
          .id;
  const auto memory = dispatcher->sessions().Acquire(session).value()->FindBuffer(id).value();
  const std::span values(reinterpret_cast<float*>(memory->base), 1024);
  for (int i = 0; i < 256; ++i) values[i] = static_cast<float>(i % 7 - 3);
  const Tensor in_buffer{DType::kFp32, {16, 16}, {}, BufferRange{id}};
  const Tensor in_message{
      DType::kFp32,
      {16, 16},
      {},
      absl::Cord(std::string_view(reinterpret_cast<const char*>(values.data()), 1024))};
  Run({session, 0, {op::CreateLayer{.name = "fc", .weight = in_message}}});
  const auto forward = [&](const Tensor& input) {
    // The last part reads the input again, after two products have used scratch memory.
    const op::Forward op{.input = input, .block = {{Norm{}}, {"fc"}, {"fc"}, {Norm{}, 0}}};
    const Outcome outcome = Run({session, 0, {op}});
    return std::string(
        std::get<absl::Cord>(std::get<op::Forward::Result>(outcome.results[0]).output.storage));
  };
  const std::string staged = forward(in_buffer);
  EXPECT_EQ(staged, forward(in_message));
}

TEST_F(DispatcherTest, SessionsSpreadOverTheDevices) {
  Start(2);
  const std::string other = Open();
  EXPECT_NE(dispatcher->sessions().Acquire(session).value()->device,
            dispatcher->sessions().Acquire(other).value()->device);
}

TEST(MemoryPool, StaysWithinItsLimitByFreeingWhatItCached) {
  const auto pool =
      std::make_shared<MemoryPool>(cpu::NewBackend(), MemorySpace::kDevice, 1 << 20, "limit");
  Allocation allocation = pool->Take(768 << 10).value();
  EXPECT_THAT(pool->Take(512 << 10).status().message(), testing::HasSubstr("--limit"));
  allocation = nullptr;
  EXPECT_EQ(pool->use().cached, 768 << 10);
  allocation = pool->Take(512 << 10).value();
  EXPECT_EQ(pool->use().used + pool->use().cached, 512 << 10);
}

// In a process of its own, since the error poisons the CUDA context.
TEST(CudaDeathTest, AStickyErrorIsReportedAsAFailedDevice) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto gpu = cuda::NewBackend(0);
  if (absl::IsNotFound(gpu.status())) GTEST_SKIP() << gpu.status().message();
  const auto read_null = [&] {
    const std::unique_ptr<Stream> stream = gpu.value()->NewStream(Priority::kNormal).value();
    auto* tally =
        static_cast<Tally*>(gpu.value()->Allocate(MemorySpace::kDevice, sizeof(Tally)).value());
    stream->Cast({{{.source = {.rows = 1, .cols = 64}, .target = {.tally = tally}}}});
    _exit(absl::IsUnavailable(stream->Finish().status()) ? 7 : 0);
  };
  EXPECT_EXIT(read_null(), testing::ExitedWithCode(7), "");
}

}  // namespace
}  // namespace fp8d
