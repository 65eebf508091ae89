#include "server/scheduling/scheduler.h"

#include <cmath>
#include <limits>
#include <utility>

#include "absl/functional/overload.h"
#include "server/base/errors.h"
#include "server/base/limits.h"

namespace fp8d {
namespace {

// What gRPC and the dispatcher hold for a call besides its request. It bounds the number of tiny
// calls.
constexpr uint64_t kTaskOverheadBytes = 16 << 10;
// A small call has at most this many elements, counting kTensorElements more for each tensor.
constexpr double kSmallElements = 1 << 20;
constexpr double kTensorElements = 1 << 14;
constexpr size_t kMaxBatch = 32;
// Of a batch's requests. Copying more takes longer than sharing a launch saves.
constexpr uint64_t kMaxBatchBytes = 2 << 20;

// The tensor has not been validated, so this counts in floating point.
double Cost(const Tensor& tensor) {
  double elements = 1;
  double span = 0;
  for (size_t i = 0; i < tensor.shape.size(); ++i) {
    const double size = std::abs(static_cast<double>(tensor.shape[i]));
    elements *= size;
    if (i < tensor.strides.size()) span += size * std::abs(static_cast<double>(tensor.strides[i]));
  }
  return std::fmax(elements, span) + kTensorElements;
}

template <typename Items, typename Projection = std::identity>
double Cost(const Items& items, Projection tensor_of = {}) {
  double total = 0;
  for (const auto& item : items) total += Cost(std::invoke(tensor_of, item));
  return total;
}

uint64_t BytesOf(const Task& task) { return task.call.bytes + kTaskOverheadBytes; }

bool IsOrdered(const Task& task) {
  return task.session != nullptr && task.call_class != CallClass::kChunk;
}

}  // namespace

CallClass Classify(const Call& call, const Session* session) {
  if (call.chunk) return CallClass::kChunk;
  if (call.operations.size() == 1 &&
      (std::holds_alternative<op::CreateBuffer>(call.operations[0]) ||
       std::holds_alternative<op::DeleteBuffer>(call.operations[0]))) {
    return CallClass::kWaiting;
  }
  const auto weight = absl::Overload{
      [](const op::Quantize& op) { return Cost(op.items, &QuantizeItem::input); },
      [](const op::Dequantize& op) { return Cost(op.items, &DequantizeItem::data); },
      [](const op::ComputeScales& op) { return Cost(op.tensors); },
      [](const op::Observe& op) { return 256.0 * static_cast<double>(op.observations.size()); },
      [](const op::Report& op) { return 16.0 * static_cast<double>(op.report.kernels.size()); },
      [](const op::Step&) { return 0.0; },
      [](const auto&) { return std::numeric_limits<double>::infinity(); }};
  double total = 0;
  for (const Operation& operation : call.operations) total += std::visit(weight, operation);
  if (total > kSmallElements + kTensorElements) return CallClass::kLarge;
  const bool syncs = session != nullptr && session->store != nullptr && call.ends_step();
  return syncs ? CallClass::kWaiting : CallClass::kSmall;
}

void Scheduler::Turns::Push(Task task) {
  std::deque<Task>& queue = queues_[task.call.client];
  if (queue.empty()) order_.push_back(task.call.client);
  queue.push_back(std::move(task));
}

Task Scheduler::Turns::Pop() {
  const auto queue = queues_.find(order_.front());
  order_.pop_front();
  Task task = std::move(queue->second.front());
  queue->second.pop_front();
  if (queue->second.empty()) {
    queues_.erase(queue);
  } else {
    order_.push_back(queue->first);
  }
  return task;
}

Scheduler::Scheduler(const Device& device, uint64_t max_bytes, Runner runner)
    : max_bytes_(max_bytes), runner_(std::move(runner)) {
  const absl::MutexLock lock(mutex_);
  for (const CallClass call_class : kCallClasses) {
    for (size_t lane = 0; lane < device.lane_count(call_class); ++lane) {
      ClassOf(call_class).idle_lanes.push_back(lane);
      threads_.emplace_back([this, call_class] { Work(call_class); });
    }
  }
}

Scheduler::~Scheduler() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

uint64_t Scheduler::queued_bytes() const {
  const absl::MutexLock lock(mutex_);
  return bytes_;
}

// An empty queue takes a call of any size. One client's further calls may fill only half of it.
absl::Status Scheduler::Admit(const Task& task) {
  const uint64_t bytes = BytesOf(task);
  if (bytes_ > 0) {
    ABSL_RETURN_IF_ERROR(Busy(CheckLimit("the server is busy, so try again later; queued bytes",
                                         bytes_ + bytes, max_bytes_, "max_queued_bytes")));
  }
  uint64_t& own = client_bytes_[task.call.client];
  if (own > 0) {
    ABSL_RETURN_IF_ERROR(
        Busy(CheckLimit("this client has half of the queue, so try again later; its queued bytes",
                        own + bytes, max_bytes_ / 2, "max_queued_bytes")));
  }
  own += bytes;
  bytes_ += bytes;
  return absl::OkStatus();
}

void Scheduler::Release(const Task& task) {
  bytes_ -= BytesOf(task);
  const auto own = client_bytes_.find(task.call.client);
  own->second -= BytesOf(task);
  if (own->second == 0) client_bytes_.erase(own);
  if (!IsOrdered(task)) return;
  const auto behind = behind_.find(task.session.get());
  if (behind->second.empty()) return behind_.erase(behind);
  Task& next = behind->second.front();
  Turns& ready = ClassOf(next.call_class).ready;
  ready.Push(std::move(next));
  behind->second.pop_front();
}

void Scheduler::Submit(Task task) {
  mutex_.lock();
  if (const absl::Status refusal = Admit(task); !refusal.ok()) {
    mutex_.unlock();
    return std::move(task.done)(refusal);
  }
  if (IsOrdered(task)) {
    if (const auto [behind, first] = behind_.try_emplace(task.session.get()); !first) {
      behind->second.push_back(std::move(task));
      return mutex_.unlock();
    }
  }
  const CallClass call_class = task.call_class;
  Class& own = ClassOf(call_class);
  const bool here = own.ready.empty() && !own.idle_lanes.empty();
  own.ready.Push(std::move(task));
  here ? RunNext(call_class) : mutex_.unlock();
}

void Scheduler::RunNext(CallClass call_class) {
  Class& own = ClassOf(call_class);
  const size_t lane = own.idle_lanes.back();
  own.idle_lanes.pop_back();
  const bool together = call_class == CallClass::kSmall || call_class == CallClass::kWaiting;
  const size_t most = together ? kMaxBatch : 1;
  std::vector<Task> tasks;
  for (uint64_t bytes = 0; tasks.size() < most && bytes < kMaxBatchBytes && !own.ready.empty();) {
    bytes += tasks.emplace_back(own.ready.Pop()).call.bytes;
  }
  mutex_.unlock();

  runner_(tasks, lane);
  for (const Task& task : tasks) {
    if (task.outcome.ok() && task.call.on_response) task.call.on_response(task.outcome->bytes_out);
  }
  {
    // Before the replies, so that a client's next call finds its session and this lane free.
    const absl::MutexLock lock(mutex_);
    for (const Task& task : tasks) Release(task);
    own.idle_lanes.push_back(lane);
  }
  for (Task& task : tasks) {
    task.ticket = nullptr;
    task.session = nullptr;
    std::move(task.done)(task.outcome);
  }
}

void Scheduler::Work(CallClass call_class) {
  const auto finished = [this] { return stopping_ && bytes_ == 0; };
  const auto ready = [&] {
    const Class& own = ClassOf(call_class);
    return (!own.ready.empty() && !own.idle_lanes.empty()) || finished();
  };
  while (true) {
    mutex_.LockWhen(absl::Condition(&ready));
    if (finished()) return mutex_.unlock();
    RunNext(call_class);
  }
}

}  // namespace fp8d
