#include <atomic>
#include <cstdint>
#include <memory>
#include <random>
#include <utility>

#include "absl/strings/str_cat.h"
#include "client/cpp/chain.h"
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
  const std::unique_ptr<const internal::Kept> kept = std::move(kept_);
  if (kept == nullptr) return absl::OkStatus();
  absl::Status status;
  if (kept->session->IsOn(*kept->connection)) {
    v1::DropHandlesRequest request;
    request.set_session_id(kept->session->id());
    request.add_handles(kept->name);
    status = kept->connection->CleanUp(&internal::Stub::DropHandles, request);
  }
  if (internal::IsDisplaced(status)) status = absl::OkStatus();
  // What was out of reach is left to RestartStep().
  if (!internal::IsOutage(status)) kept->session->ledger().RemoveHandles({kept->name});
  return status;
}

void internal::Kept::Forget(Handle& handle) {
  handle.kept_->session->ledger().RemoveHandles({handle.kept_->name});
  handle.kept_.reset();
}

Handle internal::Kept::NewHandle(const Chain& chain, const TensorType& input,
                                 const Routing* routing, const Origin& origin) {
  static std::atomic<uint64_t> next = [] {
    std::random_device random;
    return std::uniform_int_distribution<uint64_t>()(random);
  }();
  Kept kept{chain.session, origin.connection(), chain.outline, input,
            absl::StrCat(absl::Hex(next++))};
  if (routing != nullptr) kept.router_weights = TensorType::Of(routing->router_weights);
  chain.session->ledger().AddHandle(kept.name);
  Handle handle;
  handle.kept_ = std::make_unique<const Kept>(std::move(kept));
  return handle;
}

}  // namespace fp8d::client
