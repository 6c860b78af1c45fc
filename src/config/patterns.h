// The patterns by which a quantisation config names modules.
#pragma once

#include <string>

namespace expertly {

// A pattern is a name, which may have * wildcards, or a regular expression after "re:". A name matches whole
// components, so that mlp.gate does not catch mlp.gate_proj.
bool matches_module(const std::string& pattern, const std::string& module);

}  // namespace expertly
