#include "ops/backend.h"

namespace expertly {

Program parts_of(const MlpOp& op, std::byte* scratch) {
  Program program(scratch);
  bf16* inner = program.buffers().take<bf16>(static_cast<size_t>(op.tokens) * op.up.rows);
  program.add(product(op.up, op.tokens, op.x, inner, op.activation));
  program.add(product(op.down, op.tokens, inner, op.y));
  return program;
}

Program parts_of(const MoeOp& op, std::byte* scratch) {
  Program program(scratch);
  if (op.route) program.add(*op.route);
  if (op.shared) program.add(*op.shared);
  program.add(op.experts);
  return program;
}

}  // namespace expertly
