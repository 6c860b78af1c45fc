#include "model/mixers/compressor.h"

#include <bit>

namespace expertly {

HeadsOp in_place(const HeadRule& rule, const Batch& batch, Rows x, int heads, int width) {
  return {rule, batch.tokens, heads, width, batch.positions, x.data, x.stride, x.data, x.stride};
}

Compressor::Compressor(Layout& layout, const Shape& shape) : shape_(shape) {
  inputs_ = entries_ =
      layout.cache({.heads = 1, .width = shape.width, .dtype = shape.dtype, .tokens_per_entry = shape.block});
  if (!pools()) return;
  // A draft head's first round goes back one token.
  const int window = shape.block * (shape.overlaps ? 2 : 1) + 1;
  inputs_ =
      layout.cache({.keep = CacheSpec::Keep::window, .window = window, .heads = 1, .width = input_width()});
}

BlockCache Compressor::emit(Program& program, const Step& step, Rows values, Rows gates) const {
  const auto view = [&](int cache, int width, unsigned block) {
    return BlockCache{step.caches[cache].batch, step.caches[cache].data, width, std::countr_zero(block)};
  };
  const BlockCache inputs = view(inputs_, input_width(), 1);
  const auto store = [&](const HeadRule& rule, Rows x, int column) {
    HeadsOp op = in_place(rule, inputs.batch, x, this->values() / shape_.width, shape_.width);
    op.y = inputs.entry(0) + column;
    op.y_stride = inputs.width;
    op.y_rows = inputs.batch.cache_slots;
    program.add(op);
  };
  store(shape_.input_rule, values, 0);
  if (!pools()) return inputs;
  if (shape_.bias) store({}, gates, this->values());
  BlockCache entries = view(entries_, shape_.width, shape_.block);
  entries.dtype = shape_.dtype;
  entries.split = shape_.split;
  const Program::Scope scope(program);
  bf16* staged =
      entries.is_fp8() ? program.buffers().take<bf16>(size_t{1} * step.tokens * shape_.width) : nullptr;
  program.add(PoolOp{inputs, entries, shape_.bias, shape_.overlaps, shape_.rule, staged});
  return entries;
}

}  // namespace expertly
