#include "server/scheduling/device.h"

#include <set>

#include "absl/log/log.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "kernels/cpu/backend.h"
#include "kernels/cuda/backend.h"
#include "server/base/errors.h"
#include "server/scheduling/warm_up.h"

namespace fp8d {

absl::StatusOr<std::vector<std::shared_ptr<Backend>>> OpenBackends(std::string_view spec,
                                                                   int cpu_threads) {
  using Backends = std::vector<std::shared_ptr<Backend>>;
  if (spec == "auto") {
    absl::StatusOr<std::unique_ptr<Backend>> gpu = cuda::NewBackend(0);
    if (gpu.ok()) return Backends{*std::move(gpu)};
    if (!absl::IsNotFound(gpu.status())) {
      return In(gpu.status(), "cuda:0 cannot be used (--device=cpu runs without it)");
    }
    LOG(INFO) << "using the CPU: " << gpu.status().message();
  }
  if (spec == "auto" || spec == "cpu") return Backends{cpu::NewBackend({.threads = cpu_threads})};

  absl::Status malformed =
      Invalid("--device is ", Quote(spec), ", but must be auto, cpu or cuda:N[,N...]");
  if (spec == "cuda") spec = "cuda:0";
  if (!spec.starts_with("cuda:")) return malformed;
  Backends backends;
  std::set<int> seen;
  for (const std::string_view part : absl::StrSplit(spec, ',')) {
    int index = 0;
    if (!absl::SimpleAtoi(absl::StripPrefix(part, "cuda:"), &index) || index < 0 ||
        !seen.insert(index).second) {
      return malformed;
    }
    ABSL_ASSIGN_OR_RETURN(backends.emplace_back(), cuda::NewBackend(index),
                          In(_, absl::StrCat("cuda:", index)));
  }
  return backends;
}

absl::StatusOr<std::unique_ptr<Device>> Device::Create(const std::shared_ptr<Backend>& backend,
                                                       const Limits& limits) {
  auto device = std::make_unique<Device>();
  device->backend_ = backend;
  const bool host = backend->is_host();
  const size_t share = backend->memory_bytes() / 10 * (host ? 5 : 9);
  device->memory_ = std::make_shared<MemoryPool>(
      backend, MemorySpace::kDevice, limits.max_device_bytes > 0 ? limits.max_device_bytes : share,
      "max_device_bytes");
  device->staging_ = std::make_shared<MemoryPool>(backend, MemorySpace::kStaging,
                                                  limits.max_pinned_bytes, "max_pinned_bytes");
  device->shared_ = std::make_unique<SharedPool>(backend, device->memory_, limits);
  for (const CallClass call_class : {CallClass::kLarge, CallClass::kSmall, CallClass::kWaiting}) {
    const bool large = call_class == CallClass::kLarge;
    const Priority priority = large ? Priority::kNormal : Priority::kUrgent;
    auto& streams = device->streams_[static_cast<size_t>(call_class)];
    while (streams.size() < device->lane_count(call_class)) {
      ABSL_ASSIGN_OR_RETURN(streams.emplace_back(), backend->NewStream(priority));
      ABSL_RETURN_IF_ERROR(WarmUp({device->resources(), *streams.back()}, /*runs_layers=*/large));
    }
  }
  return device;
}

size_t Device::lane_count(CallClass call_class) const {
  const bool gpu = !backend_->is_host();
  switch (call_class) {
    // With two, one's copies overlap another's kernels. The CPU's kernels use every core already.
    case CallClass::kLarge:
      return gpu ? 2 : 1;
    // One thread cannot copy many clients' tensors into pinned memory, and send their results.
    case CallClass::kSmall:
      return gpu ? 4 : 1;
    case CallClass::kWaiting:
      return 1;
    // Enough threads to copy chunks faster than gRPC delivers them.
    case CallClass::kChunk:
      return 4;
  }
  return 0;
}

void Device::Trim(absl::Duration idle) const {
  memory_->Trim(idle);
  staging_->Trim(idle);
}

DeviceStatus Device::status() const {
  return {backend_->name(), backend_->description(), backend_->uuid(),
          memory_->use(),   staging_->use(),         shared_->host_use()};
}

}  // namespace fp8d
