// What sets each family's config apart. model_spec.cpp reads what they all share.
#pragma once

#include <algorithm>

#include "config/model_spec.h"

namespace expertly {

struct Family {
  std::string_view model_type;
  void (*experts)(const Json&, ModelSpec&);
  void (*decoder)(const Json&, ModelSpec&) = nullptr;  // null where only the MoE blocks run
  double default_eps = 1e-6;
};

// Throws unless the config's model_type is known, and runs in this scope.
const Family& find_family(const Json& config, Scope scope);

inline float real(double value) { return static_cast<float>(value); }

// Calls set(layer, its entry) if the config has this list.
template <class Set>
void read_layer_list(const Json& config, const char* key, ModelSpec& spec, const Set& set) {
  const std::vector<std::string> kinds = config.texts(key);
  if (!kinds.empty() && kinds.size() < spec.layers.size())
    config.reject(key, "as long as the model has layers");
  for (size_t i = 0; i < std::min(kinds.size(), spec.layers.size()); ++i) set(spec.layers[i], kinds[i]);
}

}  // namespace expertly
