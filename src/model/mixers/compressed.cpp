// DeepSeek-V4's attention. One vector is both key and value for all heads. A token sees a short window of
// those, and entries that each pool a block of tokens: all of them, or the ones that an indexer chooses.
#include <bit>
#include <numeric>

#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/heads.h"
#include "model/mixers/indexer.h"

namespace expertly {
namespace {

class Compressed final : public Mixer {
 public:
  Compressed(Layout& layout, const std::string& prefix, const ModelSpec& model, const CompressedSpec& spec)
      : spec_(spec), ranks_(layout.ranks()), rope_(layout.rope(spec.rope)) {
    const int width = spec.head_width;
    // In FP8 the rotary end has a scale of its own, as in MLA. A GPU scales runs of 8 columns.
    const int split = (width - rope_.width) / 8 * 8;
    const int group_width = spec.heads / spec.groups * width;
    const Share groups =
        share_of_heads(spec.groups, std::gcd(group_width, spec.group_rank),
                       layout.granule(prefix, {"wq_b", "wo_a", "wo_b"}), ranks_.rank(), ranks_.size());
    heads_ = groups.times(spec.heads / spec.groups);

    std::vector<Module> inputs{{prefix + "wq_a", spec.query_latent}, {prefix + "wkv", width}};
    if (spec.block > 0) {
      const bool overlaps = spec.indexer.has_value();
      for (const char* name : {"compressor.wkv", "compressor.wgate"})
        inputs.push_back(Module{prefix + name, width * (overlaps ? 2 : 1)}.kept_precise());
      Compressor::Shape shape =
          declare_compressor(layout, prefix + "compressor.", spec.block, width, overlaps, spec.eps, rope_);
      shape.dtype = model.kv_dtype;
      shape.split = split;
      compressor_.emplace(layout, shape);
    }
    inputs_ = layout.side_by_side(inputs, model.hidden_size);
    if (spec.indexer)
      indexer_.emplace(layout, prefix + "indexer.", model.hidden_size, spec.query_latent, *spec.indexer);
    query_norm_ = layout.vector(prefix + "q_norm", spec.query_latent);
    entry_norm_ = layout.vector(prefix + "kv_norm", width);
    query_up_ = layout.linear(Module::by_rows(prefix + "wq_b", heads_, spec.heads, width), spec.query_latent);
    group_down_ =
        layout.linear(Module::by_rows(prefix + "wo_a", groups, spec.groups, spec.group_rank), group_width);
    EX_CHECK(spec.group_rank % group_down_.row_granule() == 0,
             "{}wo_a has {} rows for each group, and in {} needs a multiple of {}", prefix, spec.group_rank,
             name_of(group_down_.format), group_down_.row_granule());
    output_ = layout.linear({prefix + "wo_b", model.hidden_size, false,
                             Shard::of(Shard::Axis::cols, groups, spec.groups, spec.group_rank)},
                            group_down_.rows);

    attention_ = {.cache = {.heads = 1, .width = width, .dtype = model.kv_dtype, .split = split},
                  .heads = heads_.count,
                  .key_width = width,
                  .value_width = width,
                  .scale = spec.scale,
                  .window = spec.window,
                  .sinks = layout.vector(prefix + "attn_sink", heads_.count, Slot::Kind::offset,
                                         Shard::of(Shard::Axis::cols, heads_, spec.heads))};
    layout.require("this model", layout.backend().why_not(SparseAttentionOp{attention_}));
    // A draft head's first round goes back one token.
    cache_ = layout.cache({.keep = CacheSpec::Keep::window,
                           .window = spec.window + 1,
                           .heads = 1,
                           .width = width,
                           .dtype = model.kv_dtype});
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    const auto rows = [&](int width) {
      return Rows{program.buffers().take<bf16>(size_t{1} * step.tokens * width), width};
    };
    const Rows inputs = rows(inputs_.width);
    const auto input = [&](int index) { return Rows{inputs.data + inputs_.columns[index], inputs.stride}; };
    inputs_.emit(program, step.tokens, x, inputs.data);

    SparseAttentionOp sparse{step.attention(attention_, cache_, nullptr, nullptr)};
    AttentionOp& attention = sparse.attention;
    program.add(store_entries(attention, input(1)));
    program.add(NormOp{query_norm_, spec_.eps, step.tokens, spec_.query_latent, inputs.data, inputs.stride,
                       inputs.data, inputs.stride});
    if (compressor_) sparse.pooled = compressor_->emit(program, step, input(2), input(3));

    // Attention for a few tokens can start while the indexer chooses, if its queries are ready. More tokens'
    // queries would add too much to the indexer's scratch.
    const bool few = step.tokens <= kFewTokens;
    Rows queries{program.buffers().take<bf16>(size_t{1} * min(step.tokens, kFewTokens) * query_up_.rows),
                 query_up_.rows};
    if (few && !step.only_caches) emit_queries(program, attention.batch, inputs, queries);
    sparse.selection = indexer_ ? indexer_->emit(program, step, x, inputs)
                                : Selection{.block_bits = sparse.pooled.block_bits};
    if (step.only_caches) return;
    if (!few) emit_queries(program, attention.batch, inputs, queries = rows(query_up_.rows));

    const Rows mixed = rows(query_up_.rows), narrow = rows(group_down_.rows);
    attention.queries = queries.data;
    attention.y = mixed.data;
    program.add(sparse);
    // The values came rotated, as keys. Turning the result back leaves only their distance from the query.
    HeadsOp back =
        in_place(rule(HeadRule::Norm::none), attention.batch, mixed, heads_.count, spec_.head_width);
    back.rule.backwards = true;
    program.add(back);

    for (int row = 0, column = 0; row < group_down_.rows;
         row += spec_.group_rank, column += group_down_.cols) {
      program.add(LinearOp{group_down_.slice(row, spec_.group_rank), step.tokens, mixed.data + column,
                           mixed.stride, narrow.data + row, narrow.stride});
    }
    program.add(product(output_, step.tokens, narrow.data, y));
    ranks_.all_reduce(program, y, int64_t{step.tokens} * output_.rows, heads_.parts);
  }

  std::string describe() const override {
    return fmt::format("{} heads of {} over a window of {}{}", spec_.heads, spec_.head_width, spec_.window,
                       indexer_      ? " and " + indexer_->describe()
                       : compressor_ ? fmt::format(" and all blocks of {}", spec_.block)
                                     : "");
  }

 private:
  static constexpr int kFewTokens = 64;

  HeadRule rule(HeadRule::Norm norm) const {
    return {.norm = norm, .eps = spec_.eps, .rope = rope_, .rotary_column = spec_.head_width - rope_.width};
  }

  void emit_queries(Program& program, const Batch& batch, Rows latent, Rows queries) const {
    program.add(LinearOp{query_up_, batch.tokens, latent.data, latent.stride, queries.data, queries.stride});
    program.add(in_place(rule(HeadRule::Norm::rms), batch, queries, heads_.count, spec_.head_width));
  }

  HeadsOp store_entries(const AttentionOp& attention, Rows x) const {
    HeadsOp op = in_place(rule(HeadRule::Norm::rms), attention.batch, x, 1, spec_.head_width);
    op.rule.weight = entry_norm_;
    if (attention.cache.is_fp8()) {
      op.cache = attention.cache;
      op.cache_slots = attention.batch.cache_slots;
    } else {
      op.y = attention.cache.entry(0, 0);
      op.y_stride = spec_.head_width;
      op.y_rows = attention.batch.cache_slots;
    }
    return op;
  }

  CompressedSpec spec_;
  Ranks ranks_;
  Rope rope_;
  Share heads_;
  SideBySide inputs_;
  Weights query_up_, group_down_, output_;
  const float *query_norm_ = nullptr, *entry_norm_ = nullptr;
  std::optional<Compressor> compressor_;
  std::optional<Indexer> indexer_;
  AttentionOp attention_;  // without a step's batch and buffers
  int cache_ = 0;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const CompressedSpec& spec) {
  return std::make_unique<Compressed>(layout, layer + model.layer_names.attention + ".", model, spec);
}

}  // namespace expertly
