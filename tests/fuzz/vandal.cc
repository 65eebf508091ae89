#include "tests/fuzz/vandal.h"

#include <limits>
#include <vector>

#include "absl/strings/escaping.h"

namespace fp8d::fuzz {
namespace {

using google::protobuf::FieldDescriptor;
using google::protobuf::Message;
using google::protobuf::Reflection;

std::string AwkwardText(Choices& choices) {
  if (choices.OneIn(4)) return absl::CEscape(choices.Bytes(choices.Below(16)));
  if (!choices.OneIn(4)) {
    return choices.Among({"", "a", "b", "a/input", "a/grad_output", "t0", "%s\n\x1b[2J", "\u202e"});
  }
  // Messages cut long names short, and must not do so inside a character.
  std::string text(choices.Below(4), 'x');
  for (int i = choices.Below(128); i > 0; --i) text += "\u20ac";
  return text;
}

void SetValue(Choices& choices, Message& message, const FieldDescriptor* field) {
  const Reflection& reflection = *message.GetReflection();
  const auto put = [&]<typename Value>(auto set, auto set_repeated, auto add, const Value& value) {
    if (!field->is_repeated()) return (reflection.*set)(&message, field, value);
    const int size = reflection.FieldSize(message, field);
    if (size == 0 || choices.OneIn(4)) return (reflection.*add)(&message, field, value);
    (reflection.*set_repeated)(&message, field, choices.Below(size), value);
  };
#define FP8D_PUT(TYPE, VALUE) \
  put(&Reflection::Set##TYPE, &Reflection::SetRepeated##TYPE, &Reflection::Add##TYPE, VALUE)
  switch (field->cpp_type()) {
    case FieldDescriptor::CPPTYPE_INT32:
      return FP8D_PUT(Int32, static_cast<int32_t>(AwkwardInteger(choices)));
    case FieldDescriptor::CPPTYPE_UINT32:
      return FP8D_PUT(UInt32, static_cast<uint32_t>(AwkwardInteger(choices)));
    case FieldDescriptor::CPPTYPE_INT64:
      return FP8D_PUT(Int64, AwkwardInteger(choices));
    case FieldDescriptor::CPPTYPE_UINT64:
      return FP8D_PUT(UInt64, static_cast<uint64_t>(AwkwardInteger(choices)));
    case FieldDescriptor::CPPTYPE_FLOAT:
      return FP8D_PUT(Float, AwkwardFloat(choices));
    case FieldDescriptor::CPPTYPE_DOUBLE:
      return FP8D_PUT(Double, double{AwkwardFloat(choices)});
    case FieldDescriptor::CPPTYPE_BOOL:
      return FP8D_PUT(Bool, !choices.OneIn(4));
    case FieldDescriptor::CPPTYPE_ENUM:
      return FP8D_PUT(EnumValue, choices.Below(field->enum_type()->value_count() + 2) - 1);
    default:
      return field->is_repeated() ? reflection.AddString(&message, field, AwkwardText(choices))
                                  : reflection.SetString(&message, field, AwkwardText(choices));
  }
#undef FP8D_PUT
}

}  // namespace

int64_t AwkwardInteger(Choices& choices) {
  if (!choices.OneIn(2)) return choices.Below(10);
  if (choices.OneIn(8)) return choices.Any<int64_t>();
  const uint64_t power = uint64_t{1} << choices.Below(64);
  const uint64_t near = power + choices.Among({0, -1, 1});
  return static_cast<int64_t>(choices.OneIn(8) ? -near : near);
}

float AwkwardFloat(Choices& choices) {
  using Float = std::numeric_limits<float>;
  if (choices.OneIn(4)) return choices.Any<float>();
  return choices.Among({1.0F, 0.0F, -0.0F, -1.0F, 448.0F, 1e-37F, 0x1p126F, Float::min(),
                        Float::denorm_min(), Float::max(), Float::infinity(), Float::quiet_NaN()});
}

void DamageField(Choices& choices, Message& message) {
  const Reflection& reflection = *message.GetReflection();
  std::vector<const FieldDescriptor*> fields;
  if (!choices.OneIn(4)) reflection.ListFields(message, &fields);
  // Most of a request lies deep in it.
  for (size_t i = 0, count = fields.size(); i < count; ++i) {
    const FieldDescriptor* const field = fields[i];
    if (field->message_type() != nullptr) fields.insert(fields.end(), 4, field);
  }
  if (fields.empty()) {
    const auto& type = *message.GetDescriptor();
    for (int i = 0; i < type.field_count(); ++i) fields.push_back(type.field(i));
  }
  if (fields.empty()) return;
  const FieldDescriptor* const field = choices.Among(fields);
  if (choices.OneIn(16)) return reflection.ClearField(&message, field);
  if (field->message_type() == nullptr) return SetValue(choices, message, field);
  if (!field->is_repeated())
    return DamageField(choices, *reflection.MutableMessage(&message, field));
  if (reflection.FieldSize(message, field) == 0) reflection.AddMessage(&message, field);
  const int index = choices.Below(reflection.FieldSize(message, field));
  Message& item = *reflection.MutableRepeatedMessage(&message, field, index);
  if (!choices.OneIn(8)) return DamageField(choices, item);
  for (int i = choices.Among({1, 2, 20}); i > 0; --i) {
    reflection.AddMessage(&message, field)->CopyFrom(item);
  }
}

void DamageBytes(Choices& choices, std::string& bytes) {
  const size_t start = choices.Below(std::min<size_t>(bytes.size(), 65535) + 1);
  if (choices.OneIn(8)) return bytes.resize(start);
  const size_t removed = choices.Below(9);
  bytes.replace(start, removed, choices.Bytes(choices.OneIn(2) ? choices.Below(32) : removed));
}

}  // namespace fp8d::fuzz
