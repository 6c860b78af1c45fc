#include "config/patterns.h"

#define PCRE2_CODE_UNIT_WIDTH 8
#include <fnmatch.h>
#include <pcre2.h>

#include <array>

#include "core/check.h"

namespace expertly {
namespace {

constexpr size_t kMaxLength = 2048;
constexpr int kMaxSteps = 100'000;
constexpr size_t kWorkspaceWords = 24'576;  // six for each state that is live at once

PCRE2_SPTR units(std::string_view text) { return reinterpret_cast<PCRE2_SPTR>(text.data()); }

std::string reason_for(int status) {
  std::array<PCRE2_UCHAR, 256> text{};
  pcre2_get_error_message(status, text.data(), text.size());
  return reinterpret_cast<const char*>(text.data());
}

// As Python reads \1 or \18, which PCRE2 may take for octal.
bool has_back_reference(std::string_view expression) {
  for (size_t at = expression.find('\\'); at != std::string::npos && at + 1 < expression.size();
       at = expression.find('\\', at + 2)) {
    if (expression[at + 1] >= '1' && expression[at + 1] <= '9') return true;
  }
  return false;
}

bool has_components(std::string_view module, std::string_view name) {
  for (size_t at = module.find(name); at != std::string::npos; at = module.find(name, at + 1)) {
    const size_t end = at + name.size();
    if ((at == 0 || module[at - 1] == '.') && (end == module.size() || module[end] == '.')) return true;
  }
  return false;
}

}  // namespace

// As Python's re.match, which the writers of these lists use. PCRE2's DFA matcher never backtracks, but it
// starts a new match at each lookahead, so it needs a limit too.
class ModulePattern::Expression {
 public:
  explicit Expression(std::string text) : text_(std::move(text)) {
    int status = 0;
    PCRE2_SIZE offset = 0;
    code_.reset(pcre2_compile(units(text_), text_.size(), PCRE2_ANCHORED, &status, &offset, nullptr));
    if (!code_) refuse(reason_for(status));
    if (has_back_reference(text_)) refuse("it has a back-reference");
    if (!limits_) throw std::bad_alloc();
    pcre2_set_match_limit(limits_.get(), kMaxSteps);
  }

  bool matches(const std::string& module) const {
    const Owned<pcre2_match_data> match{pcre2_match_data_create(1, nullptr), pcre2_match_data_free};
    if (!match) throw std::bad_alloc();
    std::array<int, kWorkspaceWords> workspace;
    const int status = pcre2_dfa_match(code_.get(), units(module), module.size(), 0, PCRE2_DFA_SHORTEST,
                                       match.get(), limits_.get(), workspace.data(), workspace.size());
    EX_CHECK(status != PCRE2_ERROR_MATCHLIMIT,
             "the quantisation config's expression 're:{}' takes over {} steps to match {}", text_, kMaxSteps,
             module);
    if (status < 0 && status != PCRE2_ERROR_NOMATCH) refuse(reason_for(status));
    return status >= 0;
  }

 private:
  template <class T>
  using Owned = std::unique_ptr<T, void (*)(T*)>;

  [[noreturn]] void refuse(const std::string& reason) const {
    fail("the quantisation config's expression 're:{}' is malformed, too large or unsupported: {}", text_,
         reason);
  }

  std::string text_;
  Owned<pcre2_code> code_{nullptr, pcre2_code_free};
  Owned<pcre2_match_context> limits_{pcre2_match_context_create(nullptr), pcre2_match_context_free};
};

ModulePattern::ModulePattern(std::string text) : text_(std::move(text)) {
  EX_CHECK(text_.size() <= kMaxLength,
           "the quantisation config has a name or an expression of {} characters, and the limit is {}",
           text_.size(), kMaxLength);
  if (text_.starts_with("re:")) expression_ = std::make_shared<const Expression>(text_.substr(3));
}

bool ModulePattern::matches(const std::string& module) const {
  if (matches_as_spelt(module)) return true;
  const auto matches_under = [&](const char* prefix) {
    constexpr std::string_view kModel = "model.";
    return module.starts_with(kModel) && matches_as_spelt(prefix + module.substr(kModel.size()));
  };
  if (text_.find("backbone") != std::string::npos) return matches_under("backbone.");  // as in Nemotron's
  // The config of a model that also sees images names the text model's modules under one of two prefixes.
  return text_.find("language") != std::string::npos &&
         (matches_as_spelt("language_model." + module) || matches_under("model.language_model."));
}

bool ModulePattern::matches_as_spelt(const std::string& module) const {
  if (expression_) return expression_->matches(module);
  if (text_.find('*') == std::string::npos) return has_components(module, text_);
  return fnmatch(("*." + text_ + ".*").c_str(), ("." + module + ".").c_str(), 0) == 0;
}

}  // namespace expertly
