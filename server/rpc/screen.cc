#include "server/rpc/screen.h"

#include <utf8_validity.h>

#include <array>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_join.h"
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

class Screener {
 public:
  Screener(google::protobuf::io::ZeroCopyInputStream& bytes, const Limits& limits)
      : in_(&bytes), limits_(limits) {}

  absl::Status Request(const Descriptor& type, int size) {
    int fields = 0;
    absl::Status status = Message(type, size, fields);
    if (status.ok() || path_.empty()) return status;
    return In(status, absl::StrJoin(path_.rbegin(), path_.rend(), "."));
  }

 private:
  static absl::Status Malformed() { return Invalid("the request is not a message of its type"); }

  // No request's type holds itself, so the recursion is as shallow as the schema.
  absl::Status Message(const Descriptor& type, int size, int& fields) {
    const auto outer = in_.PushLimit(size);
    absl::InlinedVector<uint64_t, 16> counts(type.field_count());
    // The tag of the last field, if that was one float of a tensor.
    uint32_t float_tag = 0;
    while (in_.BytesUntilLimit() > 0) {
      const uint32_t tag = in_.ReadTagNoLastTag();
      if (tag >> 3 == 0) return Malformed();
      if (tag == float_tag) {
        if (!in_.Skip(sizeof(float))) return Malformed();
        continue;
      }
      const auto wire = static_cast<WireType>(tag & 7);
      const Field* field = type.FindFieldByNumber(static_cast<int>(tag >> 3));
      const bool data = field != nullptr && field->is_repeated() && IsTensorData(*field);
      float_tag = data && wire == kFixed32 ? tag : 0;
      const bool plain = field != nullptr && !data && wire == WireTypeOf(*field);
      const bool packed = field != nullptr && !data && field->is_packable() && wire == kDelimited;
      if (!(plain && field->is_repeated()) && ++fields > kMaxFields) {
        return absl::ResourceExhaustedError(absl::StrCat(
            "it has over ", kMaxFields, " fields, so most are unknown or are given many times"));
      }
      if (!plain && !packed) {
        ABSL_RETURN_IF_ERROR(Skip(wire));
        continue;
      }
      uint64_t& count = counts[field->index()];
      const uint64_t index = count;
      absl::Status status = packed ? Packed(*field, count) : Value(*field, count, fields);
      if (!status.ok()) {
        path_.emplace_back(field->name());
        if (field->is_repeated() && !field->is_packable()) {
          absl::StrAppend(&path_.back(), "[", index, "]");
        }
        return status;
      }
    }
    in_.PopLimit(outer);
    return absl::OkStatus();
  }

  absl::Status Value(const Field& field, uint64_t& count, int& fields) {
    if (field.is_repeated()) {
      ABSL_RETURN_IF_ERROR(Count(field, 1, count));
    }
    if (field.type() == Field::TYPE_STRING) return String();
    if (field.type() != Field::TYPE_MESSAGE) return Skip(WireTypeOf(field));
    ABSL_ASSIGN_OR_RETURN(const int size, Length());
    int own_fields = 0;
    return Message(*field.message_type(), size, field.is_repeated() ? own_fields : fields);
  }

  absl::Status Packed(const Field& field, uint64_t& count) {
    ABSL_ASSIGN_OR_RETURN(const int size, Length());
    if (const WireType wire = WireTypeOf(field); wire != kVarint) {
      ABSL_RETURN_IF_ERROR(Count(field, size / (wire == kFixed32 ? 4 : 8), count));
      return in_.Skip(size) ? absl::OkStatus() : Malformed();
    }
    const auto outer = in_.PushLimit(size);
    while (in_.BytesUntilLimit() > 0) {
      ABSL_RETURN_IF_ERROR(Count(field, 1, count));
      ABSL_RETURN_IF_ERROR(Skip(kVarint));
    }
    in_.PopLimit(outer);
    return absl::OkStatus();
  }

  absl::Status Count(const Field& field, uint64_t more, uint64_t& in_message) {
    const Counted counted = CountedAs(field);
    const Bound& bound = kBounds[counted];
    in_message += more;
    in_call_[counted] += more;
    const uint64_t limit = bound.limit != nullptr ? limits_.*bound.limit : bound.fixed;
    if ((bound.per_message ? in_message : in_call_[counted]) <= limit) {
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
