#ifndef FP8D_TESTS_FUZZ_CHOICES_H_
#define FP8D_TESTS_FUZZ_CHOICES_H_

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <iterator>
#include <string_view>
#include <utility>

namespace fp8d::fuzz {

// A fuzzer's input, read as a series of decisions. Random bytes then give mostly valid cases, which
// get past the first check. Once the bytes run out, each decision takes its first option.
class Choices {
 public:
  explicit Choices(std::string_view bytes) : rest_(bytes) {}

  bool empty() const { return rest_.empty(); }

  // Up to `count` bytes, as they are.
  std::string_view Bytes(size_t count) {
    count = std::min(count, rest_.size());
    return std::exchange(rest_, rest_.substr(count)).substr(0, count);
  }

  template <typename Number>
  Number Any() {
    Number number{};
    Bytes(sizeof number).copy(reinterpret_cast<char*>(&number), sizeof number);
    return number;
  }

  // `count` is from 1 to 65536.
  int Below(size_t count) {
    return static_cast<int>((count > 256 ? Any<uint16_t>() : Any<uint8_t>()) % count);
  }
  bool OneIn(int count) { return Below(count) == count - 1; }

  template <typename Options>
  auto Among(const Options& options) {
    return *std::next(std::begin(options), Below(std::size(options)));
  }
  template <typename Option>
  Option Among(std::initializer_list<Option> options) {
    return options.begin()[Below(options.size())];
  }

  // An enumerator from 0 to `last`.
  template <typename Enum>
  Enum UpTo(Enum last) {
    return static_cast<Enum>(Below(last + 1));
  }

 private:
  std::string_view rest_;
};

}  // namespace fp8d::fuzz

#endif  // FP8D_TESTS_FUZZ_CHOICES_H_
