#ifndef FP8D_SERVER_SESSIONS_SESSION_H_
#define FP8D_SERVER_SESSIONS_SESSION_H_

#include <atomic>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "core/scaling_state.h"
#include "server/base/random_id.h"
#include "server/memory/buffer.h"
#include "server/memory/region.h"
#include "server/sessions/layer.h"
#include "server/sessions/replies.h"
#include "server/sessions/scaling_budget.h"
#include "server/sessions/session_health.h"
#include "server/store/store.h"

namespace fp8d {

template <typename T>
using Named = absl::flat_hash_map<std::string, std::shared_ptr<T>>;

// A call's changes to a Named<T>, which later operations of the call see and which take effect
// only in Commit(). Everything that Find() returned lives as long as this does.
template <typename T>
class Edits {
 public:
  explicit Edits(Named<T>& items) : items_(items), size_(items.size()) {}

  std::shared_ptr<T> Find(std::string_view name) const {
    if (const auto edit = edits_.find(name); edit != edits_.end()) return edit->second;
    const auto item = items_.find(name);
    return item == items_.end() ? nullptr : item->second;
  }

  // Null erases.
  void Set(std::string_view name, std::shared_ptr<T> item) {
    std::shared_ptr<T> old = Find(name);
    size_ = size_ + (item != nullptr) - (old != nullptr);
    replaced_.push_back(std::move(old));
    edits_[name] = std::move(item);
  }

  // It may hold names twice, and names that have been erased.
  std::vector<std::string> Names() const {
    std::vector<std::string> names;
    for (const Named<T>* map : {&std::as_const(items_), &edits_}) {
      for (const auto& [name, item] : *map) names.push_back(name);
    }
    return names;
  }

  size_t size() const { return size_; }
  // Null for what is erased.
  const Named<T>& changes() const { return edits_; }

  void Commit() {
    for (auto& [name, item] : edits_) {
      if (item == nullptr) {
        items_.erase(name);
      } else {
        items_[name] = item;
      }
    }
  }

 private:
  Named<T>& items_;
  Named<T> edits_;
  std::vector<std::shared_ptr<T>> replaced_;
  size_t size_;
};

// What a client keeps on the server. Its calls run one at a time and are its only writers: they
// read without the mutex and commit under it. All other readers hold the mutex.
struct Session {
  // `session_store` is null if sessions are not stored.
  Session(const SessionHead& head, size_t device_index, const Snapshot& snapshot,
          LayerRecords layer_records, ScalingCharge scaling_charge, Store* session_store)
      : id(head.id),
        owner(head.owner),
        label(head.label),
        generation(head.generation),
        device(device_index),
        store(session_store),
        charge(std::move(scaling_charge)),
        scaling(snapshot),
        records(std::move(layer_records)) {}

  // For readers other than the session's calls.
  absl::StatusOr<std::shared_ptr<Buffer>> FindBuffer(std::string_view buffer_id) {
    const absl::MutexLock lock(mutex);
    const auto found = buffers.find(buffer_id);
    if (found == buffers.end()) return NoSuchBuffer(buffer_id);
    return found->second;
  }

  const std::string id;
  const std::string owner;
  const std::string label;
  const uint32_t generation;
  const size_t device;
  Store* const store;
  const Account account = std::make_shared<Account::element_type>(0);
  Replies replies;
  // For `scaling` and `records`.
  ScalingCharge charge;
  // As in fp8d.v1.Session. It cannot change while the session is held.
  std::atomic<uint64_t> epoch = RandomNumber();
  std::atomic<bool> has_expired = false;

  absl::Mutex mutex;
  ScalingState scaling;
  // As in StoredSession.
  int64_t position = 0;
  uint64_t journal_bytes = 0;
  // One for each layer. A record without a layer is that of a lost one.
  LayerRecords records;
  Named<const Layer> layers;
  Named<const Handle> handles;
  Named<Buffer> buffers;
  SessionHealth health;
  // As the store was last told.
  SessionMarks marks;
  // When this process last exported it for a move.
  absl::Duration move_began = -absl::InfiniteDuration();

  // For the Drain, which holds the mutex. The counts are of calls that are queued or running.
  int calls = 0;
  int transfers = 0;
  absl::Duration last_call = -absl::InfiniteDuration();
  // The step that the last call was to commit, if any.
  std::optional<uint64_t> stepping_from;
  bool movable = false;
  bool paused = false;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_SESSION_H_
