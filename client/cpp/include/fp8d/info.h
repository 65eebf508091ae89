// What a server reports about itself and its sessions. proto/fp8d/v1 describes every field.

#ifndef FP8D_INFO_H_
#define FP8D_INFO_H_

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/time/time.h"
#include "fp8d/tensor.h"

namespace fp8d::client {

struct DeviceInfo {
  std::string name;
  std::string description;
  uint64_t memory_limit_bytes = 0;
  uint64_t memory_used_bytes = 0;
  // A GPU's 16 bytes; empty for the CPU.
  std::string uuid;
};

// Each is set by the server's flag of the same name.
struct ServerLimits {
  uint64_t max_message_bytes = 0;
  uint64_t max_call_tensors = 0;
  uint64_t max_call_operations = 0;
  uint64_t max_rank = 0;
  uint64_t max_name_bytes = 0;
  uint64_t max_history_len = 0;
  uint64_t max_slots = 0;
  uint64_t max_sessions = 0;
  uint64_t max_session_bytes = 0;
  uint64_t max_session_objects = 0;
  uint64_t max_queued_bytes = 0;
  uint64_t max_unread_bytes = 0;
  uint64_t max_shared_buffers = 0;
  absl::Duration max_lease;
};

struct ServerInfo {
  std::string version;
  std::vector<DeviceInfo> devices;
  ServerLimits limits;
  uint64_t session_count = 0;
  // New at each start of the server.
  std::string instance_id;
  // It is stopping, and opens no sessions.
  bool draining = false;
  // Its sessions' scaling state outlasts a restart.
  bool stores_sessions = false;
};

// The entry of a history that sets the scale.
enum class AmaxAlgorithm { kMax = 1, kMostRecent };

// How a linear layer scales its operands.
enum class Recipe { kDelayed = 1, kTensorwise, kRowwise, kRowwiseWithGwHp, kBlockwise, kBf16 };

inline constexpr std::array kRecipes = {Recipe::kDelayed,   Recipe::kTensorwise,
                                        Recipe::kRowwise,   Recipe::kRowwiseWithGwHp,
                                        Recipe::kBlockwise, Recipe::kBf16};

// Where an operand's scale comes from, under Recipe::kDelayed and Recipe::kTensorwise.
enum class Scaling { kDelayed = 1, kDynamic };

// As in "most_recent" and "tensorwise".
std::string_view Name(AmaxAlgorithm algorithm);
std::string_view Name(Recipe recipe);
std::string_view Name(Scaling scaling);

// Changes to a recipe. What is absent is as the recipe says.
struct LayerOptions {
  std::optional<Scaling> input_scaling;
  std::optional<Scaling> weight_scaling;
  std::optional<Scaling> grad_output_scaling;
  // Fast accumulation in the products for Y, dX and dW.
  std::optional<bool> fast_output;
  std::optional<bool> fast_grad_input;
  std::optional<bool> fast_grad_weight;
  // As Delayed::guard, for each delayed operand. On unless this is false.
  std::optional<bool> guard;
};

// A session's delayed-scaling settings, fixed for its life.
struct ScalingOptions {
  int history_len = 16;
  // Delayed scales are multiplied by 2^-margin.
  int margin = 0;
  AmaxAlgorithm algorithm = AmaxAlgorithm::kMax;
  // The scale of a slot with no history. If absent, its casts are dynamic.
  std::optional<float> initial_scale;
};

// What a sample of an operand's rows showed.
struct CastQuality {
  // Infinite if no value was rounded.
  double sqnr_db = 0;
  double flushed_share = 0;
  float amax = 0;
};

// How well FP8 holds a layer's input, its weight or its output's gradient.
struct OperandHealth {
  std::string slot;
  uint64_t recasts = 0;
  uint64_t nonfinite = 0;
  // From its latest sample, if it has had one.
  std::optional<CastQuality> quality;
};

struct SessionInfo {
  std::string id;
  std::string label;
  ScalingOptions scaling;
  // The open step's number, counted from 0.
  uint64_t step = 0;
  absl::Duration lease;
  absl::Duration expires_in;
  std::string device;
  uint64_t slot_count = 0;
  uint64_t layer_count = 0;
  uint64_t handle_count = 0;
  uint64_t memory_bytes = 0;
  // The server runs no more of this session's calls, since it is draining or `moving` is set.
  bool paused = false;
  // It was exported for a move, so another server may have a newer copy.
  bool moving = false;
  // Its lease has run out, and only its scaling state is kept, for `expires_in`.
  bool expired = false;
  // Only in a listing, and if any operand has been sampled.
  std::optional<OperandHealth> worst;
};

struct SlotInfo {
  std::string name;
  Format format = Format::kE4M3;
  // The committed amaxes, oldest first.
  std::vector<float> history;
  // The largest amax recorded in the open step; 0 if there is none.
  float open_amax = 0;
  // The scale of the open step's casts; absent while they are dynamic.
  std::optional<float> scale;
};

struct LayerInfo {
  std::string name;
  Recipe recipe = Recipe::kDelayed;
  int64_t in_features = 0;
  int64_t out_features = 0;
  bool has_bias = false;
  uint64_t weight_version = 0;
  DType weight_dtype = DType::kFp32;
  // As they apply.
  LayerOptions options;
  // Above 0 for a stack, whose weight is [experts, out_features, in_features].
  int64_t experts = 0;
};

struct SessionDetails {
  SessionInfo session;
  std::vector<SlotInfo> slots;
  std::vector<LayerInfo> layers;
  // The 16 worst operands, in that order.
  std::vector<OperandHealth> health;
};

}  // namespace fp8d::client

#endif  // FP8D_INFO_H_
