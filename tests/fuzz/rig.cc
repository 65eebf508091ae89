#include "tests/fuzz/rig.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/synchronization/notification.h"
#include "absl/time/clock.h"
#include "client/cli/text/text.h"
#include "google/protobuf/io/zero_copy_stream_impl_lite.h"
#include "kernels/cpu/backend.h"
#include "server/messages/validate.h"
#include "server/rpc/screen.h"

namespace fp8d::fuzz {
namespace {

class DirtyBackend final : public Backend {
 public:
  DirtyBackend(bool staged, uint8_t garbage) : staged_(staged), garbage_(garbage) {}

  bool is_host() const override { return !staged_; }
  absl::StatusOr<void*> Allocate(MemorySpace space, size_t bytes) override {
    absl::StatusOr<void*> memory = cpu_->Allocate(space, bytes);
    if (memory.ok()) std::memset(*memory, garbage_, bytes);
    return memory;
  }
  absl::StatusOr<std::shared_ptr<const SharedMemory>> Share(MemorySpace space,
                                                            size_t bytes) override {
    if (space == MemorySpace::kDevice) return absl::FailedPreconditionError("there is no GPU");
    return cpu_->Share(space, bytes);
  }

  std::string name() const override { return cpu_->name(); }
  std::string description() const override { return ""; }
  std::string uuid() const override { return ""; }
  size_t memory_bytes() const override { return cpu_->memory_bytes(); }
  void Free(MemorySpace space, void* memory) override { cpu_->Free(space, memory); }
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
  absl::StatusOr<std::unique_ptr<Stream>> NewStream(Priority priority) override {
    return cpu_->NewStream(priority);
  }

 private:
  const bool staged_;
  const uint8_t garbage_;
  const std::unique_ptr<Backend> cpu_ = cpu::NewBackend({.threads = 1});
};

constexpr Limits kSmallLimits{.max_message_bytes = 256 << 10,
                              .max_call_tensors = 16,
                              .max_call_operations = 8,
                              .max_rank = 4,
                              .max_name_bytes = 256,
                              .max_history_len = 64,
                              .max_slots = 12,
                              .max_session_bytes = 512 << 10,
                              .max_session_objects = 8,
                              .max_device_bytes = 4 << 20,
                              .max_kept_bytes = 16 << 10,
                              .max_shared_buffers = 2};

}  // namespace

Rig::Rig(bool staged, uint8_t garbage) {
  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(
      Device::Create(std::make_shared<DirtyBackend>(staged, garbage), kSmallLimits).value());
  device_ = devices.front().get();
  dispatcher_ =
      std::make_unique<Dispatcher>(std::move(devices), kSmallLimits, metrics_,
                                   [](const absl::Status& failure) { CHECK_OK(failure); });
}

absl::Status Rig::Screen(const google::protobuf::Message& request) const {
  const std::string wire = request.SerializeAsString();
  const int size = static_cast<int>(wire.size());
  // In small pieces, as from a network.
  google::protobuf::io::ArrayInputStream bytes(wire.data(), size, 61);
  return rpc::Screen(bytes, size, *request.GetDescriptor(), limits());
}

absl::StatusOr<Outcome> Rig::Submit(Call call) {
  // ASan sees a block as freed only once it has left the pool.
  device_->Trim(absl::ZeroDuration());
  absl::StatusOr<Outcome> result;
  absl::Notification done;
  dispatcher_->Submit(std::move(call), [&](const absl::StatusOr<Outcome>& outcome) {
    result = outcome;
    done.Notify();
  });
  done.WaitForNotification();
  return result;
}

absl::StatusOr<SessionSummary> Rig::Import(const v1::SessionState& state) {
  ABSL_RETURN_IF_ERROR(Screen(state));
  const absl::StatusOr<Snapshot> snapshot = rpc::Decode(state);
  return snapshot.ok() ? sessions().Open(*snapshot, {}) : snapshot.status();
}

v1::SessionState Rig::Export(const std::string& id) {
  const Snapshot snapshot = sessions().Export(id).value().state;
  CHECK_OK(Validate(snapshot, limits()));
  v1::SessionState state;
  rpc::Encode(snapshot, state);
  return state;
}

void Rig::Close(const std::string& id) {
  CHECK_OK(sessions().Delete(id));
  sessions().Sweep();
  const auto held = [this] {
    const DeviceStatus left = device_->status();
    return left.memory.used + left.pinned.used + left.shared.used;
  };
  // The dispatcher's housekeeper may have the session for a moment.
  for (int i = 0; i < 20'000 && held() > 0; ++i) absl::SleepFor(absl::Milliseconds(1));
  CHECK_EQ(held(), 0U);
}

void CheckIsRefusal(const absl::Status& status) {
  CHECK(absl::IsInvalidArgument(status) || absl::IsNotFound(status) ||
        absl::IsAlreadyExists(status) || absl::IsAborted(status) ||
        absl::IsFailedPrecondition(status) || absl::IsResourceExhausted(status))
      << status;
  const std::string_view message = status.message();
  CHECK(!message.empty() && cli::IsUtf8(message)) << status;
  CHECK(std::ranges::none_of(message, absl::ascii_iscntrl)) << status;
  // The message travels in a trailer, with up to three bytes for each. Past 8 KiB, gRPC may drop
  // it.
  CHECK_LT(message.size(), 2500U) << status;
}

}  // namespace fp8d::fuzz
