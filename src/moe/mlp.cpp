#include "moe/mlp.h"

namespace expertly {

Mlp::Mlp(Layout& layout, const std::string& prefix, int hidden, int inner, const Activation& activation,
         const Options& options)
    : ranks_(layout.ranks()), whole_(options.whole), share_{0, inner}, activation_(activation) {
  const bool bias = options.bias;
  if (!whole_) share_ = ranks_.share(inner, layout.granule(prefix, {"up_proj", "down_proj"}));
  std::vector<Module> parts = {Module::by_rows(prefix + "up_proj", share_, inner, 1, bias)};
  if (activation.gated())
    parts.insert(parts.begin(), Module::by_rows(prefix + "gate_proj", share_, inner, 1, bias));
  up_ = layout.stack(
      parts, hidden,
      {.module = options.fused ? prefix + "gate_up_proj" : "", .parts = static_cast<int>(parts.size())});
  down_ = layout.linear({prefix + "down_proj", hidden, bias, Shard::of(Shard::Axis::cols, share_, inner)},
                        share_.count);
}

void Mlp::emit(Program& program, int tokens, const bf16* x, bf16* y) const {
  program.add(op(tokens, x, y));
  ranks_.all_reduce(program, y, int64_t{tokens} * down_.rows, share_.parts);
}

}  // namespace expertly
