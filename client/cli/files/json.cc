#include "client/cli/files/json.h"

#include <set>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/cli/text/text.h"

namespace fp8d::cli {
namespace {

// Finds what Json::parse() would let pass, or report only by throwing.
class JsonChecker final : public nlohmann::json_sax<Json> {
 public:
  const std::string& fault() const { return fault_; }

  bool null() override { return true; }
  bool boolean(bool) override { return true; }
  bool number_integer(number_integer_t) override { return true; }
  bool number_unsigned(number_unsigned_t) override { return true; }
  bool number_float(number_float_t, const string_t&) override { return true; }
  bool string(string_t&) override { return true; }
  bool binary(binary_t&) override { return true; }
  bool start_object(size_t) override { return Enter(); }
  bool end_object() override { return Leave(); }
  bool start_array(size_t) override { return Enter(); }
  bool end_array() override { return Leave(); }

  bool key(string_t& name) override {
    return keys_.back().insert(name).second || Fail(Quote(name) + " appears twice");
  }

  bool parse_error(size_t position, const std::string&, const Json::exception&) override {
    return Fail(absl::StrCat("not valid UTF-8 JSON at byte ", position));
  }

 private:
  static constexpr size_t kDeepest = 16;

  bool Enter() {
    keys_.emplace_back();
    return keys_.size() <= kDeepest || Fail("nested too deeply");
  }

  bool Leave() {
    keys_.pop_back();
    return true;
  }

  bool Fail(std::string fault) {
    fault_ = std::move(fault);
    return false;
  }

  std::vector<std::set<std::string>> keys_;
  std::string fault_;
};

}  // namespace

absl::StatusOr<Json> ParseJsonObject(std::string_view text) {
  JsonChecker checker;
  if (!Json::sax_parse(text, &checker)) return Invalid(checker.fault());
  Json json = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!json.is_object()) return Invalid("not a JSON object");
  return json;
}

absl::StatusOr<std::string> StringField(const Json& object, const char* key) {
  const auto field = object.find(key);
  if (field != object.end() && field->is_string()) return field->get<std::string>();
  return Invalid(Quote(key), " is missing or not a string");
}

}  // namespace fp8d::cli
