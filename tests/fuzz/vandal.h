#ifndef FP8D_TESTS_FUZZ_VANDAL_H_
#define FP8D_TESTS_FUZZ_VANDAL_H_

#include <cstdint>
#include <string>

#include "google/protobuf/message.h"
#include "tests/fuzz/choices.h"

namespace fp8d::fuzz {

// Mostly a small number, or one at or beside a power of two.
int64_t AwkwardInteger(Choices& choices);
float AwkwardFloat(Choices& choices);

// Sets, clears or repeats one field at any depth. It works by reflection, so it knows new fields.
void DamageField(Choices& choices, google::protobuf::Message& message);

// Overwrites, inserts or removes a few bytes, or cuts the rest off.
void DamageBytes(Choices& choices, std::string& bytes);

}  // namespace fp8d::fuzz

#endif  // FP8D_TESTS_FUZZ_VANDAL_H_
