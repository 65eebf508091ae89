// Takes libFuzzer's place in the ordinary build, and gives a target the same random inputs each
// time.

#include <iostream>
#include <random>
#include <string>

#include "tests/fuzz/targets.h"

int main(int argc, char** argv) {
  constexpr int kRuns = 5000;
  const fp8d::fuzz::Target target = fp8d::fuzz::FindTarget(argc, argv);
  std::mt19937 random(7);  // NOLINT(bugprone-random-generator-seed)
  int accepted = 0;
  for (int run = 0; run < kRuns; ++run) {
    std::string input(random() % 512, '\0');
    for (char& byte : input) byte = static_cast<char>(random());
    if (target(fp8d::fuzz::Choices(input))) ++accepted;
  }
  std::cout << accepted << " of " << kRuns << " inputs were accepted\n";
  // A target whose inputs are nearly all refused, or all accepted, has stopped testing one half.
  return accepted > kRuns / 10 && accepted < kRuns - kRuns / 10 ? 0 : 1;
}
