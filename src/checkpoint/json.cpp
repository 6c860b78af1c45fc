#include "checkpoint/json.h"

#include <array>
#include <nlohmann/json.hpp>

#include "checkpoint/file.h"
#include "core/check.h"

namespace expertly {
namespace {

using Value = nlohmann::json;

// Before parsing, which would spend a hundred bytes on each bracket. Printing and copying recurse.
void check_depth(std::string_view text, const std::string& origin) {
  int depth = 0;
  bool quoted = false;
  for (size_t i = 0; i < text.size(); ++i) {
    const char c = text[i];
    if (c == '\\') ++i;
    if (c == '"') quoted = !quoted;
    if (quoted) continue;
    depth += (c == '[' || c == '{') - (c == ']' || c == '}');
    EX_CHECK(depth <= Json::kMaxDepth, "{} nests deeper than {} levels", origin, Json::kMaxDepth);
  }
}

// transformers 5 writes a number that JSON lacks as an object with this key.
constexpr const char* kFloatTag = "__float__";

// Python's json module writes such numbers bare. This gives them the tag.
std::string tag_special_floats(std::string_view text) {
  constexpr std::array<std::string_view, 3> kWords = {"NaN", "Infinity", "-Infinity"};
  std::string tagged;
  bool quoted = false;
  while (!text.empty()) {
    const auto* word =
        std::ranges::find_if(kWords, [&](auto each) { return !quoted && text.starts_with(each); });
    const std::string_view token = word != kWords.end() ? *word : text.substr(0, text[0] == '\\' ? 2 : 1);
    if (word != kWords.end()) {
      tagged += fmt::format(R"({{"{}":"{}"}})", kFloatTag, token);
    } else {
      tagged += token;
    }
    quoted ^= token == "\"";
    text.remove_prefix(token.size());
  }
  return tagged;
}

// The word, or nothing if the value is no such number.
std::string special_float(const Value& value) {
  const auto tag = value.find(kFloatTag);
  return tag != value.end() && tag->is_string() ? tag->get<std::string>() : "";
}

// Numbers end up as float32, where a larger one would be infinite.
bool is_real(const Value& value) {
  return value.is_number() && std::abs(value.get<double>()) <= std::numeric_limits<float>::max();
}

std::string printable(std::string text) {
  std::ranges::replace_if(text, [](char c) { return c < ' ' || c > '~'; }, '?');
  return text.substr(0, 200);
}

}  // namespace

Json Json::parse(std::string_view text, const std::string& origin) {
  EX_CHECK(!text.starts_with("\xFF\xFE") && !text.starts_with("\xFE\xFF"), "{} is UTF-16: save it as UTF-8",
           origin);
  check_depth(text, origin);
  auto value = std::make_shared<Value>();
  try {
    *value = Value::parse(text);
  } catch (const Value::exception& error) {
    const std::string_view what = error.what();
    fail("{} is not valid JSON: {}", origin, printable(std::string(what.substr(what.find(']') + 2))));
  }
  EX_CHECK(value->is_object(), "{} must hold a JSON object, and holds a {}", origin, value->type_name());
  return {std::move(value), origin};
}

Json Json::read(const std::filesystem::path& path) {
  const File file(path);
  EX_CHECK(file.size() <= kMaxBytes, "{} has {} bytes, and the limit is {}", file.name(), file.size(),
           kMaxBytes);
  std::string text(file.size(), 0);
  file.read(0, text.size(), text.data());
  return parse(tag_special_floats(text), file.name());
}

std::vector<std::string> Json::keys() const {
  std::vector<std::string> names;
  for (const auto& item : value_->items()) names.push_back(item.key());
  return names;
}

std::pair<const Value*, std::string> Json::find(const Key& key) const {
  for (const std::string& spelling : key.spellings) {
    const auto found = value_->find(spelling);
    if (found != value_->end() && !found->is_null()) return {&*found, spelling};
  }
  return {nullptr, key.spellings.front()};
}

std::string Json::show(const Key& key) const {
  const Value* value = find(key).first;
  if (!value) return "absent";
  const std::string word = special_float(*value);
  return printable(word.empty() ? value->dump() : word);
}

Json Json::with(const std::string& section, const std::string& key, const Json& source) const {
  auto copy = std::make_shared<Value>(*value_);
  const Value* value = source.find(key).first;
  (section.empty() ? *copy : (*copy)[section])[key] = value ? *value : Value();
  return {std::move(copy), origin_};
}

void Json::reject(const Key& key, std::string_view wanted) const {
  const auto [value, name] = find(key);
  EX_CHECK(value, "{}: '{}' is missing; it must be {}", origin_, name, wanted);
  fail("{}: '{}' is {}; it must be {}", origin_, name, show(key), wanted);
}

template <class T, class Accept>
T Json::get(const Key& key, std::optional<T> fallback, std::string_view wanted, const Accept& accept) const {
  const Value* value = find(key).first;
  if (!value && fallback) return *fallback;
  if (!value || !accept(*value)) reject(key, wanted);
  return value->get<T>();
}

template <class T, class Accept>
std::vector<T> Json::list(const Key& key, std::string_view wanted, const Accept& accept) const {
  const Value* value = find(key).first;
  std::vector<T> items;
  if (!value) return items;
  if (value->is_object()) reject(key, wanted);
  for (const Value& item : *value) {
    if (!accept(item)) reject(key, wanted);
    items.push_back(item.get<T>());
  }
  return items;
}

Json Json::object(const Key& key) const {
  const auto [value, name] = find(key);
  const std::string origin = fmt::format("{}, in '{}'", origin_, name);
  if (!value) return {std::make_shared<Value>(Value::object()), origin};
  if (!value->is_object() || !special_float(*value).empty()) reject(key, "an object");
  return {{value_, value}, origin};
}

std::vector<Json> Json::objects(const Key& key) const {
  const auto [value, name] = find(key);
  std::vector<Json> items;
  if (!value) return items;
  if (!value->is_array() || !std::ranges::all_of(*value, &Value::is_object)) reject(key, "a list of objects");
  for (const Value& item : *value)
    items.push_back({{value_, &item}, fmt::format("{}, in '{}'", origin_, name)});
  return items;
}

int Json::count(const Key& key, std::optional<int> fallback, int least) const {
  return get(key, fallback, fmt::format("a whole number from {} to {}", least, kMaxCount),
             [&](const Value& value) {
               const double number = value.is_number() ? value.get<double>() : -1;
               return number >= least && number <= kMaxCount && number == std::floor(number);
             });
}

double Json::number(const Key& key, std::optional<double> fallback) const {
  return get(key, fallback, "a number that float32 can hold", is_real);
}

double Json::positive(const Key& key, std::optional<double> fallback) const {
  // A bound that is infinite by default may also say so.
  if (fallback && std::isinf(*fallback) && show(key) == "Infinity") return *fallback;
  return get(key, fallback, "a positive number that float32 can hold",
             [](const Value& value) { return is_real(value) && value.get<double>() > 0; });
}

bool Json::flag(const Key& key, bool fallback) const {
  return get<bool>(key, fallback, "true or false", [](const Value& value) { return value.is_boolean(); });
}

std::string Json::text(const Key& key, std::optional<std::string> fallback) const {
  return get(key, std::move(fallback), "a string", [](const Value& value) { return value.is_string(); });
}

std::vector<int64_t> Json::integers(const Key& key) const {
  return list<int64_t>(key, "a list of whole numbers",
                       [](const Value& value) { return value.is_number_integer(); });
}

bool Json::is_text(const Key& key) const { return has(key) && find(key).first->is_string(); }

std::vector<double> Json::numbers(const Key& key) const {
  const auto is_infinity = [](const Value& value) { return special_float(value) == "Infinity"; };
  std::vector<double> numbers;
  for (const Value& value : list<Value>(
           key, "a list of numbers", [&](const Value& each) { return is_real(each) || is_infinity(each); }))
    numbers.push_back(is_infinity(value) ? INFINITY : value.get<double>());
  return numbers;
}

std::vector<std::string> Json::texts(const Key& key) const {
  return list<std::string>(key, "a list of strings", [](const Value& value) { return value.is_string(); });
}

}  // namespace expertly
