#include "moe/mlp.h"

namespace expertly {

Mlp::Mlp(Layout& layout, const std::string& prefix, int hidden, int inner, const Activation& activation,
         bool bias, bool whole)
    : backend_(&layout.backend()),
      ranks_(layout.ranks()),
      whole_(whole),
      share_{0, inner},
      activation_(activation) {
  const std::string up = prefix + "up_proj";
  const std::string down = prefix + "down_proj";
  if (!whole && ranks_.size() > 1)
    share_ = ranks_.share(inner, max(layout.granule(up), layout.granule(down)));
  std::vector<Module> parts = {{up, share_.count, bias}};
  if (activation.gated()) parts.insert(parts.begin(), {prefix + "gate_proj", share_.count, bias});
  up_ = layout.stack(parts, hidden, {.parts = static_cast<int>(parts.size())});
  down_ = layout.linear({down, hidden, bias}, share_.count);
  if (share_.parts == 1) return;
  for (const Module& part : parts) layout.table().cut_rows(part.name, share_.first, inner);
  layout.table().cut_cols(down, share_.first, inner);
}

size_t Mlp::scratch_bytes(int tokens) const {
  return max(backend_->scratch_bytes(op(tokens)), ranks_.scratch_bytes(int64_t{tokens} * down_.rows));
}

void Mlp::forward(int tokens, const bf16* x, bf16* y, Context context) const {
  backend_->run(op(tokens, x, y), context);
  ranks_.all_reduce(y, int64_t{tokens} * down_.rows, share_.parts, context);
}

}  // namespace expertly
