#pragma once

#include <filesystem>
#include <initializer_list>
#include <memory>
#include <nlohmann/json_fwd.hpp>
#include <optional>
#include <vector>

namespace expertly {

// A JSON object whose errors name the file, the key and the value. A null counts as absent.
class Json {
 public:
  static constexpr size_t kMaxBytes = 100'000'000;
  static constexpr int kMaxDepth = 32;
  static constexpr int kMaxCount = 1 << 24;

  // Several spellings of one key; the first that is present is read.
  struct Key {
    Key(const char* only) : spellings{only} {}         // NOLINT(*-explicit-*)
    Key(const std::string& only) : spellings{only} {}  // NOLINT(*-explicit-*)
    Key(std::initializer_list<const char*> all) : spellings(all.begin(), all.end()) {}
    std::vector<std::string> spellings;
  };

  static Json parse(std::string_view text, const std::string& origin);
  // A file that Python may have written, with a bare NaN or Infinity.
  static Json read(const std::filesystem::path& path);

  const std::string& origin() const { return origin_; }
  std::vector<std::string> keys() const;
  bool has(const Key& key) const { return find(key).first != nullptr; }

  bool is_text(const Key& key) const;

  // An empty object if the key is absent.
  Json object(const Key& key) const;

  // With no fallback, an absent key is an error.
  int count(const Key& key, std::optional<int> fallback = {}, int least = 1) const;
  double number(const Key& key, std::optional<double> fallback = {}) const;
  double positive(const Key& key, std::optional<double> fallback = {}) const;
  bool flag(const Key& key, bool fallback) const;
  std::string text(const Key& key, std::optional<std::string> fallback = {}) const;

  // Empty if the key is absent. A single value counts as a list of one.
  std::vector<int64_t> integers(const Key& key) const;
  std::vector<double> numbers(const Key& key) const;  // which may be infinite
  std::vector<std::string> texts(const Key& key) const;
  std::vector<Json> objects(const Key& key) const;  // from a list alone

  // For messages: the value as JSON, cut short, or "absent".
  std::string show(const Key& key) const;

  // A copy in which `key` is as in `source`. It lies in the object `section`, unless that is empty.
  Json with(const std::string& section, const std::string& key, const Json& source) const;

  [[noreturn]] void reject(const Key& key, std::string_view wanted) const;

 private:
  Json(std::shared_ptr<const nlohmann::json> value, std::string origin)
      : value_(std::move(value)), origin_(std::move(origin)) {}
  std::pair<const nlohmann::json*, std::string> find(const Key& key) const;

  template <class T, class Accept>
  T get(const Key& key, std::optional<T> fallback, std::string_view wanted, const Accept& accept) const;
  template <class T, class Accept>
  std::vector<T> list(const Key& key, std::string_view wanted, const Accept& accept) const;

  std::shared_ptr<const nlohmann::json> value_;
  std::string origin_;
};

}  // namespace expertly
