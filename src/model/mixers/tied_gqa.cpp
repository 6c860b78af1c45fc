// Grouped-query attention whose keys and values come from one projection, as in Gemma 4's full layers. It
// runs in an absorbed form (AbsorbKeysOp), so a head of 512 caches 640 values and not 1,024.
#include <algorithm>

#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/heads.h"

namespace expertly {
namespace {

class TiedGqa final : public Mixer {
 public:
  TiedGqa(Layout& layout, const std::string& prefix, int hidden, const GqaSpec& spec, DType kv_dtype)
      : spec_(spec), ranks_(layout.ranks()) {
    const int width = spec.head_width;
    // The pairs that stand still come last. A few may join those that rotate, to make whole runs.
    RopeSpec rope = spec.rope;
    const auto still = std::ranges::find(rope.frequencies, 0.0F);
    rope.frequencies.resize(round_up(still - rope.frequencies.begin(), 8));
    rope_ = layout.rope(rope);

    const int granule = layout.granule(prefix, {"q_proj", "k_proj", "o_proj"});
    const auto heads_of = [&](int rank) { return Heads::of(spec, granule, rank, ranks_.size()); };
    heads_ = heads_of(ranks_.rank());
    const auto& [queries, keys] = heads_;
    inputs_ =
        layout.side_by_side({Module::by_rows(prefix + "q_proj", queries, spec.heads, width, spec.qkv_bias),
                             Module::by_rows(prefix + "k_proj", keys, spec.kv_heads, width, spec.qkv_bias)},
                            hidden);
    query_gain_ = layout.vector(prefix + "q_norm", width);
    key_gain_ = layout.vector(prefix + "k_norm", width);
    ones_ = layout.constant(std::vector(width, 1.0F));
    output_ = layout.linear({prefix + "o_proj", hidden, spec.output_bias,
                             Shard::of(Shard::Axis::cols, queries, spec.heads, width)},
                            queries.count * width);

    const int entry = width + rope_.width;
    attention_ = {.cache = {.heads = keys.count, .width = entry, .dtype = kv_dtype, .split = width},
                  .heads = queries.count,
                  .key_width = entry,
                  .value_width = width,
                  .scale = spec.scale};
    layout.require("this model", layout.backend().why_not(attention_));
    CacheSpec cache{.heads = keys.count, .width = entry, .dtype = kv_dtype};
    for (int rank = 0; rank < ranks_.size(); ++rank) cache.heads_by_rank.push_back(heads_of(rank).keys.count);
    cache_ = layout.cache(cache);
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    const size_t tokens = step.tokens;
    const int width = spec_.head_width, heads = heads_.queries.count, kv_heads = heads_.keys.count;
    const int rotary_stride = (heads + kv_heads) * rope_.width;
    bf16* inputs = program.buffers().take<bf16>(tokens * inputs_.width);
    bf16* rotary = program.buffers().take<bf16>(tokens * rotary_stride);
    bf16* queries = program.buffers().take<bf16>(tokens * heads * attention_.key_width);
    bf16* mixed = program.buffers().take<bf16>(tokens * output_.cols);
    inputs_.emit(program, step.tokens, x, inputs);
    program.add(AbsorbKeysOp{step.tokens, heads, kv_heads, width, rope_.width / 2, inputs, inputs_.width,
                             inputs_.columns[1], query_gain_, key_gain_, spec_.eps, queries, rotary});

    const auto rotated = [&](int first, int count) {
      return RopeOp::Part{.x = rotary + int64_t{first} * rope_.width,
                          .x_stride = rotary_stride,
                          .head_step = rope_.width,
                          .heads = count,
                          .width = rope_.width,
                          .rotate = true,
                          .column = width};
    };
    const AttentionOp attention = step.attention(attention_, cache_, queries, mixed);
    program.add(RopeOp{.batch = step.caches[cache_].batch,
                       .rope = rope_,
                       .query = rotated(0, heads),
                       .key = rotated(heads, kv_heads),
                       .value = {inputs + inputs_.columns[1], inputs_.width, width, kv_heads, width, ones_},
                       .eps = spec_.eps,
                       .queries = queries,
                       .query_width = attention_.key_width,
                       .cache = attention.cache});
    program.add(attention);
    program.add(product(output_, step.tokens, mixed, y));
    ranks_.all_reduce(program, y, int64_t{step.tokens} * output_.rows, heads_.queries.parts);
  }

  std::string describe() const override {
    return fmt::format("GQA, {} heads and {} KV heads of {}, whose keys are their values", spec_.heads,
                       spec_.kv_heads, spec_.head_width);
  }

 private:
  GqaSpec spec_;
  Ranks ranks_;
  Rope rope_;
  Heads heads_;
  SideBySide inputs_;
  Weights output_;
  const float *query_gain_, *key_gain_, *ones_;
  AttentionOp attention_;  // without a step's batch and buffers
  int cache_ = 0;
};

}  // namespace

std::unique_ptr<Mixer> make_tied_gqa(Layout& layout, const std::string& prefix, int hidden,
                                     const GqaSpec& spec, DType kv_dtype) {
  return std::make_unique<TiedGqa>(layout, prefix, hidden, spec, kv_dtype);
}

}  // namespace expertly
