#include "ops/backend.h"

#include <algorithm>

namespace expertly {

void Backend::run(const NormedLinearOp& op, Context context) const {
  run(op.norm, context);
  run(op.linear, context);
}

size_t Backend::scratch_bytes(const MlpOp& op) const {
  Carver scratch;
  scratch.take<bf16>(static_cast<size_t>(op.tokens) * op.up.rows);
  return scratch.used() +
         std::max(scratch_bytes(LinearOp{op.up, op.tokens}), scratch_bytes(LinearOp{op.down, op.tokens}));
}

void Backend::run(const MlpOp& op, Context context) const {
  Carver scratch(context.scratch);
  bf16* inner = scratch.take<bf16>(static_cast<size_t>(op.tokens) * op.up.rows);
  context.scratch = scratch.rest();
  run(product(op.up, op.tokens, op.x, inner, op.activation), context);
  run(product(op.down, op.tokens, inner, op.y), context);
}

size_t Backend::scratch_bytes(const MoeOp& op) const {
  return std::max({op.route ? scratch_bytes(*op.route) : 0, op.shared ? scratch_bytes(*op.shared) : 0,
                   scratch_bytes(op.experts)});
}

void Backend::run(const MoeOp& op, Context context) const {
  if (op.norm) run(*op.norm, context);
  if (op.route) run(*op.route, context);
  if (op.shared) run(*op.shared, context);
  run(op.experts, context);
}

void Backend::run(const RopeAttentionOp& op, Context context) const {
  run(op.rope, context);
  run(op.attention, context);
  if (op.projection) run(*op.projection, context);
}

}  // namespace expertly
