#ifndef FP8D_SERVER_SESSIONS_SESSION_HEALTH_H_
#define FP8D_SERVER_SESSIONS_SESSION_HEALTH_H_

#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/strings/str_cat.h"
#include "core/health.h"

namespace fp8d {

// The health of a session's operands: of all those of its layers, and of its trainer's worst. It is
// not stored, and no part of an export.
class SessionHealth {
 public:
  void Add(const OperandHealth& found) { own_[found.slot].Add(found.health); }
  void ForgetLayer(std::string_view name) {
    for (const char* operand : {"/input", "/weight", "/grad_output"}) {
      own_.erase(absl::StrCat(name, operand));
    }
  }
  // They replace its earlier ones.
  void SetTrainers(std::vector<OperandHealth> worst) { trainers_ = std::move(worst); }

  std::vector<OperandHealth> Worst(size_t count) const {
    std::vector<OperandHealth> all;
    for (const auto& [slot, health] : own_) all.push_back({slot, health});
    for (const OperandHealth& operand : trainers_) {
      if (!own_.contains(operand.slot)) all.push_back(operand);
    }
    KeepWorst(all, count);
    return all;
  }

 private:
  absl::flat_hash_map<std::string, Health> own_;
  std::vector<OperandHealth> trainers_;
};

}  // namespace fp8d

#endif  // FP8D_SERVER_SESSIONS_SESSION_HEALTH_H_
