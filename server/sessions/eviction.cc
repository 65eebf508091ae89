#include "server/sessions/eviction.h"

#include <algorithm>
#include <deque>
#include <map>

namespace fp8d {

std::vector<size_t> ChooseEvictions(std::span<const Footprint> oldest_first, uint64_t max_count,
                                    uint64_t max_bytes) {
  struct Owner {
    std::deque<size_t> sessions;
    uint64_t bytes = 0;
  };
  std::map<std::string_view, Owner> owners;
  std::vector<size_t> chosen;
  const auto left = [&] { return oldest_first.size() - chosen.size(); };
  uint64_t bytes = 0;
  for (size_t i = 0; i < oldest_first.size(); ++i) {
    const Footprint& session = oldest_first[i];
    if (session.bytes > 0) {
      owners[session.owner].sessions.push_back(i);
      owners[session.owner].bytes += session.bytes;
      bytes += session.bytes;
    } else if (left() > max_count) {
      chosen.push_back(i);
    }
  }
  while (!owners.empty()) {
    const bool too_many = left() > max_count;
    const bool is_last = owners.size() == 1 && owners.begin()->second.sessions.size() == 1;
    if (!too_many && (bytes <= max_bytes || is_last)) break;
    const auto most = std::ranges::max_element(owners, {}, [&](const auto& named) -> uint64_t {
      return too_many ? named.second.sessions.size() : named.second.bytes;
    });
    Owner& owner = most->second;
    chosen.push_back(owner.sessions.front());
    owner.sessions.pop_front();
    owner.bytes -= oldest_first[chosen.back()].bytes;
    bytes -= oldest_first[chosen.back()].bytes;
    if (owner.sessions.empty()) owners.erase(most);
  }
  return chosen;
}

}  // namespace fp8d
