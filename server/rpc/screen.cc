#include "server/rpc/screen.h"

#include <utf8_validity.h>

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "absl/container/inlined_vector.h"
#include "absl/container/node_hash_map.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "core/health.h"
#include "google/protobuf/io/coded_stream.h"
#include "server/base/errors.h"
#include "server/sessions/scaling_budget.h"

namespace fp8d::rpc {
namespace {

using google::protobuf::Descriptor;
using Field = google::protobuf::FieldDescriptor;

enum WireType : uint8_t { kVarint = 0, kFixed64 = 1, kDelimited = 2, kFixed32 = 5 };

// What the elements of a repeated field count against.
struct Bound {
  std::string_view what;
  // Null where the limit is `fixed`.
  uint64_t Limits::* limit;
  std::string_view flag;
  // Otherwise the whole call shares the limit.
  bool per_message = false;
  uint64_t fixed = 0;
};

enum Counted : uint8_t {
  kTensors,
  kOperations,
  kParts,
  kSamples,
  kSlots,
  kRank,
  kHistory,
  kRecords,
  kWorst
};

constexpr std::array<Bound, 9> kBounds = {{
    {"tensors in the call", &Limits::max_call_tensors, "max_call_tensors"},
    {"operations in the call", &Limits::max_call_operations, "max_call_operations"},
    {"parts in the call's blocks", &Limits::max_call_operations, "max_call_operations"},
    {"kernel samples in the call", nullptr, "", false, kMaxKernelSamples},
    {"slots", &Limits::max_slots, "max_slots"},
    {"rank", &Limits::max_rank, "max_rank", true},
    {"entries of the history", &Limits::max_history_len, "max_history_len", true},
    {"layer records", &Limits::max_session_objects, "max_session_objects"},
    {"worst operands in the report", nullptr, "", true, kWorstOperands},
}};

// A repeated field that is not named here counts as tensors, so a new one is never unbounded.
Counted CountedAs(const Field& field) {
  constexpr std::pair<std::string_view, Counted> kFields[] = {
      {"fp8d.v1.Tensor.shape", kRank},
      {"fp8d.v1.Tensor.strides", kRank},
      {"fp8d.v1.RunRequest.operations", kOperations},
      {"fp8d.v1.ForwardRequest.block", kParts},
      {"fp8d.v1.ReportRequest.kernels", kSamples},
      {"fp8d.v1.ReportRequest.worst", kWorst},
      {"fp8d.v1.GetSessionRequest.slots", kSlots},
      {"fp8d.v1.SessionState.slots", kSlots},
      {"fp8d.v1.SessionState.layer_records", kRecords},
      {"fp8d.v1.Slot.history", kHistory}};
  for (const auto& [name, counted] : kFields) {
    if (name == field.full_name()) return counted;
  }
  return kTensors;
}

// Like bytes, it parses to its own size.
bool IsTensorData(const Field& field) { return field.full_name() == "fp8d.v1.Floats.values"; }

// The other fields of a request, or of one element of a list, with all that they nest. No valid one
// has half as many. It bounds unknown fields, and those that are given again and again.
constexpr int kMaxFields = 192;
// --max_name_bytes is checked exactly where a name is stored. Ids may be longer than a small limit.
constexpr uint64_t kNameSlackBytes = 512;

WireType WireTypeOf(const Field& field) {
  switch (field.type()) {
    case Field::TYPE_DOUBLE:
    case Field::TYPE_FIXED64:
    case Field::TYPE_SFIXED64:
      return kFixed64;
    case Field::TYPE_FLOAT:
    case Field::TYPE_FIXED32:
    case Field::TYPE_SFIXED32:
      return kFixed32;
    case Field::TYPE_STRING:
    case Field::TYPE_BYTES:
    case Field::TYPE_MESSAGE:
      return kDelimited;
    default:
      return kVarint;
  }
}

// What the screen needs of a message's type. Asking the descriptors for it, field by field, would
// take longer than parsing does.
class Schema {
 public:
  struct Rule {
    const Field* field = nullptr;
    // Null unless the field is a message.
    const Schema* message = nullptr;
    WireType wire = kVarint;
    Counted counted = kTensors;
    bool repeated = false;
    bool packable = false;
    bool is_string = false;
    bool is_data = false;
  };

  static const Schema& Of(const Descriptor& type) {
    static absl::NoDestructor<absl::node_hash_map<const Descriptor*, Schema>> known;
    static absl::NoDestructor<absl::Mutex> mutex;
    const absl::MutexLock lock(*mutex);
    return Build(type, *known);
  }

  // Null for an unknown field.
  const Rule* Find(uint32_t number) const {
    return number < rules_.size() && rules_[number].field != nullptr ? &rules_[number] : nullptr;
  }
  size_t numbers() const { return rules_.size(); }

 private:
  static const Schema& Build(const Descriptor& type,
                             absl::node_hash_map<const Descriptor*, Schema>& known) {
    const auto [entry, is_new] = known.try_emplace(&type);
    Schema& schema = entry->second;
    for (int i = 0; is_new && i < type.field_count(); ++i) {
      const Field& field = *type.field(i);
      schema.rules_.resize(std::max<size_t>(schema.numbers(), field.number() + 1));
      schema.rules_[field.number()] = {
          .field = &field,
          .message = field.message_type() ? &Build(*field.message_type(), known) : nullptr,
          .wire = WireTypeOf(field),
          .counted = CountedAs(field),
          .repeated = field.is_repeated(),
          .packable = field.is_packable(),
          .is_string = field.type() == Field::TYPE_STRING,
          .is_data = IsTensorData(field)};
    }
    return schema;
  }

  // By the fields' numbers.
  std::vector<Rule> rules_;
};

using Rule = Schema::Rule;

class Screener {
 public:
  Screener(google::protobuf::io::ZeroCopyInputStream& bytes, const Limits& limits)
      : in_(&bytes), limits_(limits) {}

  absl::Status Request(const Descriptor& type, int size) {
    int fields = 0;
    absl::Status status = Message(Schema::Of(type), size, fields);
    if (status.ok() || path_.empty()) return status;
    return In(status, absl::StrJoin(path_.rbegin(), path_.rend(), "."));
  }

 private:
  static absl::Status Malformed() { return Invalid("the request is not a message of its type"); }

  // No request's type holds itself, so the recursion is as shallow as the schema.
  absl::Status Message(const Schema& type, int size, int& fields) {
    const auto outer = in_.PushLimit(size);
    absl::InlinedVector<uint32_t, 20> counts(type.numbers());
    // The tag of the last field, if that was one float of a tensor.
    uint32_t float_tag = 0;
    for (const int end = in_.CurrentPosition() + size; in_.CurrentPosition() < end;) {
      const uint32_t tag = in_.ReadTagNoLastTag();
      if (tag >> 3 == 0) return Malformed();
      if (tag == float_tag) {
        if (!in_.Skip(sizeof(float))) return Malformed();
        continue;
      }
      const auto wire = static_cast<WireType>(tag & 7);
      const Rule* rule = type.Find(tag >> 3);
      const bool data = rule != nullptr && rule->is_data;
      float_tag = data && wire == kFixed32 ? tag : 0;
      const bool plain = rule != nullptr && !data && wire == rule->wire;
      const bool packed = rule != nullptr && !data && rule->packable && wire == kDelimited;
      if (!(plain && rule->repeated) && ++fields > kMaxFields) {
        return absl::ResourceExhaustedError(absl::StrCat(
            "it has over ", kMaxFields, " fields, so most are unknown or are given many times"));
      }
      if (!plain && !packed) {
        ABSL_RETURN_IF_ERROR(Skip(wire));
        continue;
      }
      uint32_t& count = counts[tag >> 3];
      const uint32_t index = count;
      absl::Status status = packed ? Packed(*rule, count) : Value(*rule, count, fields);
      if (!status.ok()) {
        path_.emplace_back(rule->field->name());
        if (rule->repeated && !rule->packable) {
          absl::StrAppend(&path_.back(), "[", index, "]");
        }
        return status;
      }
    }
    in_.PopLimit(outer);
    return absl::OkStatus();
  }

  absl::Status Value(const Rule& rule, uint32_t& count, int& fields) {
    if (rule.repeated) {
      ABSL_RETURN_IF_ERROR(Count(rule.counted, 1, count));
    }
    if (rule.is_string) return String();
    if (rule.message == nullptr) return Skip(rule.wire);
    ABSL_ASSIGN_OR_RETURN(const int size, Length());
    int own_fields = 0;
    return Message(*rule.message, size, rule.repeated ? own_fields : fields);
  }

  absl::Status Packed(const Rule& rule, uint32_t& count) {
    ABSL_ASSIGN_OR_RETURN(const int size, Length());
    if (rule.wire != kVarint) {
      ABSL_RETURN_IF_ERROR(Count(rule.counted, size / (rule.wire == kFixed32 ? 4 : 8), count));
      return in_.Skip(size) ? absl::OkStatus() : Malformed();
    }
    const auto outer = in_.PushLimit(size);
    while (in_.BytesUntilLimit() > 0) {
      ABSL_RETURN_IF_ERROR(Count(rule.counted, 1, count));
      ABSL_RETURN_IF_ERROR(Skip(kVarint));
    }
    in_.PopLimit(outer);
    return absl::OkStatus();
  }

  // A request has under 2^31 bytes, so no count overflows.
  absl::Status Count(Counted counted, uint32_t more, uint32_t& in_message) {
    const Bound& bound = kBounds[counted];
    in_message += more;
    in_call_[counted] += more;
    const uint64_t limit = bound.limit != nullptr ? limits_.*bound.limit : bound.fixed;
    if ((bound.per_message ? in_message : in_call_[counted]) <= limit) {
      if (counted != kHistory) return absl::OkStatus();
      return CheckSessionScalingBytes(in_call_[kHistory] * sizeof(float), limits_);
    }
    return absl::ResourceExhaustedError(
        absl::StrCat(bound.what, ": over the limit of ", limit,
                     bound.flag.empty() ? "; send fewer" : absl::StrCat(" (--", bound.flag, ")")));
  }

  absl::Status String() {
    ABSL_ASSIGN_OR_RETURN(const int size, Length());
    if (std::cmp_greater(size, limits_.max_name_bytes + kNameSlackBytes)) {
      return CheckLimit("bytes in the name", size, limits_.max_name_bytes, "max_name_bytes");
    }
    if (!in_.ReadString(&text_, size)) return Malformed();
    // The text is not shown, since it may be a session's id or a token.
    if (!utf8_range::IsStructurallyValid(text_)) {
      return Invalid("it is not UTF-8 from byte ", utf8_range::SpanStructurallyValid(text_),
                     " on; encode strings as UTF-8");
    }
    return absl::OkStatus();
  }

  absl::StatusOr<int> Length() {
    uint64_t length = 0;
    if (!in_.ReadVarint64(&length) || std::cmp_greater(length, in_.BytesUntilLimit())) {
      return Malformed();
    }
    return static_cast<int>(length);
  }

  absl::Status Skip(WireType wire) {
    bool skipped = false;
    if (uint64_t value = 0; wire == kVarint) {
      skipped = in_.ReadVarint64(&value);
    } else if (wire == kFixed32 || wire == kFixed64) {
      skipped = in_.Skip(wire == kFixed32 ? 4 : 8);
    } else if (wire == kDelimited) {
      ABSL_ASSIGN_OR_RETURN(const int size, Length());
      skipped = in_.Skip(size);
    }
    return skipped ? absl::OkStatus() : Malformed();
  }

  google::protobuf::io::CodedInputStream in_;
  const Limits& limits_;
  std::array<uint64_t, kBounds.size()> in_call_{};
  std::string text_;
  // The fields that lead to the fault, innermost first.
  std::vector<std::string> path_;
};

}  // namespace

absl::Status Screen(google::protobuf::io::ZeroCopyInputStream& bytes, int size,
                    const Descriptor& type, const Limits& limits) {
  return Screener(bytes, limits).Request(type, size);
}

}  // namespace fp8d::rpc
