#include "model/attention.h"

#include <algorithm>

#include "moe/mlp.h"

namespace expertly {
namespace {

constexpr float kLatentNormEps = 1e-6F;  // whatever rms_norm_eps says

}  // namespace

struct Attention::Buffers {
  bf16* inputs;
  bf16* expanded;  // MLA's queries, after their second projection
  bf16* queries;
  bf16* mixed;
  bf16* values;  // MLA's, out of the latent space

  Buffers(Carver& scratch, const Attention& layer, size_t tokens)
      : inputs(scratch.take<bf16>(tokens * layer.inputs_.width)),
        expanded(scratch.take<bf16>(tokens * layer.query_up_.rows)),
        queries(scratch.take<bf16>(tokens * layer.core_.heads * layer.core_.key_width)),
        mixed(scratch.take<bf16>(tokens * layer.core_.heads * layer.core_.value_width)),
        values(scratch.take<bf16>(tokens * layer.core_.heads * layer.value_up_.rows)) {}
};

Attention::Attention(Layout& layout, const std::string& prefix, const ModelSpec& model, int window)
    : backend_(&layout.backend()), spec_(model.attention), eps_(model.eps) {
  core_ = {.heads = spec_.heads, .scale = spec_.scale, .window = window};
  if (spec_.latent) {
    declare_latent(layout, prefix, model);
  } else {
    declare_grouped(layout, prefix, model.hidden_size);
  }
  const int head_output = spec_.latent ? spec_.latent->value_width : spec_.head_width;
  output_ =
      layout.linear({prefix + "o_proj", model.hidden_size, spec_.output_bias}, spec_.heads * head_output);
  if (spec_.sinks) core_.sinks = layout.vector(prefix + "sinks", spec_.heads, Slot::Kind::offset);
  layout.require("this model", backend_->why_not(core_));
}

void Attention::declare_grouped(Layout& layout, const std::string& prefix, int hidden) {
  const int width = spec_.head_width;
  const int queries = spec_.heads * width;
  const int keys = spec_.kv_heads * width;
  inputs_ = layout.side_by_side({{prefix + "q_proj", queries, spec_.qkv_bias},
                                 {prefix + "k_proj", keys, spec_.qkv_bias},
                                 {prefix + "v_proj", keys, spec_.qkv_bias}},
                                hidden);
  if (spec_.qk_norm != AttentionSpec::QkNorm::none) {
    const bool each = spec_.qk_norm == AttentionSpec::QkNorm::each_head;
    query_norm_ = layout.vector(prefix + "q_norm", each ? width : queries);
    key_norm_ = layout.vector(prefix + "k_norm", each ? width : keys);
  }
  core_.cache = {nullptr, spec_.kv_heads, 2 * width};
  core_.key_width = core_.value_column = core_.value_width = width;
}

void Attention::declare_latent(Layout& layout, const std::string& prefix, const ModelSpec& model) {
  const auto [query_rank, rank, nope, rope, value] = *spec_.latent;
  const int queries = spec_.heads * spec_.head_width;
  const Module first = query_rank > 0 ? Module{prefix + "q_a_proj", query_rank, spec_.qkv_bias}
                                      : Module{prefix + "q_proj", queries};
  inputs_ = layout.side_by_side({first, {prefix + "kv_a_proj_with_mqa", rank + rope, spec_.qkv_bias}},
                                model.hidden_size);
  if (query_rank > 0) {
    query_norm_ = layout.vector(prefix + "q_a_layernorm", query_rank);
    query_up_ = layout.linear({prefix + "q_b_proj", queries}, query_rank);
  }
  key_norm_ = layout.vector(prefix + "kv_a_layernorm", rank);
  const Weights stored =
      layout.linear({prefix + "kv_b_proj", spec_.heads * (nope + value)}, rank, Slot::Kind::precise);
  key_up_ = layout.derived({.experts = spec_.heads, .rows = rank, .cols = nope});
  value_up_ = layout.derived({.experts = spec_.heads, .rows = value, .cols = rank});
  layout.after_loading(Absorb{stored, key_up_, value_up_});
  core_.cache = {nullptr, 1, rank + rope};
  core_.key_width = rank + rope;
  core_.value_width = rank;
  expansion_.emplace(*backend_,
                     ExpandedAttentionOp{.absorbed = core_, .key_width = nope, .value_width = value}, stored,
                     model.max_positions);
}

size_t Attention::scratch_bytes(int tokens) const {
  AttentionOp core = core_;
  core.batch.tokens = tokens;
  size_t most = std::max(backend_->scratch_bytes(core), expansion_ ? expansion_->scratch_bytes() : 0);
  for (const Weights& weights : {output_, query_up_, key_up_, value_up_})
    most = std::max(most, backend_->scratch_bytes(LinearOp{weights, tokens}));
  for (const auto& part : inputs_.products)
    most = std::max(most, backend_->scratch_bytes(LinearOp{part.first, tokens}));
  return carved_size<Buffers>(*this, tokens) + most;
}

void Attention::attend_grouped(RopeAttentionOp op, const Buffers& buffers, Context context) const {
  RopeOp& rope = op.rope;
  const int width = spec_.head_width;
  const auto part = [&](int index, int heads, const float* norm) {
    bf16* x = buffers.inputs + inputs_.columns[index];
    if (norm && spec_.qk_norm == AttentionSpec::QkNorm::all_heads) {
      backend_->run(NormOp{norm, eps_, rope.batch.tokens, heads * width, x, inputs_.width, x, inputs_.width},
                    context);
      norm = nullptr;
    }
    const bool is_value = index == 2;
    return RopeOp::Part{x, inputs_.width, width, heads, width, norm, !is_value, is_value ? width : 0};
  };
  rope.query = part(0, spec_.heads, query_norm_);
  rope.key = part(1, spec_.kv_heads, key_norm_);
  rope.value = part(2, spec_.kv_heads, nullptr);
  backend_->run(op, context);
}

void Attention::attend_latent(RopeAttentionOp op, const Buffers& buffers, Context context) const {
  RopeOp& rope = op.rope;
  const auto [query_rank, rank, nope, rotary, value] = *spec_.latent;
  const int tokens = rope.batch.tokens;
  bf16* queries = buffers.inputs;
  int64_t stride = inputs_.width;
  if (query_rank > 0) {
    backend_->run(NormOp{query_norm_, kLatentNormEps, tokens, query_rank, queries, stride, queries, stride},
                  context);
    backend_->run(LinearOp{query_up_, tokens, queries, stride, buffers.expanded, query_up_.rows}, context);
    queries = buffers.expanded;
    stride = query_up_.rows;
  }
  const bf16* latent = buffers.inputs + inputs_.columns[1];
  rope.query = {queries + nope, stride, spec_.head_width, spec_.heads, rotary, nullptr, true, rank};
  rope.key = {latent + rank, inputs_.width, 0, 1, rotary, nullptr, true, rank};
  rope.value = {latent, inputs_.width, 0, 1, rank, key_norm_, false, 0};
  rope.eps = kLatentNormEps;

  AttentionOp& absorbed = op.attention;
  const bool expands = !absorbed.batch_invariant && expansion_->pays(absorbed.batch);
  if (expands) {
    backend_->run(rope, context);
    expansion_->attend(absorbed, queries, stride, buffers.values, context);
    absorbed.batch = absorbed.batch.without_prompts();
    if (absorbed.batch.tokens == 0) return;
  }
  const auto by_heads = [&](const Weights& weights, const bf16* x, int64_t x_stride, int x_step, bf16* y,
                            int y_step) {
    return LinearOp{.weights = weights,
                    .tokens = absorbed.batch.tokens,
                    .x = x,
                    .x_stride = x_stride,
                    .y = y,
                    .y_stride = int64_t{spec_.heads} * y_step,
                    .x_step = x_step,
                    .y_step = y_step};
  };
  backend_->run(by_heads(key_up_, queries, stride, spec_.head_width, buffers.queries, core_.key_width),
                context);
  op.projection =
      by_heads(value_up_, buffers.mixed, int64_t{spec_.heads} * rank, rank, buffers.values, value);
  if (!expands) return backend_->run(op, context);
  backend_->run(absorbed, context);
  backend_->run(*op.projection, context);
}

void Attention::forward(const AttentionStep& step, bf16* cache, const NormOp& norm, bf16* y,
                        Context context) const {
  const int tokens = step.batch.tokens;
  Carver scratch(context.scratch);
  const Buffers buffers(scratch, *this, tokens);
  context.scratch = scratch.rest();
  for (const auto& [weights, column] : inputs_.products) {
    const LinearOp linear{weights, tokens, norm.y, weights.cols, buffers.inputs + column, inputs_.width};
    if (column == 0) {
      backend_->run(NormedLinearOp{norm, linear}, context);
    } else {
      backend_->run(linear, context);
    }
  }

  AttentionOp core = core_;
  core.batch = step.batch;
  core.batch_invariant = step.batch_invariant;
  core.cache.data = cache;
  core.cache.pages = step.cache_pages;
  core.queries = buffers.queries;
  core.y = buffers.mixed;
  const RopeOp rope{.batch = step.batch,
                    .rope = step.rope,
                    .eps = eps_,
                    .clip = spec_.clip,
                    .queries = buffers.queries,
                    .query_width = core.key_width,
                    .cache = core.cache};
  if (spec_.latent) {
    attend_latent({rope, core}, buffers, context);
  } else {
    attend_grouped({rope, core}, buffers, context);
  }
  backend_->run(product(output_, tokens, spec_.latent ? buffers.values : buffers.mixed, y), context);
}

}  // namespace expertly
