// Matching recurses through an expression's states, so their number must suit the stack.
#define _GLIBCXX_REGEX_STATE_LIMIT 4096  // NOLINT(bugprone-reserved-identifier)

#include "config/patterns.h"

#include <fnmatch.h>

#include <algorithm>
#include <regex>

#include "core/check.h"

namespace expertly {
namespace {

constexpr size_t kMaxLength = 2048;
constexpr int kMaxSteps = 100'000;

// A place in a text, which ends a match that has compared places too often.
struct Metered {
  using iterator_category = std::bidirectional_iterator_tag;
  using value_type = char;
  using difference_type = std::ptrdiff_t;
  using pointer = const char*;
  using reference = const char&;

  const char* at = nullptr;
  int* steps = nullptr;

  const char& operator*() const { return *at; }
  Metered& operator++() { return *this = {at + 1, steps}; }
  Metered& operator--() { return *this = {at - 1, steps}; }
  bool operator==(const Metered& other) const {
    if (steps && ++*steps > kMaxSteps) throw std::regex_error(std::regex_constants::error_complexity);
    return at == other.at;
  }
};

// libstdc++ lets a count or a back-reference overflow as it reads the digits.
bool has_huge_number(const std::string& expression) {
  constexpr int kTooManyDigits = 10;
  const auto is_digit = [](char each, char) { return each >= '0' && each <= '9'; };
  return !std::ranges::search_n(expression, kTooManyDigits, '0', is_digit).empty();
}

// As Python's re.match, which the writers of these lists use. libstdc++'s polynomial mode never backtracks,
// but it starts a new match at each lookahead, so the steps are counted too.
bool matches_expression(const std::string& expression, const std::string& module) {
  namespace flags = std::regex_constants;
  int steps = 0;
  try {
    if (has_huge_number(expression)) throw std::regex_error(flags::error_space);
    const std::regex compiled(expression, flags::ECMAScript | flags::nosubs | flags::__polynomial);
    return std::regex_search(Metered{module.data(), &steps}, Metered{module.data() + module.size(), &steps},
                             compiled, flags::match_continuous);
  } catch (const std::regex_error&) {
    EX_CHECK(steps <= kMaxSteps,
             "the quantisation config's expression 're:{}' takes over {} steps to match {}", expression,
             kMaxSteps, module);
    fail("the quantisation config's expression 're:{}' is malformed, too large or unsupported", expression);
  }
}

}  // namespace

bool matches_module(const std::string& pattern, const std::string& module) {
  EX_CHECK(pattern.size() <= kMaxLength,
           "the quantisation config has a name or an expression of {} characters, and the limit is {}",
           pattern.size(), kMaxLength);
  if (pattern.starts_with("re:")) return matches_expression(pattern.substr(3), module);
  if (pattern.find('*') == std::string::npos)
    return ("." + module + ".").find("." + pattern + ".") != std::string::npos;
  return fnmatch(("*." + pattern + ".*").c_str(), ("." + module + ".").c_str(), 0) == 0;
}

}  // namespace expertly
