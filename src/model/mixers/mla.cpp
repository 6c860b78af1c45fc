// Multi-head latent attention. The cache holds one latent and one rotary key for each token. Decoding uses
// the absorbed form, in which queries go into the latent space and values come out of it; prefill expands the
// latents into keys and values instead, where that is less arithmetic. With an indexer, each token sees only
// some of the others, always in the absorbed form.
#include <numeric>

#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/expansion.h"
#include "model/mixers/heads.h"
#include "model/mixers/indexer.h"

namespace expertly {
namespace {

// Sparse attention takes a long step in slices of this many tokens times heads, which bounds its buffers.
constexpr int kSliceRows = 1 << 18;

class Mla final : public Mixer {
 public:
  Mla(Layout& layout, const std::string& prefix, const ModelSpec& model, const MlaSpec& spec)
      : spec_(spec), ranks_(layout.ranks()), rope_(layout.rope(spec.rope)) {
    const int latent = spec.kv_latent;
    const int entry = latent + spec.rope_width;
    heads_ = share_of_heads(
        spec.heads, std::gcd(spec.key_width(), std::gcd(spec.nope_width, spec.value_width)),
        layout.granule(prefix, {"q_proj", "q_b_proj", "kv_b_proj", "o_proj"}), ranks_.rank(), ranks_.size());
    const auto by_heads = [&](const char* name, int width) {
      return Module::by_rows(prefix + name, heads_, spec.heads, width);
    };

    const Module first = spec.query_latent > 0 ? Module{prefix + "q_a_proj", spec.query_latent, spec.bias}
                                               : by_heads("q_proj", spec.key_width());
    std::vector<Module> inputs{first, {prefix + "kv_a_proj_with_mqa", entry, spec.bias}};
    if (spec.gated) inputs.push_back(by_heads("g_proj", spec.value_width));
    inputs_ = layout.side_by_side(inputs, model.hidden_size);
    if (spec.query_latent > 0) {
      query_norm_ = layout.vector(prefix + "q_a_layernorm", spec.query_latent);
      query_up_ = layout.linear(by_heads("q_b_proj", spec.key_width()), spec.query_latent);
    }
    latent_norm_ = layout.vector(prefix + "kv_a_layernorm", latent);
    const Weights stored =
        layout.linear(by_heads("kv_b_proj", spec.nope_width + spec.value_width), latent, Slot::Kind::precise);
    key_up_ = layout.derived({.experts = heads_.count, .rows = latent, .cols = spec.nope_width});
    value_up_ = layout.derived({.experts = heads_.count, .rows = spec.value_width, .cols = latent});
    layout.after_loading(Absorb{stored, key_up_, value_up_});
    output_ = layout.linear({prefix + "o_proj", model.hidden_size, spec.bias,
                             Shard::of(Shard::Axis::cols, heads_, spec.heads, spec.value_width)},
                            heads_.count * spec.value_width);

    absorbed_ = {.cache = {.heads = 1, .width = entry, .dtype = model.kv_dtype, .split = latent},
                 .heads = heads_.count,
                 .key_width = entry,
                 .value_width = latent,
                 .scale = spec.scale};
    if (spec.indexer) {
      layout.require("this model", layout.backend().why_not(SparseAttentionOp{absorbed_}));
      indexer_.emplace(layout, prefix + "indexer.", model.hidden_size, spec.query_latent, *spec.indexer);
    } else {
      layout.require("this model", layout.backend().why_not(absorbed_));
      expansion_ =
          Expansion(layout.backend(),
                    {.absorbed = absorbed_, .key_width = spec.nope_width, .value_width = spec.value_width},
                    stored, model.max_positions);
    }
    cache_ = layout.cache({.heads = 1, .width = entry, .dtype = model.kv_dtype});
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    const Rows inputs = take_rows(program, step.tokens, inputs_.width);
    bf16* values = take_rows(program, step.tokens, output_.cols).data;
    inputs_.emit(program, step.tokens, x, inputs.data);
    if (spec_.query_latent > 0) {
      program.add(NormOp{query_norm_, spec_.eps, step.tokens, spec_.query_latent, inputs.data, inputs.stride,
                         inputs.data, inputs.stride});
    }
    if (indexer_) {
      emit_sparse(program, step, inputs, indexer_->emit(program, step, x, inputs), values);
    } else {
      emit_dense(program, step, inputs, values);
    }
    if (step.only_caches) return;
    if (spec_.gated) {
      program.add(GateOp{.tokens = step.tokens,
                         .heads = heads_.count,
                         .width = spec_.value_width,
                         .y = values,
                         .gate = {inputs.data + inputs_.columns.back(), inputs.stride, spec_.value_width}});
    }
    program.add(product(output_, step.tokens, values, y));
    ranks_.all_reduce(program, y, int64_t{step.tokens} * output_.rows, heads_.parts);
  }

  std::string describe() const override {
    return fmt::format("MLA, {} heads, latent {} + rotary {}{}", spec_.heads, spec_.kv_latent,
                       spec_.rope_width, indexer_ ? ", over " + indexer_->describe() : "");
  }

 private:
  static Rows take_rows(Program& program, int tokens, int width) {
    return {program.buffers().take<bf16>(size_t{1} * tokens * width), width};
  }

  Rows emit_queries(Program& program, int tokens, Rows inputs) const {
    if (spec_.query_latent == 0) return inputs;
    const Rows queries = take_rows(program, tokens, query_up_.rows);
    program.add(LinearOp{query_up_, tokens, inputs.data, inputs.stride, queries.data, queries.stride});
    return queries;
  }

  void emit_dense(Program& program, const Step& step, Rows inputs, bf16* values) const {
    bf16* absorbed_queries = take_rows(program, step.tokens, heads_.count * absorbed_.key_width).data;
    const Rows mixed = take_rows(program, step.tokens, heads_.count * absorbed_.value_width);
    const Rows queries = emit_queries(program, step.tokens, inputs);
    AttentionOp absorbed = step.attention(absorbed_, cache_, absorbed_queries, mixed.data);
    const RopeOp rope = rope_op(absorbed, queries, inputs.data + inputs_.columns[1], absorbed_queries);
    if (step.only_caches) return program.add(rope);
    program.reserve(expansion_.scratch_bytes(absorbed.batch.max_length));
    const bool expands = !step.batch_invariant && expansion_.pays(absorbed.batch);
    if (expands) {
      program.add(rope);
      expansion_.emit(program, absorbed, queries.data, queries.stride, values);
      absorbed.batch = absorbed.batch.without_prompts();
    }
    if (const int tokens = absorbed.batch.tokens; tokens > 0) {
      program.add(
          by_heads(key_up_, tokens, queries, spec_.key_width(), absorbed_queries, absorbed.key_width));
      if (!expands) program.add(rope);
      program.add(absorbed);
      program.add(by_heads(value_up_, tokens, mixed, spec_.kv_latent, values, spec_.value_width));
    }
  }

  // A slice writes its entries before it attends, and sees none of a later slice's.
  void emit_sparse(Program& program, const Step& step, Rows inputs, const Selection& selection,
                   bf16* values) const {
    const int most = max(kSliceRows / heads_.count, 1);
    for (int first = 0; first < step.tokens; first += most) {
      const Program::Scope scope(program);
      const int tokens = min(most, step.tokens - first);
      const Rows own{inputs.data + first * inputs.stride, inputs.stride};
      bf16* absorbed_queries = take_rows(program, tokens, heads_.count * absorbed_.key_width).data;
      const Rows mixed = take_rows(program, tokens, heads_.count * absorbed_.value_width);
      const Rows queries = emit_queries(program, tokens, own);
      const AttentionOp absorbed = step.attention(absorbed_, cache_, absorbed_queries, mixed.data);
      RopeOp rope = rope_op(absorbed, queries, own.data + inputs_.columns[1], absorbed_queries);
      rope.batch.tokens = tokens;
      rope.batch.positions += first;
      rope.batch.cache_slots += first;
      program.add(rope);
      if (step.only_caches) continue;
      program.add(
          by_heads(key_up_, tokens, queries, spec_.key_width(), absorbed_queries, absorbed.key_width));
      program.add(SparseAttentionOp{absorbed, selection, {}, first, tokens});
      program.add(by_heads(value_up_, tokens, mixed, spec_.kv_latent, values + int64_t{first} * output_.cols,
                           spec_.value_width));
    }
  }

  // Writes the rotary end of each absorbed query, and the cache entry.
  RopeOp rope_op(const AttentionOp& attention, Rows queries, const bf16* latent,
                 bf16* absorbed_queries) const {
    const int column = spec_.kv_latent;
    const int rotary_parts = spec_.rope_width > 0 ? 1 : 0;
    return {
        .batch = attention.batch,
        .rope = rope_,
        .query = {.x = queries.data + spec_.nope_width,
                  .x_stride = queries.stride,
                  .head_step = spec_.key_width(),
                  .heads = rotary_parts * heads_.count,
                  .width = spec_.rope_width,
                  .rotate = true,
                  .column = column},
        .key = {.x = latent + column,
                .x_stride = inputs_.width,
                .heads = rotary_parts,
                .width = spec_.rope_width,
                .rotate = true,
                .column = column},
        .value = {.x = latent, .x_stride = inputs_.width, .heads = 1, .width = column, .norm = latent_norm_},
        .eps = spec_.eps,
        .queries = absorbed_queries,
        .query_width = attention.key_width,
        .cache = attention.cache};
  }

  LinearOp by_heads(const Weights& weights, int tokens, Rows x, int x_step, bf16* y, int y_step) const {
    return {.weights = weights,
            .tokens = tokens,
            .x = x.data,
            .x_stride = x.stride,
            .y = y,
            .y_stride = int64_t{heads_.count} * y_step,
            .x_step = x_step,
            .y_step = y_step};
  }

  MlaSpec spec_;
  Ranks ranks_;
  Rope rope_;
  Share heads_;
  SideBySide inputs_;
  Weights query_up_, key_up_, value_up_, output_;
  const float* query_norm_ = nullptr;
  const float* latent_norm_ = nullptr;
  AttentionOp absorbed_;  // without a step's batch and buffers
  Expansion expansion_;
  std::optional<Indexer> indexer_;
  int cache_ = 0;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const MlaSpec& spec) {
  return std::make_unique<Mla>(layout, layer + model.layer_names.attention + ".", model, spec);
}

}  // namespace expertly
