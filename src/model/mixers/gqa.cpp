// Grouped-query attention, over the whole history, a sliding window, or the blocks that an indexer chooses.
#include "core/check.h"
#include "model/mixer.h"
#include "model/mixers/heads.h"
#include "model/mixers/indexer.h"

namespace expertly {
namespace {

using Gate = GqaSpec::Gate;
using QkNorm = GqaSpec::QkNorm;

class Gqa final : public Mixer {
 public:
  Gqa(Layout& layout, const std::string& prefix, int input_width, int hidden, const GqaSpec& spec,
      DType kv_dtype)
      : spec_(spec), ranks_(layout.ranks()), rope_(layout.rope(spec.rope)) {
    const int width = spec.head_width;
    // A gate with one row for each head can be cut only at whole blocks of heads.
    const bool gate_has_blocks =
        spec.gate == Gate::softplus_by_head && layout.stores_quantized(prefix, {"g_proj"});
    const int granule = gate_has_blocks ? kScaleBlock * width
                                        : layout.granule(prefix, {"q_proj", "k_proj", "v_proj", "o_proj"});
    const auto heads_of = [&](int rank) { return Heads::of(spec, granule, rank, ranks_.size()); };
    heads_ = heads_of(ranks_.rank());
    const auto& [queries, keys] = heads_;

    std::vector inputs{Module::by_rows(prefix + "q_proj", queries, spec.heads, query_step(), spec.qkv_bias),
                       Module::by_rows(prefix + "k_proj", keys, spec.kv_heads, width, spec.qkv_bias),
                       Module::by_rows(prefix + "v_proj", keys, spec.kv_heads, width, spec.qkv_bias)};
    if (spec.gate == Gate::softplus)
      inputs.push_back(Module::by_rows(prefix + "g_proj", queries, spec.heads, width));
    if (spec.gate == Gate::softplus_by_head)
      inputs.push_back(Module::by_rows(prefix + "g_proj", queries, spec.heads, 1).kept_precise());
    inputs_ = layout.side_by_side(inputs, input_width);
    if (spec.qk_norm != QkNorm::none) {
      const bool each = spec.qk_norm == QkNorm::each_head;
      query_norm_ = layout.gain(prefix + "q_norm", each ? width : spec.heads * width, spec.zero_centred);
      key_norm_ = layout.gain(prefix + "k_norm", each ? width : spec.kv_heads * width, spec.zero_centred);
    }
    if (spec.norms_values) value_norm_ = layout.constant(std::vector(width, 1.0F));
    const auto by_cols = [&](int each) { return Shard::of(Shard::Axis::cols, queries, spec.heads, each); };
    output_ =
        layout.linear({prefix + "o_proj", hidden, spec.output_bias, by_cols(width)}, queries.count * width);

    attention_ = {.cache = {.heads = keys.count, .width = 2 * width, .dtype = kv_dtype, .split = width},
                  .heads = queries.count,
                  .key_width = width,
                  .value_column = width,
                  .value_width = width,
                  .scale = spec.scale,
                  .window = spec.window};
    if (spec.sinks)
      attention_.sinks = layout.vector(prefix + "sinks", queries.count, Slot::Kind::offset, by_cols(1));
    layout.require("this model", layout.backend().why_not(spec.indexer ? Op(SparseAttentionOp{attention_})
                                                                       : Op(attention_)));

    CacheSpec cache{.keep = spec.window > 0 ? CacheSpec::Keep::window : CacheSpec::Keep::history,
                    .window = spec.window,
                    .heads = keys.count,
                    .width = 2 * width,
                    .dtype = kv_dtype};
    for (int rank = 0; rank < ranks_.size(); ++rank) cache.heads_by_rank.push_back(heads_of(rank).keys.count);
    cache_ = layout.cache(cache);
    if (spec.indexer) indexer_.emplace(layout, prefix + "indexer.", input_width, 0, *spec.indexer);
  }

  void emit(Program& program, const Step& step, const bf16* x, bf16* y) const override {
    const Program::Scope scope(program);
    const size_t tokens = step.tokens;
    const int width = spec_.head_width;
    bf16* inputs = program.buffers().take<bf16>(tokens * inputs_.width);
    bf16* queries = program.buffers().take<bf16>(tokens * output_.cols);
    bf16* mixed = program.buffers().take<bf16>(tokens * output_.cols);
    inputs_.emit(program, step.tokens, x, inputs);

    const auto part = [&](int index, int heads, const float* norm) {
      bf16* own = inputs + inputs_.columns[index];
      if (norm && spec_.qk_norm == QkNorm::all_heads)
        program.add(NormOp{std::exchange(norm, nullptr), spec_.eps, step.tokens, heads * width, own,
                           inputs_.width, own, inputs_.width});
      const bool is_value = index == 2;
      return RopeOp::Part{.x = own,
                          .x_stride = inputs_.width,
                          .head_step = index == 0 ? query_step() : width,
                          .heads = heads,
                          .width = width,
                          .norm = norm,
                          .rotate = !is_value,
                          .column = is_value ? width : 0};
    };
    const AttentionOp attention = step.attention(attention_, cache_, queries, mixed);
    program.add(RopeOp{.batch = step.caches[cache_].batch,
                       .rope = rope_,
                       .query = part(0, heads_.queries.count, query_norm_),
                       .key = part(1, heads_.keys.count, key_norm_),
                       .value = part(2, heads_.keys.count, value_norm_),
                       .eps = spec_.eps,
                       .clip = spec_.clip,
                       .queries = queries,
                       .query_width = width,
                       .cache = attention.cache});
    const Selection chosen = indexer_ ? indexer_->emit(program, step, x) : Selection{};
    if (step.only_caches) return;
    program.add(indexer_ ? Op(SparseAttentionOp{attention, chosen}) : Op(attention));
    if (spec_.gate != Gate::none) program.add(gate_op(step.tokens, inputs, mixed));
    program.add(product(output_, step.tokens, mixed, y));
    ranks_.all_reduce(program, y, int64_t{step.tokens} * output_.rows, heads_.queries.parts);
  }

  std::string describe() const override {
    return fmt::format("GQA, {} heads and {} KV heads of {}{}", spec_.heads, spec_.kv_heads, spec_.head_width,
                       indexer_ ? ", over " + indexer_->describe() : "");
  }

 private:
  int query_step() const { return spec_.head_width * (spec_.gate == Gate::beside_query ? 2 : 1); }

  GateOp gate_op(int tokens, const bf16* inputs, bf16* mixed) const {
    GateOp op{.tokens = tokens, .heads = heads_.queries.count, .width = spec_.head_width, .y = mixed};
    if (spec_.gate == Gate::beside_query) {
      op.gate = {inputs + spec_.head_width, inputs_.width, query_step()};
      return op;
    }
    op.function = GateOp::Function::softplus;
    op.one_for_each_head = spec_.gate == Gate::softplus_by_head;
    op.gate = {inputs + inputs_.columns.back(), inputs_.width, op.one_for_each_head ? 1 : spec_.head_width};
    return op;
  }

  GqaSpec spec_;
  Ranks ranks_;
  Rope rope_;
  Heads heads_;
  SideBySide inputs_;
  Weights output_;
  const float* query_norm_ = nullptr;
  const float* key_norm_ = nullptr;
  const float* value_norm_ = nullptr;
  AttentionOp attention_;  // without a step's batch and buffers
  int cache_ = 0;
  std::optional<Indexer> indexer_;
};

}  // namespace

std::unique_ptr<Mixer> make_mixer(Layout& layout, const std::string& layer, const ModelSpec& model,
                                  const GqaSpec& spec) {
  const std::string prefix = layer + model.layer_names.attention + ".";
  if (spec.keys_are_values) return make_tied_gqa(layout, prefix, model.hidden_size, spec, model.kv_dtype);
  return make_gqa(layout, prefix, model.hidden_size, model.hidden_size, spec, model.kv_dtype);
}

std::unique_ptr<Mixer> make_gqa(Layout& layout, const std::string& prefix, int input_width, int output_width,
                                const GqaSpec& spec, DType kv_dtype) {
  return std::make_unique<Gqa>(layout, prefix, input_width, output_width, spec, kv_dtype);
}

}  // namespace expertly
