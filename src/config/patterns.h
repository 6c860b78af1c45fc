// The patterns by which a quantisation config names modules.
#pragma once

#include <memory>
#include <string>

namespace expertly {

// A name, which may have * wildcards, or a regular expression after "re:". A name matches whole components,
// so that mlp.gate does not catch mlp.gate_proj.
class ModulePattern {
 public:
  ModulePattern(std::string text);  // NOLINT(*-explicit-*)

  bool matches(const std::string& module) const;
  bool operator==(const ModulePattern& other) const { return text_ == other.text_; }

 private:
  class Expression;

  bool matches_as_spelt(const std::string& module) const;

  std::string text_;
  std::shared_ptr<const Expression> expression_;
};

}  // namespace expertly
