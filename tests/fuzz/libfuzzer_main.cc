// libFuzzer's entry points. It passes over the arguments that start with two dashes.

#include <cstddef>
#include <cstdint>

#include "tests/fuzz/targets.h"

namespace {

fp8d::fuzz::Target chosen_target = nullptr;

}  // namespace

extern "C" int LLVMFuzzerInitialize(int* argc, char*** argv) {
  chosen_target = fp8d::fuzz::FindTarget(*argc, *argv);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  chosen_target(fp8d::fuzz::Choices({reinterpret_cast<const char*>(data), size}));
  return 0;
}
