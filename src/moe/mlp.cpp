#include "moe/mlp.h"

namespace expertly {

Mlp::Mlp(Layout& layout, const std::string& prefix, int hidden, int inner, const Activation& activation,
         bool bias)
    : backend_(&layout.backend()), activation_(activation) {
  std::vector<Module> parts = {{prefix + "up_proj", inner, bias}};
  if (activation.gated()) parts.insert(parts.begin(), {prefix + "gate_proj", inner, bias});
  up_ = layout.stack(parts, hidden, {.parts = static_cast<int>(parts.size())});
  down_ = layout.linear({prefix + "down_proj", hidden, bias}, inner);
}

}  // namespace expertly
