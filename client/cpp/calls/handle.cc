#include <atomic>
#include <cstdint>
#include <memory>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/calls/chain.h"
#include "fp8d/pass.h"

namespace fp8d::client {

Handle::Handle() = default;

Handle::Handle(Handle&& other) noexcept = default;

Handle& Handle::operator=(Handle&& other) noexcept {
  if (this != &other) {
    Drop().IgnoreError();
    kept_ = std::move(other.kept_);
  }
  return *this;
}

Handle::~Handle() { Drop().IgnoreError(); }

absl::Status Handle::Drop() {
  const std::unique_ptr<const internal::KeptPass> kept = std::move(kept_);
  if (kept == nullptr) return absl::OkStatus();
  absl::Status status;
  if (kept->session->IsOn(*kept->channel)) {
    v1::DropHandlesRequest request;
    request.set_session_id(kept->session->id());
    request.add_handles(kept->name);
    status = kept->channel->CleanUp(&internal::Stub::DropHandles, request);
  }
  if (internal::IsDisplaced(status)) status = absl::OkStatus();
  // What was out of reach is left to RestartStep().
  if (!internal::IsOutage(status)) kept->session->recovery_state().RemoveHandles({kept->name});
  return status;
}

void internal::KeptPass::Forget(Handle& handle) {
  handle.kept_->session->recovery_state().RemoveHandles({handle.kept_->name});
  handle.kept_.reset();
}

Handle internal::KeptPass::NewHandle(const Chain& chain, const TensorType& input,
                                     const Routing* routing, const ServerBinding& binding) {
  static std::atomic<uint64_t> next = [] {
    std::random_device random;
    return std::uniform_int_distribution<uint64_t>()(random);
  }();
  KeptPass kept{chain.session, binding.channel(), chain.outline, input,
                absl::StrCat(absl::Hex(next++))};
  if (routing != nullptr) kept.router_weights = TensorType::Of(routing->router_weights);
  chain.session->recovery_state().AddHandle(kept.name);
  Handle handle;
  handle.kept_ = std::make_unique<const KeptPass>(std::move(kept));
  return handle;
}

}  // namespace fp8d::client
