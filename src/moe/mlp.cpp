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

size_t Mlp::scratch_bytes(int tokens) const {
  Carver scratch;
  scratch.take<bf16>(static_cast<size_t>(tokens) * up_.rows);
  return scratch.used() + greater(backend_->scratch_bytes(LinearOp{up_, tokens}),
                                  backend_->scratch_bytes(LinearOp{down_, tokens}));
}

void Mlp::forward(int tokens, const bf16* x, bf16* y, Context context) const {
  Carver scratch(context.scratch);
  bf16* inner = scratch.take<bf16>(static_cast<size_t>(tokens) * up_.rows);
  context.scratch = scratch.rest();
  backend_->run(product(up_, tokens, x, inner, activation_), context);
  backend_->run(product(down_, tokens, inner, y), context);
}

}  // namespace expertly
