#include "model/decoder.h"

#include <algorithm>

#include "core/check.h"

namespace expertly {
namespace {

// The tensors that a checkpoint may hold and the decoder does not use.
void skip_unused(SlotTable& table, const ModelSpec& spec) {
  std::vector<std::string> prefixes = {"mtp.",          "model.mtp.",    "vision_tower.",
                                       "vision_model.", "mm_projector.", "multi_modal_projector."};
  for (int i = 0; i < std::min(spec.prediction_layers, 16); ++i)
    prefixes.push_back(fmt::format("model.layers.{}.", spec.layers.size() + i));
  table.skip([prefixes, tied = spec.tied_embeddings](std::string_view module) {
    return (tied && module == "lm_head") || std::ranges::any_of(prefixes, [&](const std::string& prefix) {
             return module.starts_with(prefix);
           });
  });
}

}  // namespace

struct Decoder::Buffers {
  float*
      residual;  // a single token's stream alternates between two rows, so that any kernel can normalise it
  bf16* branch;

  Buffers(Carver& scratch, size_t tokens, size_t width)
      : residual(scratch.take<float>(max<size_t>(tokens, 2) * width)),
        branch(scratch.take<bf16>(tokens * width)) {}
};

Decoder::Decoder(Layout& layout, const ModelSpec& spec)
    : backend_(&layout.backend()), ranks_(layout.ranks()), spec_(spec), heads_(Heads::of(layout, spec)) {
  embedding_ = layout.fixed(Format::bf16, {{"model.embed_tokens", spec.vocab_size}}, spec.hidden_size);
  const RopeSpec& rope = spec.attention.rope;
  rope_ = {layout.constant(rope.frequencies), 2 * static_cast<int>(rope.frequencies.size()), rope.interleaved,
           rope.amplitude};
  for (int i = 0; i < std::ssize(spec.layers); ++i) {
    layers_.push_back(declare_layer(layout, i));
    heads_.locate(layout.table(), fmt::format("model.layers.{}.self_attn.", i), spec.attention);
  }
  final_norm_ = layout.vector("model.norm", spec.hidden_size);
  head_ = spec.tied_embeddings
              ? embedding_
              : layout.linear({"lm_head", spec.vocab_size}, spec.hidden_size, Slot::Kind::precise);
  skip_unused(layout.table(), spec);
}

Decoder::Layer Decoder::declare_layer(Layout& layout, int index) const {
  const std::string prefix = fmt::format("model.layers.{}.", index);
  const int hidden = spec_.hidden_size;
  using Either = decltype(Layer::mlp);
  return {layout.vector(prefix + "input_layernorm", hidden),
          Attention(layout, prefix + "self_attn.", heads_.narrowed(spec_), spec_.layers[index].window),
          layout.vector(prefix + "post_attention_layernorm", hidden),
          spec_.layers[index].has_experts
              ? Either(MoeBlock(layout, prefix + spec_.names.block + ".", spec_.moe, spec_.names))
              : Either(Mlp(layout, prefix + "mlp.", hidden, spec_.dense_size, spec_.moe.activation,
                           spec_.dense_bias))};
}

int Decoder::experts_per_token() const {
  return static_cast<int>(std::ranges::count_if(spec_.layers, &LayerSpec::has_experts)) *
         spec_.moe.routing.top_k;
}

size_t Decoder::page_bytes() const {
  const KvCache cache = layers_.front().attention.cache_shape();
  return sizeof(bf16) * layers_.size() * kPageTokens * cache.heads * cache.width;
}

size_t Decoder::scratch_bytes(int tokens, int head_rows) const {
  size_t most = std::max(backend_->scratch_bytes(LinearOp{head_, head_rows}),
                         ranks_.scratch_bytes(int64_t{tokens} * spec_.hidden_size));
  for (const Layer& layer : layers_) {
    most = std::max({most, layer.attention.scratch_bytes(tokens),
                     std::visit([&](const auto& mlp) { return mlp.scratch_bytes(tokens); }, layer.mlp)});
  }
  return carved_size<Buffers>(tokens, spec_.hidden_size) + most;
}

void Decoder::forward(const Pass& pass, Context context) const {
  const int tokens = pass.batch.tokens;
  const int hidden = spec_.hidden_size;
  Carver scratch(context.scratch);
  const Buffers buffers(scratch, tokens, hidden);
  context.scratch = scratch.rest();

  // Each norm first adds what came before it to the residual stream: the embedding, and then a branch.
  NormOp norm{.eps = spec_.eps,
              .tokens = tokens,
              .width = hidden,
              .x = reinterpret_cast<const bf16*>(embedding_.codes),
              .x_stride = hidden,
              .y = pass.hidden,
              .y_stride = hidden,
              .residual = buffers.residual,
              .x_scale = spec_.embedding_scale,
              .token_ids = pass.token_ids};
  float* other_row = buffers.residual + hidden;
  const auto next_norm = [&](const float* weight) {
    norm.weight = weight;
    const NormOp next = norm;
    norm.x = buffers.branch;
    norm.x_scale = spec_.branch_scale;
    norm.token_ids = nullptr;
    if (tokens == 1) {
      norm.earlier_residual = norm.residual;
      std::swap(norm.residual, other_row);
    }
    return next;
  };

  const AttentionStep step{pass.batch, rope_, pass.cache_pages, pass.batch_invariant};
  bf16* cache = pass.cache;
  int* experts = pass.experts;
  for (const Layer& layer : layers_) {
    layer.attention.forward(step, cache, next_norm(layer.attention_norm), buffers.branch, context);
    ranks_.all_reduce(buffers.branch, int64_t{tokens} * hidden, heads_.queries.parts, context);
    if (pass.observer) pass.observer(pass.hidden, buffers.branch);
    cache += page_bytes() / layers_.size() / sizeof(bf16) * pass.cache_pages;
    const NormOp mlp_norm = next_norm(layer.mlp_norm);
    if (const auto* moe = std::get_if<MoeBlock>(&layer.mlp)) {
      moe->forward(tokens, pass.hidden, buffers.branch, context, experts, mlp_norm);
      experts += int64_t{tokens} * spec_.moe.routing.top_k;
    } else {
      backend_->run(mlp_norm, context);
      std::get<Mlp>(layer.mlp).forward(tokens, pass.hidden, buffers.branch, context);
    }
    if (pass.observer) pass.observer(pass.hidden, buffers.branch);
  }
  backend_->run(next_norm(final_norm_), context);
}

void Decoder::head(const Pass& pass, const int* tokens, int rows, float* logits, Context context) const {
  backend_->run(LinearOp{.weights = head_,
                         .tokens = rows,
                         .x = pass.hidden,
                         .x_stride = spec_.hidden_size,
                         .y = logits,
                         .y_stride = spec_.vocab_size,
                         .y_dtype = DType::f32,
                         .scale = spec_.logit_scale,
                         .x_rows = tokens},
                context);
}

}  // namespace expertly
