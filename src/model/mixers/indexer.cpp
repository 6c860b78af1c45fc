#include "model/mixers/indexer.h"

#include <bit>

#include "core/check.h"

namespace expertly {

using Norm = HeadRule::Norm;

Compressor::Shape declare_compressor(Layout& layout, const std::string& prefix, int block, int width,
                                     bool overlaps, float eps, const Rope& rope) {
  return {.block = block,
          .width = width,
          .bias = layout.offsets(prefix + "ape", block, width * (overlaps ? 2 : 1)),
          .overlaps = overlaps,
          .rule = {Norm::rms, layout.vector(prefix + "norm", width), nullptr, eps, rope, width - rope.width}};
}

Indexer::Indexer(Layout& layout, const std::string& prefix, int hidden, int query_latent,
                 const IndexerSpec& spec)
    : spec_(spec), query_rule_{.rope = layout.rope(spec.rope)} {
  if (spec.shared) return;
  layout.require("this model", layout.backend().why_not(SelectOp{{.width = spec.width}, spec.heads}));
  using Kind = IndexerSpec::Kind;
  keys_ = {layout, spec.kind == Kind::deepseek ? declare_deepseek(layout, prefix, hidden)
                   : spec.kind == Kind::qwen   ? declare_qwen(layout, prefix, hidden)
                                               : declare_compressed(layout, prefix, hidden)};
  if (spec.kind != Kind::qwen)
    query_up_ = layout.linear({prefix + "wq_b", spec.heads * spec.width}, query_latent);
}

Compressor::Shape Indexer::declare_deepseek(Layout& layout, const std::string& prefix, int hidden) {
  std::vector inputs{Module{prefix + "wk", spec_.width},
                     Module{prefix + "weights_proj", spec_.heads}.kept_precise()};
  if (spec_.gated) inputs.push_back(Module{prefix + "index_kpool_compress_gate", spec_.width}.kept_precise());
  inputs_ = layout.side_by_side(inputs, hidden);
  if (spec_.gated) layout.table().make_last_bare();
  weight_column_ = inputs_.columns[1];
  gate_column_ = inputs_.columns.back();
  const auto [gain, bias] = layout.gain_and_bias(prefix + "k_norm", spec_.width);
  return {.block = spec_.block,
          .width = spec_.width,
          .input_rule = {Norm::layer, gain, bias, spec_.eps, query_rule_.rope},
          .bias = spec_.gated ? layout.offsets(prefix + "index_kpool_compress_ape", spec_.block, spec_.width)
                              : nullptr};
}

Compressor::Shape Indexer::declare_qwen(Layout& layout, const std::string& prefix, int hidden) {
  key_column_ = spec_.heads * spec_.width;
  inputs_ = layout.side_by_side({Module{prefix + "index_qk_proj", key_column_ + spec_.width}.kept_precise()},
                                hidden);
  const auto rule_of = [&](const char* norm) {
    return HeadRule{Norm::rms, layout.gain(prefix + norm, spec_.width, true), nullptr, spec_.eps,
                    query_rule_.rope};
  };
  query_rule_ = rule_of("q_layernorm");
  return {.block = spec_.block, .width = spec_.width, .rule = rule_of("k_layernorm")};
}

Compressor::Shape Indexer::declare_compressed(Layout& layout, const std::string& prefix, int hidden) {
  inputs_ = layout.side_by_side({Module{prefix + "compressor.wkv", 2 * spec_.width}.kept_precise(),
                                 Module{prefix + "compressor.wgate", 2 * spec_.width}.kept_precise(),
                                 Module{prefix + "weights_proj", spec_.heads}.kept_precise()},
                                hidden);
  gate_column_ = inputs_.columns[1];
  weight_column_ = inputs_.columns[2];
  query_rule_.rotary_column = spec_.width - query_rule_.rope.width;
  return declare_compressor(layout, prefix + "compressor.", spec_.block, spec_.width, true, spec_.eps,
                            query_rule_.rope);
}

// The models also multiply the scores by positive constants, which changes no choice.
Selection Indexer::emit(Program& program, const Step& step, const bf16* x, Rows query_latent) const {
  const size_t tokens = step.tokens;
  int* chosen = step.chosen ? step.chosen : program.buffers().take<int>(tokens * spec_.budget);
  const Selection selection{chosen, spec_.budget, std::countr_zero<unsigned>(spec_.block)};
  if (spec_.shared) return selection;

  const Program::Scope scope(program);
  bf16* inputs = program.buffers().take<bf16>(tokens * inputs_.width);
  inputs_.emit(program, step.tokens, x, inputs);
  const BlockCache keys = keys_.emit(program, step, {inputs + key_column_, inputs_.width},
                                     {inputs + gate_column_, inputs_.width});
  if (step.only_caches) return selection;

  Rows queries{inputs, inputs_.width};
  if (query_up_) {
    queries = {program.buffers().take<bf16>(tokens * query_up_->rows), query_up_->rows};
    program.add(LinearOp{*query_up_, step.tokens, query_latent.data, query_latent.stride, queries.data,
                         queries.stride});
  }
  if (query_rule_.rope.width > 0 || query_rule_.norm != Norm::none)
    program.add(in_place(query_rule_, keys.batch, queries, spec_.heads, spec_.width));
  program.add(SelectOp{keys, spec_.heads, spec_.budget, queries.data, queries.stride,
                       weight_column_ ? inputs + *weight_column_ : nullptr, inputs_.width, chosen});
  return selection;
}

std::string Indexer::describe() const {
  return spec_.block == 1 ? fmt::format("the best {} tokens", spec_.budget)
                          : fmt::format("the best {} blocks of {}", spec_.budget, spec_.block);
}

}  // namespace expertly
